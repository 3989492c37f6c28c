#!/usr/bin/env bash
# Runs launch/gpu_check.py with the interpreter $PYTHON.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"

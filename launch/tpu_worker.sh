#!/usr/bin/env bash
# The script that tpu_pod.sh runs on each worker. A step (the phase install, then train) runs detached from the SSH
# session that starts it, and holds a lock until it exits.
#
#   step JOB ATTEMPT PHASE   start that step unless it has been started, and print its state and new log lines
#   running                  print the running step, if there is one
#   stop | kill              terminate the running step, with (stop) or without (kill) a checkpoint
# shellcheck disable=SC2329  # supervise_phase calls run_install_phase and run_train_phase by name.
set -euo pipefail

readonly ROOT=$HOME/latentvla
readonly VENV=$ROOT/venv-3.14

run_install_phase() {
    # When a user's last session ends, systemd deletes their shared memory, which the data loader is using.
    sudo -n loginctl enable-linger "$(id -un)" || true
    rm -rf "$ROOT/code"
    mkdir "$ROOT/code"
    cd "$ROOT/code"
    tar -xzf "$HOME/latentvla_job.tar.gz"
    # TPU images have Python 3.10, which is unsupported, so uv installs Python 3.14.
    local uv=$ROOT/uv/bin/uv
    [[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target "$ROOT/uv" uv
    [[ -x $VENV/bin/python ]] || "$uv" venv --python 3.14 "$VENV"
    "$uv" pip install --quiet --python "$VENV/bin/python" --editable '.[tpu]'
    PATH=$VENV/bin:$PATH bash -e setup.sh
}

run_train_phase() {
    local command_arguments
    cd "$ROOT/code"
    mapfile -d '' command_arguments <./command
    exec env "PATH=$VENV/bin:$PATH" PYTHONUNBUFFERED=1 "${command_arguments[@]}"
}

# Runs detached, with the lock on file descriptor 9. The phase does not inherit it, as its daemons may outlive it.
supervise_phase() {
    local phase=$1 step_directory=$2 status=0
    set -m # Runs the phase in a separate process group.
    "run_${phase}_phase" 9>&- &
    echo $! >"$step_directory/pid"
    wait $! || status=$?
    echo $status >"$step_directory/status.tmp"
    mv "$step_directory/status.tmp" "$step_directory/status"
}

start_or_poll_step() {
    local job=$1 attempt=$2 phase=$3 state
    local step_directory=$ROOT/steps/$attempt-$phase
    if ! flock -w 0.5 9; then # The timeout allows for a concurrent caller that only polls the state.
        state=busy
        [[ $(<"$ROOT/current") != "$*" ]] || state=running
    elif [[ -d $step_directory ]]; then
        state=$(cat "$step_directory/status" 2>/dev/null || echo lost) # No status and no lock: the machine restarted.
    elif [[ $phase == train && ! -d $ROOT/steps/$attempt-install ]]; then
        state=lost # The worker's disk was replaced after the install phase.
    else
        mkdir "$step_directory"
        echo "$job $attempt $phase" >"$ROOT/current"
        setsid nohup bash "${BASH_SOURCE[0]}" supervise "$phase" "$step_directory" >"$step_directory/log" 2>&1 </dev/null &
        # Waits for the supervisor to detach. Until then, closing the SSH session would terminate it.
        while [[ ! -s $step_directory/pid ]] && kill -0 $! 2>/dev/null; do sleep 0.05; done
        state=running
    fi
    [[ ! -e $step_directory/stopped ]] || state=stopped
    [[ ! -f $step_directory/log ]] || print_new_log_lines "$step_directory" >&2
    echo "state $state"
}

print_new_log_lines() {
    local step_directory=$1 log_offset log_size
    log_offset=$(cat "$step_directory/shown" 2>/dev/null || echo 0) log_size=$(wc -c <"$step_directory/log")
    head -c "$log_size" "$step_directory/log" | tail -c "+$((log_offset + 1))" | tr '\r' '\n' | tail -n 40 |
        awk -v host="$HOSTNAME" 'NF { print host ": " $0 }'
    echo "$log_size" >"$step_directory/shown"
}

terminate_step() {
    local mode=$1 attempt phase
    flock -n 9 && return
    read -r _ attempt phase <"$ROOT/current"
    local step_directory=$ROOT/steps/$attempt-$phase
    if [[ $mode == stop ]]; then
        touch "$step_directory/stopped"
        kill -TERM "$(<"$step_directory/pid")" || true # The process may have exited after another worker's SIGTERM.
        flock -w 900 9
    else
        kill -KILL -- "-$(<"$step_directory/pid")" || true
    fi
}

main() {
    mkdir -p "$ROOT/steps"
    [[ $1 == supervise ]] || exec 9>"$ROOT/lock"
    case $1 in
        step) start_or_poll_step "${@:2}" ;;
        supervise) supervise_phase "${@:2}" ;;
        running) flock -n 9 || echo "running $(<"$ROOT/current")" ;;
        stop | kill) terminate_step "$1" ;;
    esac
}

# On one line, so that Bash exits without reading further from this file, which a later upload may replace.
main "$@"; exit

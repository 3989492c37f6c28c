"""The same as `latentvla export`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])

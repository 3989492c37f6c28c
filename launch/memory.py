"""The same as `latentvla memory`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["memory", *sys.argv[1:]])

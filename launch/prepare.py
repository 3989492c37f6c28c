"""The same as `latentvla prepare`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])

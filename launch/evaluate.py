"""The same as `latentvla evaluate`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])

"""The same as `latentvla benchmark`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["benchmark", *sys.argv[1:]])

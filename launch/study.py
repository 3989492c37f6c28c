"""The same as `latentvla study`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["study", *sys.argv[1:]])

"""The same as `latentvla train`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

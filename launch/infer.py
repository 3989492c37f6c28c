"""The same as `latentvla infer`."""

import sys

from latentvla_jax.cli.main import main

if __name__ == "__main__":
    main(["infer", *sys.argv[1:]])

"""`python -m timl_jax` is the `timl` command."""

import sys

from timl_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())

"""`python -m timl_jax` is the `timl` command."""

from timl_jax.cli import run

if __name__ == "__main__":
    run()

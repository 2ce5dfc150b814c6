"""The `timl` command."""

from timl_jax.cli._main import main, run

__all__ = ["main", "run"]

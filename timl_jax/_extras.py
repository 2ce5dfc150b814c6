"""Optional dependencies, imported on first use."""

import importlib
from typing import Any

from timl_jax._errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import a module, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name or module} is not installed; in the timl-jax folder, run: pip install ".[{extra}]"'
        ) from None

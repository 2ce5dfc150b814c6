"""Optional dependencies, imported on first use."""

import importlib
import sys
import types

from timl_jax._errors import MissingExtraError


def require(module: str, extra: str) -> types.ModuleType:
    """Import a module, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime" and sys.version_info >= (3, 15):
            raise MissingExtraError(
                "onnxruntime is not installed; run: pip install onnxruntime, or use Python 3.14 if that finds no build"
            ) from None
        raise MissingExtraError(
            f'{error.name or module} is not installed; in the timl-jax folder, run: pip install ".[{extra}]"'
        ) from None

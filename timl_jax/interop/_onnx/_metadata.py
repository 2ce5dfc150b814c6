"""What an exported file says of its model beside the graph, so that it comes back in as the same model."""

import json
from collections.abc import Mapping
from typing import Any

from timl_jax._errors import ArgumentError
from timl_jax.model import Model

_KEY = "timl_jax"
_OF_MODEL = ("task", "cost", "ignore_label", "head_weights")
_OF_TRANSFORM = ("resize", "crop_fraction", "interpolation", "pixel_max", "pixel_range")


def model_metadata(model: Model) -> dict[str, str]:
    """Give the entries for a model."""
    fields = {name: getattr(model, name) for name in _OF_MODEL}
    fields |= {name: getattr(model.transform, name) for name in _OF_TRANSFORM}
    names = {} if model.class_names is None else {"class_names": json.dumps(model.class_names)}
    return names | {_KEY: json.dumps(fields)}


def read_metadata(entries: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Give options for the `Model` and for its `Transform`, or None for another program's file."""
    if _KEY not in entries:
        return None
    try:
        fields, names = json.loads(entries[_KEY]), json.loads(entries.get("class_names", "null"))
        of_model, of_transform = ({name: fields[name] for name in part} for part in (_OF_MODEL, _OF_TRANSFORM))
    except ValueError, LookupError, TypeError, RecursionError:
        raise ArgumentError(f"its metadata entry {_KEY!r} or 'class_names' is corrupt") from None
    return of_model | {"class_names": names}, of_transform

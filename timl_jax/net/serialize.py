"""Layers to and from JSON values."""

import dataclasses
from typing import Any

from timl_jax import layers
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.init import Initializer
from timl_jax.layers import Layer
from timl_jax.layers._contract import REGISTRY


def layer_to_dict(layer: Layer) -> dict[str, Any]:
    """Write out every field, so that a later change of a default cannot change a saved net."""

    def encode(field: str, value: Any) -> Any:
        if isinstance(value, Initializer):
            return dataclasses.asdict(value)
        if isinstance(value, tuple):
            return [encode(field, each) for each in value]
        if field == "type" or not isinstance(value, str | int | float | None):
            raise DTypeError(
                f"layer {layer.name!r} cannot be saved with {field}={value!r}; "
                "its fields must be numbers, strings, initialisers or tuples of them, and none named 'type'"
            )
        return value

    fields = [field.name for field in dataclasses.fields(layer) if field.init]
    return {"type": layer.type_name()} | {field: encode(field, getattr(layer, field)) for field in fields}


def layer_from_dict(entry: Any) -> Layer:
    """Build a layer of a class that is defined already. Nothing is imported."""
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise ArgumentError(f'a layer must be an object with a "type", got {entry!r}')
    kind = entry["type"]
    if kind not in REGISTRY or not (kind in layers.__all__ or kind.startswith("user.")):
        cure = "define or import that class first" if kind.startswith("user.") else "see timl_jax.layers"
        raise ArgumentError(f"the layer type {kind!r} is unknown; {cure}")
    try:
        options = {name: _decode(value) for name, value in entry.items() if name != "type"}
        return REGISTRY[kind](**options)
    except TypeError as error:
        raise ArgumentError(f"layer {entry.get('name', kind)!r}: {error}") from None


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return Initializer(**{name: _decode(each) for name, each in value.items()})
    return tuple(map(_decode, value)) if isinstance(value, list) else value

"""Layers to and from JSON values."""

import dataclasses
import reprlib
import typing
from collections.abc import Callable, Sequence
from typing import Any

from timl_jax import layers
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError, cure
from timl_jax.init import Initializer
from timl_jax.layers import Layer
from timl_jax.layers.internal import REGISTRY

# Picks a layer from those that the user's classes of one name build, given them best first and the JSON entry.
Chooser = Callable[[Sequence[Layer], dict[str, Any]], Layer]

_DEPTH = 16


def is_users(layer: Layer) -> bool:
    """Tell whether a layer is not built in."""
    return layer.type_name().startswith("user.")


def origin(layer: Layer) -> str:
    """Give the module and the name of a layer's class. Running a notebook's cell again keeps them."""
    return f"{type(layer).__module__}.{type(layer).__qualname__}"


def layer_to_dict(layer: Layer) -> dict[str, Any]:
    """Write out every field, so that a later change of a default cannot change a saved net."""

    def encode(field: str, value: object) -> object:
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
    kind = {"type": layer.type_name()} | ({"class": origin(layer)} if is_users(layer) else {})
    return kind | {field: encode(field, getattr(layer, field)) for field in fields}


def by_origin(candidates: Sequence[Layer], entry: dict[str, object]) -> Layer:
    """Choose the newest class that has the entry's origin, or else the newest of the only origin that there is."""
    origins = sorted(set(map(origin, candidates)))
    if len(origins) > 1 and entry.get("class") not in origins:
        advice = 'give its "class" in the JSON, or to timl.load as layers=[...]'
        raise ArgumentError(f"the layer type {entry['type']!r} could be any of {listing(origins)}; {advice}")
    return candidates[0]


def net_arguments(fields: object, choose: Chooser = by_origin, *, saved: bool = False) -> dict[str, Any]:
    """Turn a net's JSON values into the arguments of `Net`. Nothing is imported.

    A net that was `saved` ran with the flags that its maker wrote, such as `bias=None`, so those may be anything.
    """
    keys = {"input_shape", "layers"}
    if not (isinstance(fields, dict) and keys <= set(fields) <= {*keys, "conv_method"}):
        raise ArgumentError('this is not a net\'s JSON, which has "input_shape", "layers" and perhaps "conv_method"')
    if not isinstance(fields["layers"], list):
        raise ArgumentError(f'"layers" must be a list, got {reprlib.repr(fields["layers"])}')
    options = {name: _decode(value) for name, value in fields.items() if name != "layers"}
    return options | {"layers": [_layer(entry, choose, saved) for entry in fields["layers"]]}


def _layer(entry: object, choose: Chooser, saved: bool) -> Layer:
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise ArgumentError(f'a layer must be an object with a "type", got {reprlib.repr(entry)}')
    kind = entry["type"]
    if kind not in REGISTRY or not (kind in layers.__all__ or kind.startswith("user.")):
        advice = cure("define or import that class first", "it is a layer of your own, so use this model from Python")
        raise ArgumentError(
            f"the layer type {kind!r} is unknown; {advice if kind.startswith('user.') else 'see timl_jax.layers'}"
        )
    candidates, errors = [], []
    for cls in reversed(REGISTRY[kind]):
        try:
            options = {name: _decode(value) for name, value in entry.items() if name not in ("type", "class")}
            _check_types(cls if kind in layers.__all__ else Layer, options, saved)
            candidates.append(cls(**options))
        except (TypeError, ValueError) as error:
            errors.append(error)
    if not candidates:
        raise ArgumentError(f"layer {reprlib.repr(entry.get('name', kind))}: {errors[0]}")
    candidates.sort(key=lambda layer: origin(layer) != entry.get("class"))
    return choose(candidates, entry) if is_users(candidates[0]) else candidates[0]


def _decode(value: object, depth: int = 0) -> Any:
    if depth > _DEPTH:
        raise ArgumentError(f"a value is nested over {_DEPTH} deep")
    if isinstance(value, dict):
        if set(value) - {"arguments"} != {"kind"}:
            raise ArgumentError(f'an initialiser has a "kind" and "arguments", got {reprlib.repr(value)}')
        return Initializer(**{name: _decode(each, depth + 1) for name, each in value.items()})
    return tuple(_decode(each, depth + 1) for each in value) if isinstance(value, list) else value


def _check_types(cls: type[Layer], options: dict[str, Any], saved: bool) -> None:
    """Hold the options to their fields' annotations, since a wrong one would fail only when the layer runs."""
    for field in dataclasses.fields(cls):
        if field.name in options and not (saved and field.type is bool) and not _is_of(options[field.name], field.type):
            raise DTypeError(f"{field.name} cannot be {reprlib.repr(options[field.name])}")


def _is_of(value: Any, kind: Any) -> bool:
    outer, inner = typing.get_origin(kind), typing.get_args(kind)
    if outer is typing.Literal:
        return value in inner
    if outer is Sequence:
        return isinstance(value, tuple) and all(_is_of(each, inner[0]) for each in value)
    if inner:
        return any(_is_of(value, each) for each in inner)
    if kind is float:
        return type(value) in (int, float) and abs(value) < (1e38 if type(value) is float else 2**31)
    return value in (0, 1) if kind is bool else type(value) is kind

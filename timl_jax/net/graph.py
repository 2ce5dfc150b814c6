"""Naming, wiring and shape inference."""

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence

from timl_jax._checks import Shape
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.layers import Layer
from timl_jax.ops._operator import freeze

INPUT = "input"


@contextlib.contextmanager
def blaming(layer: Layer) -> Iterator[None]:
    """Put the layer's name on an error that it raises."""
    try:
        yield
    except ArgumentError as error:
        raise type(error)(f"layer {layer.name!r} ({type(layer).__name__}): {error}") from None


def wire(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Give every layer its name and its inputs, and make its options hashable."""
    if not layers:
        raise ArgumentError("a net needs at least one layer")
    for layer in layers:
        _check_class(layer)
    given, counts = {layer.name for layer in layers}, collections.Counter[str]()
    wired: dict[str, Layer] = {}
    for layer in layers:
        name, kind = layer.name, type(layer).__name__.lower()
        while not name or (not layer.name and name in given):
            counts[kind] += 1
            name = f"{kind}{counts[kind]}"
        if not isinstance(name, str) or name in wired or name == INPUT:
            raise ArgumentError(f"each layer needs a name of its own, other than {INPUT!r}; {name!r} is not one")
        inputs = [layer.inputs] if isinstance(layer.inputs, str) else layer.inputs or [next(reversed(wired), INPUT)]
        for source in inputs:
            if source != INPUT and source not in wired:
                raise ArgumentError(
                    f"layer {name!r} reads {source!r}, but before it are only {listing([INPUT, *wired])}"
                )
        options = {field.name: freeze(getattr(layer, field.name)) for field in dataclasses.fields(layer) if field.init}
        options.update(name=name, inputs=tuple(inputs))
        try:
            hash(tuple(options.values()))
        except TypeError as error:
            raise DTypeError(f"layer {name!r} needs hashable fields, such as numbers and tuples: {error}") from None
        wired[name] = dataclasses.replace(layer, **options)
    return tuple(wired.values())


def _check_class(layer: Layer) -> None:
    if not isinstance(layer, Layer):
        raise DTypeError(f"a net is made of layer instances such as layers.Relu(), got {layer!r}")
    if inspect.get_annotations(type(layer)) and "__dataclass_fields__" not in vars(type(layer)):
        raise DTypeError(f"put @dataclasses.dataclass(frozen=True) on the layer class {type(layer).__name__}")


def infer_shapes(input_shape: Shape, layers: Sequence[Layer]) -> dict[str, Shape]:
    """Give one example's shape at the input and after each layer."""
    shapes = {INPUT: input_shape}
    for layer in layers:
        with blaming(layer):
            shapes[layer.name] = tuple(layer.shape(*(shapes[source] for source in layer.inputs)))
    return shapes


def readers(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    """List the layers that read each layer's output."""
    found: dict[str, list[Layer]] = {INPUT: []} | {layer.name: [] for layer in layers}
    for layer in layers:
        for source in layer.inputs:
            found[source].append(layer)
    return found

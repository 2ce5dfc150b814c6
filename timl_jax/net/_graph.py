"""A graph of layers: its names, its wiring, and the shapes of its values and weights."""

import annotationlib
import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._tasks import is_vector
from timl_jax.layers import Affine, Dropout, Flatten, Layer, Linear, Power, Reshape
from timl_jax.layers.internal import Arrays
from timl_jax.ops import CONV_METHODS, ConvMethod, hashable

INPUT = "input"
MAX_VALUES = 2**31


@dataclasses.dataclass(frozen=True, repr=False)
class Graph:
    """The structure of a `Net`: all that running it and measuring it need."""

    input_shape: Sequence[int]
    layers: Sequence[Layer]
    conv_method: ConvMethod = dataclasses.field(default="auto", kw_only=True)
    shapes: Mapping[str, Shape] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        _checks.choice("conv_method", self.conv_method, CONV_METHODS)
        if not isinstance(self.input_shape, Sequence) or not self.input_shape:
            raise ArgumentError(f"input_shape must be like (channels, height, width), got {self.input_shape!r}")
        shape = tuple(_checks.integer("input_shape", size) for size in self.input_shape)
        layers = wire(list(self.layers))
        vars(self).update(input_shape=shape, layers=layers, shapes=infer_shapes(shape, layers))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self.shapes.values()))  # `jit` asks on every call

    @functools.cached_property
    def heads(self) -> tuple[str, ...]:
        """The names of the layers that no other reads."""
        return tuple(name for name, reading in readers(self.layers).items() if not reading)

    @property
    def output_shape(self) -> Shape:
        """One example's shape at the last head."""
        return self.shapes[self.heads[-1]]

    @property
    def rescales_input(self) -> bool:
        """Whether some fixed arithmetic comes before the first layer with weights, as a net's own preprocessing."""
        early = itertools.takewhile(lambda layer: layer.name not in self.weight_shapes[0], self.layers)
        return any(isinstance(layer, Affine | Power) for layer in early)

    def leading_to(self, head: str) -> list[Layer]:
        """List a head and the layers straight before it: each is the only input of the one before in the list."""
        layers, reading = {layer.name: layer for layer in self.layers}, readers(self.layers)
        chain = [layers[head]]
        while len(sources := chain[-1].inputs) == 1 and sources[0] != INPUT and len(reading[sources[0]]) == 1:
            chain.append(layers[sources[0]])
        return chain

    def endings(self, kind: type[Layer]) -> dict[str, str]:
        """For each head that is the output of a layer of this kind, as it is or flattened, name that layer."""
        found = {}
        for head in self.heads:
            for layer in self.leading_to(head):
                if isinstance(layer, kind):
                    found[head] = layer.name
                    break
                shapes = self.shapes[layer.name], self.input_shapes(layer)[0]
                if type(layer) not in (Linear, Dropout) and not (
                    type(layer) in (Flatten, Reshape) and all(map(is_vector, shapes))
                ):
                    break
        return found

    def _init(self, key: PRNGKeyArray, names: Collection[str]) -> tuple[Arrays, Arrays]:
        params, state = {}, {}
        for place, layer in enumerate(self.layers):
            if layer.name in names:
                with blaming(layer):
                    drawn = layer.init(jax.random.fold_in(key, place), *self.input_shapes(layer))
                params[layer.name], state[layer.name] = drawn
        return {name: each for name, each in params.items() if each}, {n: each for n, each in state.items() if each}

    @functools.cached_property
    def weight_shapes(self) -> tuple[Arrays, Arrays]:
        """The result of `init` as `jax.ShapeDtypeStruct`s."""
        return jax.eval_shape(lambda: self._init(jax.random.key(0), self.shapes))

    def input_shapes(self, layer: Layer) -> list[Shape]:
        """Give the shapes that one of the net's layers reads."""
        return [self.shapes[source] for source in layer.inputs]

    def check_weights(self, params: Arrays, state: Arrays) -> None:
        """Refuse weights that are missing, spare or wrongly shaped, by their layer's name."""
        for kind, given, expected in zip(("params", "state"), (params, state), self.weight_shapes, strict=True):
            for name in [*expected, *given]:
                found, wanted = (jax.tree.map(np.shape, tree.get(name, {})) for tree in (given, expected))
                if found != wanted:
                    raise ArgumentError(f"layer {name!r} needs {kind} {wanted or 'none'}, got {found or 'none'}")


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
        options = {
            field.name: hashable(getattr(layer, field.name)) for field in dataclasses.fields(layer) if field.init
        }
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
    fields = annotationlib.get_annotations(type(layer), format=annotationlib.Format.FORWARDREF)
    if fields and "__dataclass_fields__" not in vars(type(layer)):
        raise DTypeError(f"put @dataclasses.dataclass(frozen=True) on the layer class {type(layer).__name__}")


def infer_shapes(input_shape: Shape, layers: Sequence[Layer]) -> dict[str, Shape]:
    """Give one example's shape at the input and after each layer."""
    shapes = {INPUT: bounded_shape(input_shape)}
    for layer in layers:
        with blaming(layer):
            shapes[layer.name] = bounded_shape(tuple(layer.shape(*(shapes[source] for source in layer.inputs))))
    return shapes


def bounded_shape(shape: Shape) -> Shape:
    """Return one example's shape, if it is within the limit."""
    if math.prod(shape) > MAX_VALUES:
        raise ArgumentError(f"one example would have the shape {shape}, past the limit of {MAX_VALUES:,} values")
    return shape


def readers(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    """List the layers that read each layer's output."""
    found: dict[str, list[Layer]] = {INPUT: []} | {layer.name: [] for layer in layers}
    for layer in layers:
        for source in layer.inputs:
            found[source].append(layer)
    return found

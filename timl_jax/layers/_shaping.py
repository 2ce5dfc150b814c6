"""Layers that rearrange or choose values. Their axes are those of one example, whose channels are axis 0."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jaxtyping import Array

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers._contract import Arrays, Context, Layer, array_axis, checked_axis, example_shape, only
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import channels_first, channels_last, take


@dataclasses.dataclass(frozen=True)
class Flatten(Layer, layout="NHWC"):
    """Each example as a vector, in CHW order.

    >>> L.Flatten().shape((3, 4, 5))
    (60,)
    """

    def shape(self, *shapes: Shape) -> Shape:
        return (math.prod(only(shapes)),)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return lax.collapse(channels_first(inputs[0]), 1), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Flatten", inputs[0])


@dataclasses.dataclass(frozen=True)
class Reshape(Layer, layout="NHWC"):
    """Each example in the shape `to`, in CHW order. One size may be -1, for what is left.

    >>> L.Reshape((6, -1)).shape((3, 4, 5))
    (6, 10)
    """

    to: Sequence[int]

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        known = [_checks.integer("a size", size) for size in _checks.integers("to", self.to, -1) if size != -1]
        to = tuple(math.prod(shape) // math.prod(known) if size == -1 else size for size in self.to)
        if not to or len(to) > len(known) + 1 or math.prod(to) != math.prod(shape):
            raise ArgumentError(f"its input {shape} does not fill the shape {self.to}")
        return to

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x = inputs[0]
        return channels_last(channels_first(x).reshape(len(x), *self.shape(example_shape(x)))), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.reshape(inputs[0], self.shape(*graph.shapes))


@dataclasses.dataclass(frozen=True)
class Transpose(Layer, layout="NHWC"):
    """Each example with its axes in the order `axes`.

    >>> L.Transpose((1, 2, 0)).shape((3, 4, 5))
    (4, 5, 3)
    """

    axes: Sequence[int]

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        if sorted(_checks.integers("axes", self.axes, 0)) != list(range(len(shape))):
            raise ArgumentError(f"axes must hold each axis of its input {shape} once, got {self.axes}")
        return tuple(shape[axis] for axis in self.axes)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return channels_last(channels_first(inputs[0]).transpose(0, *(axis + 1 for axis in self.axes))), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Transpose", inputs[0], perm=[0, *(axis + 1 for axis in self.axes)])


@dataclasses.dataclass(frozen=True)
class ChannelShuffle(Layer, layout="NHWC"):
    """The first channel of each of `groups` groups, then the second of each, and so on, as in ShuffleNet.

    >>> L.ChannelShuffle(2).apply({}, {}, L.Context(), jnp.arange(4.0)[None])[0]
    Array([[0., 2., 1., 3.]], dtype=float32)
    """

    groups: int

    def shape(self, *shapes: Shape) -> Shape:
        if only(shapes)[0] % _checks.integer("groups", self.groups):
            raise ArgumentError(f"groups={self.groups} must divide its {shapes[0][0]} channels")
        return shapes[0]

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x = inputs[0]
        return x.reshape(*x.shape[:-1], self.groups, x.shape[-1] // self.groups).mT.reshape(x.shape), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        channels, *size = graph.shapes[0]
        grouped = graph.reshape(inputs[0], [self.groups, channels // self.groups, *size])
        swapped = graph.op("Transpose", grouped, perm=[0, 2, 1, *range(3, 3 + len(size))])
        return graph.reshape(swapped, graph.shapes[0])


@dataclasses.dataclass(frozen=True)
class Slice(Layer, layout="NHWC"):
    """What Python's `start:stop:step` gives along an axis, which by default is the channels.

    >>> L.Slice(1, None, 2).apply({}, {}, L.Context(), jnp.arange(4.0)[None])[0]
    Array([[1., 3.]], dtype=float32)
    """

    start: int | None = None
    stop: int | None = None
    step: int = 1
    axis: int = dataclasses.field(default=0, kw_only=True)

    def places(self, shape: Shape) -> range:
        """Give the places that it keeps of an input of `shape`."""
        for name in ("start", "stop", "step"):
            if name == "step" or getattr(self, name) is not None:
                _checks.integer(name, getattr(self, name), -(2**63))
        size = shape[checked_axis(self.axis, shape)]
        if not self.step or not (places := range(size)[self.start : self.stop : self.step]):
            raise ArgumentError(f"{self.start}:{self.stop}:{self.step} leaves nothing of an axis of size {size}")
        return places

    def shape(self, *shapes: Shape) -> Shape:
        return _resized(only(shapes), self.axis, len(self.places(shapes[0])))

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, places = inputs[0], self.places(example_shape(inputs[0]))
        low, high, axis = *sorted((places[0], places[-1])), array_axis(self.axis, x)
        y = lax.slice_in_dim(x, low, high + 1, abs(self.step), axis)
        return y if self.step > 0 else lax.rev(y, [axis]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.take(inputs[0], self.places(graph.shapes[0]), self.axis + 1, graph.shapes[0][self.axis])


@dataclasses.dataclass(frozen=True)
class Gather(Layer, layout="NHWC"):
    """The listed places along an axis, which by default is the channels. They may repeat.

    >>> L.Gather((1, 1, 0)).apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[ 2.,  2., -1.]], dtype=float32)
    """

    places: Sequence[int]
    axis: int = dataclasses.field(default=0, kw_only=True)

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        if np.ndim(self.places) != 1 or not len(self.places):
            raise ArgumentError(f"places must be a list of one or more integers, got {self.places!r:.100}")
        _checks.indices("places", self.places, 0, shape[checked_axis(self.axis, shape)])
        return _resized(shape, self.axis, len(self.places))

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return take(inputs[0], np.array(self.places), array_axis(self.axis, inputs[0])), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.take(inputs[0], self.places, self.axis + 1, graph.shapes[0][self.axis])


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])

"""Layers that give an image another height and width."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair, Shape
from timl_jax._errors import ArgumentError
from timl_jax._windows import MAX_GROWN_SIDE, MAX_PADDING
from timl_jax.layers._contract import Arrays, Context, Layer, example_shape, image_size, only
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import Alignment, Border, ResizeMethod, Stretch, resize

_ONNX_ALIGNMENTS = {"centers": "half_pixel", "corners": "align_corners", "origin": "asymmetric"}


def _asked_size(size: IntOrPair | None, shapes: Sequence[Shape], others: int = 0) -> Pair | None:
    """Give a layer's `size`, or its second input's. It must have just one of these, or else of some `others`."""
    image_size(shapes[0])
    if (size is not None) + len(shapes[1:]) + others != 1:
        raise ArgumentError("state its output's size once: by an option, or by a second input that has that size")
    if len(shapes) == 2:
        size = image_size(shapes[1])
    if size is None:
        return None
    rows, cols = _checks.pair("size", size)
    _checks.within("its output's side", max(rows, cols), 1, MAX_GROWN_SIDE)
    return rows, cols


@dataclasses.dataclass(frozen=True)
class Resize(Layer, layout="NHWC"):
    """The image scaled by a `factor`, to a `size`, or to the size of a second input, as by PyTorch's `interpolate`.

    Attributes:
        alignment: what the two grids of pixels share. "centers" is the image's outline, "corners" the centres of
            its corner pixels (`align_corners=True`), and "origin" the first pixel. By default it is "origin"
            for "nearest" and "centers" for "bilinear", as in PyTorch.

    >>> L.Resize(size=(1, 4), method="bilinear").apply({}, {}, L.Context(), jnp.array([[[[0.0, 4.0]]]]))[0]
    Array([[[[0., 1., 3., 4.]]]], dtype=float32)
    """

    factor: float | Sequence[float] | None = None
    _: dataclasses.KW_ONLY
    size: IntOrPair | None = None
    method: ResizeMethod = "nearest"
    alignment: Alignment | None = None

    def stretches(self, *shapes: Shape) -> tuple[Stretch, Stretch]:
        """Describe what it does to the rows and to the columns."""
        _checks.choice("method", self.method, get_args(ResizeMethod))
        _checks.choice("alignment", self.alignment, (None, *get_args(Alignment)))
        out, old = _asked_size(self.size, shapes, self.factor is not None), shapes[0][1:]
        if out is None:
            factors = self.factor if isinstance(self.factor, Sequence) else (self.factor,) * 2
            if len(factors) != 2:
                raise ArgumentError(f"factor must be a number or (rows, cols), got {self.factor!r}")
            factors = [_checks.within("factor", each, 0, MAX_GROWN_SIDE) for each in factors]
            out = _checks.pair("its output's size", [math.floor(n * f) for n, f in zip(old, factors, strict=True)])
            _checks.within("its output's side", max(out), 1, MAX_GROWN_SIDE)
        else:
            factors = [new / n for new, n in zip(out, old, strict=True)]
        alignment = self.alignment or ("origin" if self.method == "nearest" else "centers")
        rows, cols = (Stretch(*sizes, self.method, alignment) for sizes in zip(old, out, factors, strict=True))
        return rows, cols

    def shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], *(each.count for each in self.stretches(*shapes)))

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return resize(inputs[0], *self.stretches(*map(example_shape, inputs))), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return _resize_node(graph, inputs[0], self.stretches(*graph.shapes))


@dataclasses.dataclass(frozen=True)
class Upsample(Layer, layout="NHWC"):
    """Each pixel repeated `factor` times down and across.

    >>> L.Upsample(2).shape((3, 4, 5))
    (3, 8, 10)
    """

    factor: IntOrPair = 2

    def _stretches(self, shape: Shape) -> list[Stretch]:
        factors = _checks.pair("factor", self.factor)
        return [Stretch(n, n * f, f, "nearest", "origin") for n, f in zip(image_size(shape), factors, strict=True)]

    def shape(self, *shapes: Shape) -> Shape:
        return (only(shapes)[0], *(each.count for each in self._stretches(shapes[0])))

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return resize(inputs[0], *self._stretches(example_shape(inputs[0]))), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return _resize_node(graph, inputs[0], self._stretches(graph.shapes[0]))


def _resize_node(graph: OnnxGraph, x: str, stretches: Sequence[Stretch]) -> str:
    nearest, alignment = stretches[0].method == "nearest", stretches[0].alignment
    if nearest and any(each.has_ties for each in stretches):
        for axis, each in enumerate(stretches, 2):
            x = graph.take(x, each.taps[0][0].tolist(), axis, each.size)
        return x
    options = {
        "mode": "nearest" if nearest else "linear",
        "coordinate_transformation_mode": _ONNX_ALIGNMENTS[alignment],
    }
    if nearest:
        options["nearest_mode"] = "floor" if alignment == "origin" else "round_prefer_ceil"
    # Sizes would have to state the batch, so factors stand in for them.
    factors = [_onnx_factor(each) for each in stretches]
    unused = "" if graph.opset >= 13 else np.zeros(0, np.float32)
    return graph.op("Resize", x, unused, np.array([1, 1, *factors], np.float32), **options)


def _onnx_factor(stretch: Stretch) -> np.float32:
    """Give the factor in float32, rounded up if the side would otherwise come out a pixel short."""
    factor = np.float32(stretch.factor)
    return factor if float(factor) * stretch.size >= stretch.count else np.nextafter(factor, np.float32(np.inf))


@dataclasses.dataclass(frozen=True)
class Pad(Layer, layout="NHWC"):
    """The image with a border: `padding` is a number, (rows, cols) or ((top, bottom), (left, right)).

    Attributes:
        mode: the border is a "constant" `value`, the image's "reflect"ion about its edge pixels, copies of
            the "edge" pixels, or the opposite side, which is "wrap".
        channels: how many to add at each end, or (before, after).

    >>> L.Pad((0, 1), mode="edge").apply({}, {}, L.Context(), jnp.array([[[[1.0, 2.0]]]]))[0]
    Array([[[[1., 1., 2., 2.]]]], dtype=float32)
    """

    padding: int | Sequence[int | Sequence[int]] = 0
    _: dataclasses.KW_ONLY
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    value: float = 0.0
    channels: IntOrPair = 0

    @property
    def sides(self) -> list[Pair]:
        """What is added before and after the channels, the rows and the columns."""
        both = self.padding if isinstance(self.padding, Sequence) else (self.padding,) * 2
        if len(both) != 2:
            raise ArgumentError(f"padding must be a number, (rows, cols) or two pairs; got {self.padding!r}")
        return [_checks.pair("padding", each, 0) for each in (self.channels, *both)]

    def shape(self, *shapes: Shape) -> Shape:
        _checks.choice("mode", self.mode, ("constant", "reflect", "edge", "wrap"))
        _checks.number("value", self.value)
        image_size(shape := only(shapes))
        for size, sides in zip(shape, self.sides, strict=True):
            limit = {"reflect": size - 1, "wrap": size}.get(self.mode, MAX_PADDING)
            _checks.within(f"{self.mode} padding of an axis of size {size}", max(sides), 0, limit)
        return tuple(size + sum(sides) for size, sides in zip(shape, self.sides, strict=True))

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, (channels, rows, cols) = inputs[0], self.sides
        if self.mode == "constant":
            return jnp.pad(x, [(0, 0), rows, cols, channels], constant_values=self.value), state
        pairs = zip(x.shape[1:3], (rows, cols), strict=True)
        y = resize(x, *(Border(size, size + sum(sides), sides[0], self.mode) for size, sides in pairs))
        return jnp.pad(y, [(0, 0)] * 3 + [channels], self.mode), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        x, (before, after) = inputs[0], zip(*self.sides, strict=True)
        if self.mode != "wrap":
            value = [self.value] if self.mode == "constant" else []
            return graph.op("Pad", x, [0, *before, 0, *after], *value, mode=self.mode)
        for axis, (size, sides) in enumerate(zip(graph.shapes[0], self.sides, strict=True), 1):
            x = graph.take(x, np.pad(np.arange(size), sides, "wrap").tolist(), axis, size)
        return x


@dataclasses.dataclass(frozen=True)
class Crop(Layer, layout="NHWC"):
    """The part of the image that has a `size`, or the size of a second input, at (top, left) or else in the centre.

    >>> L.Crop((1, 2)).apply({}, {}, L.Context(), jnp.arange(4.0).reshape(1, 1, 1, 4))[0]
    Array([[[[1., 2.]]]], dtype=float32)
    """

    size: IntOrPair | None = None
    offset: IntOrPair | None = dataclasses.field(default=None, kw_only=True)

    def _spans(self, *shapes: Shape) -> list[range]:
        out, old = _asked_size(self.size, shapes) or (), shapes[0][1:]
        room = [n - new for n, new in zip(old, out, strict=True)]
        starts = [each // 2 for each in room] if self.offset is None else _checks.pair("offset", self.offset, 0)
        if any(not 0 <= start <= spare for start, spare in zip(starts, room, strict=True)):
            raise ArgumentError(f"a crop of {out} at {self.offset or 'the centre'} does not fit its {old} image")
        return [range(start, start + new) for start, new in zip(starts, out, strict=True)]

    def shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], *map(len, self._spans(*shapes)))

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        rows, cols = self._spans(*map(example_shape, inputs))
        return inputs[0][:, rows.start : rows.stop, cols.start : cols.stop], state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        rows, cols = self._spans(*graph.shapes)
        return graph.op("Slice", inputs[0], [rows.start, cols.start], [rows.stop, cols.stop], [2, 3])

"""Plain arithmetic as layers, which imported nets are partly made of."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers._activations import Pointwise
from timl_jax.layers._contract import Arrays, Context, Layer, array_axis, checked_axis, example_shape, only
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import channels_first, channels_last

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {"abs": jnp.abs, "erf": lax.erf, "exp": jnp.exp, "log": jnp.log}


@dataclasses.dataclass(frozen=True)
class Function(Pointwise):
    """`abs`, `erf`, `exp` or `log` of each value.

    >>> L.Function("abs").apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[1., 2.]], dtype=float32)
    """

    kind: Literal["abs", "erf", "exp", "log"]

    def shape(self, *shapes: Shape) -> Shape:
        _checks.choice("kind", self.kind, _FUNCTIONS)
        return only(shapes)

    def function(self, x: Array) -> Array:
        return _FUNCTIONS[self.kind](x)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op(self.kind.title(), inputs[0])


@dataclasses.dataclass(frozen=True)
class Power(Pointwise):
    """`(scale · x + shift) ^ power`.

    >>> L.Power(2, shift=1).apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[0., 9.]], dtype=float32)
    """

    power: float = 1.0
    _: dataclasses.KW_ONLY
    scale: float = 1.0
    shift: float = 0.0

    def shape(self, *shapes: Shape) -> Shape:
        for name in ("power", "scale", "shift"):
            _checks.number(name, getattr(self, name))
        return only(shapes)

    def function(self, x: Array) -> Array:
        y = self.scale * x + self.shift
        if self.power == -0.5:
            return lax.rsqrt(y)
        return y ** (int(self.power) if self.power in range(-8, 9) else self.power)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        y = inputs[0] if self.scale == 1 else graph.op("Mul", inputs[0], self.scale)
        y = y if self.shift == 0 else graph.op("Add", y, self.shift)
        if self.power == 0.5:
            return graph.op("Sqrt", y)
        return y if self.power == 1 else graph.op("Pow", y, self.power)


@dataclasses.dataclass(frozen=True)
class Clip(Pointwise):
    """Each value kept between `low` and `high`. None is no bound.

    >>> L.Clip(0.0, 1.0).apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[0., 1.]], dtype=float32)
    """

    low: float | None = None
    high: float | None = None

    def shape(self, *shapes: Shape) -> Shape:
        for name, bound in {"low": self.low, "high": self.high}.items():
            _checks.number(name, 0 if bound is None else bound)
        return only(shapes)

    def function(self, x: Array) -> Array:
        x = x if self.low is None else jnp.where(x < self.low, self.low, x)
        return x if self.high is None else jnp.where(x > self.high, self.high, x)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        largest = float(np.finfo(np.float32).max)  # some runtimes need both bounds
        low, high = -largest if self.low is None else self.low, largest if self.high is None else self.high
        return graph.op("Clip", inputs[0], low, high)


@dataclasses.dataclass(frozen=True)
class Quantize(Pointwise):
    """Each value rounded to the nearest `step · (n - zero)`, for `n` in int8. The gradient ignores the rounding.

    >>> L.Quantize(0.5).apply({}, {}, L.Context(), jnp.array([[0.6, 100.0]]))[0]
    Array([[ 0.5, 63.5]], dtype=float32)
    """

    step: float
    zero: int = 0

    def shape(self, *shapes: Shape) -> Shape:
        _checks.within("step", self.step, 1e-37)
        _checks.within("zero", _checks.integer("zero", self.zero, -128), -128, 127)
        return only(shapes)

    def function(self, x: Array) -> Array:
        levels = Clip(-128 - self.zero, 127 - self.zero).function(_checks.widened(x) / self.step)
        return (levels + lax.stop_gradient(jnp.round(levels) - levels)) * self.step

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        grid = self.step, np.array(self.zero, np.int8)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", inputs[0], *grid), *grid)


@dataclasses.dataclass(frozen=True)
class Affine(Layer, layout="NHWC"):
    """`scale · x + shift`, for two arrays of the shape `size` that are state, and so are never trained.

    They broadcast with the input: (C, 1, 1) is one value a channel.

    >>> state = {"scale": jnp.array([2.0, 3.0]), "shift": jnp.ones(2)}
    >>> L.Affine((2,)).apply({}, state, L.Context(), jnp.ones((1, 2)))[0]
    Array([[3., 4.]], dtype=float32)
    """

    size: Sequence[int]

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast([only(shapes), _checks.integers("size", self.size)])

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return {}, {"scale": jnp.ones(self.size, jnp.float32), "shift": jnp.zeros(self.size, jnp.float32)}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return inputs[0] * channels_last(state["scale"][None]) + channels_last(state["shift"][None]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Add", graph.op("Mul", inputs[0], state["scale"][None]), state["shift"][None])


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """Give the shape that some shapes of one rank broadcast to."""
    if len(set(map(len, shapes))) > 1 or any(len({*sizes} - {1}) > 1 for sizes in zip(*shapes, strict=True)):
        raise ArgumentError(
            f"it takes inputs of one shape, or with 1 along some axes such as (channels, 1, 1); got {list(shapes)}"
        )
    return tuple(map(max, zip(*shapes, strict=True)))


def _norm(x: Array, axes: Sequence[int], keepdims: bool) -> Array:
    """The gradient at zero is zero, and not NaN."""
    squares = jnp.square(x).sum(axes, keepdims=keepdims)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "mean": jnp.mean,
    "sum": jnp.sum,
    "max": jnp.max,
    "min": jnp.min,
    "norm": _norm,
}


@dataclasses.dataclass(frozen=True)
class Reduce(Layer, layout="NHWC"):
    """The mean, sum, maximum, minimum or Euclidean norm along some axes of each example. The channels are axis 0.

    >>> L.Reduce("sum", (0,)).apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[1.]], dtype=float32)
    """

    kind: Literal["mean", "sum", "max", "min", "norm"]
    axes: Sequence[int]
    keepdims: bool = dataclasses.field(default=True, kw_only=True)

    def shape(self, *shapes: Shape) -> Shape:
        _checks.choice("kind", self.kind, _REDUCTIONS)
        shape = only(shapes)
        axes = {checked_axis(axis, shape) for axis in _checks.integers("axes", self.axes, 0)}
        if not axes or len(axes) < len(self.axes):
            raise ArgumentError(f"it needs one or more distinct axes, got {self.axes}")
        if self.keepdims:
            return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return tuple(size for axis, size in enumerate(shape) if axis not in axes) or (1,)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, axes = _checks.widened(inputs[0]), [array_axis(axis, inputs[0]) for axis in self.axes]
        y = _REDUCTIONS[self.kind](x, axes, keepdims=True)
        if self.kind in ("max", "min"):  # XLA's CPU reductions drop NaN
            y = jnp.where(jnp.isnan(x).any(axes, keepdims=True), jnp.nan, y)
        return channels_last(channels_first(y).reshape(len(x), *self.shape(example_shape(x)))), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        kind, axes = "L2" if self.kind == "norm" else self.kind.title(), [axis + 1 for axis in self.axes]
        if not self.keepdims and len(axes) == len(graph.shapes[0]):
            return graph.op("Flatten", graph.reduce(f"Reduce{kind}", inputs[0], axes))
        return graph.reduce(f"Reduce{kind}", inputs[0], axes, self.keepdims)

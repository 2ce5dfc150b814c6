"""Layers that join several inputs."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers._arithmetic import broadcast
from timl_jax.layers._contract import Arrays, Context, Layer, array_axis, checked_axis
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import finish


class _Elementwise(Layer):
    def shape(self, *shapes: Shape) -> Shape:
        if len(shapes) < 2:
            raise ArgumentError(f"it takes two or more inputs, got {len(shapes)}")
        return broadcast(shapes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Add(_Elementwise, layout="NHWC"):
    """The sum of its inputs, each times its coefficient if any are given. Axes of size 1 broadcast.

    >>> L.Add(coefficients=(1, -2)).apply({}, {}, L.Context(), jnp.array([[5.0]]), jnp.array([[1.0]]))[0]
    Array([[3.]], dtype=float32)
    """

    coefficients: Sequence[float] = ()

    def shape(self, *shapes: Shape) -> Shape:
        if len(self.coefficients) not in (0, len(shapes)):
            raise ArgumentError(f"it has {len(self.coefficients)} coefficients for {len(shapes)} inputs")
        return super().shape(*shapes)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return functools.reduce(
            jnp.add, map(jnp.multiply, self.coefficients, inputs, strict=True) if self.coefficients else inputs
        ), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        if tuple(self.coefficients) == (1, -1):
            return graph.op("Sub", *inputs)
        scaled = [x if c == 1 else graph.op("Mul", x, c) for x, c in zip(inputs, self.coefficients, strict=False)]
        return _chain("Add", graph, scaled or inputs)


@dataclasses.dataclass(frozen=True)
class Multiply(_Elementwise, layout="NHWC"):
    """The product of its inputs. Axes of size 1 broadcast, so that (channels, 1, 1) gates an image.

    >>> L.Multiply().shape((16, 8, 8), (16, 1, 1))
    (16, 8, 8)
    """

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        gate, x = min(inputs, key=jnp.size), max(inputs, key=jnp.size)
        if len(inputs) == 2 and x.size > gate.size and gate.shape == (len(x), 1, 1, x.shape[-1]):
            return jax.vmap(_gated)(x, gate[:, 0, 0]), state
        return functools.reduce(jnp.multiply, inputs), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return _chain("Mul", graph, inputs)


@dataclasses.dataclass(frozen=True)
class Maximum(_Elementwise, layout="NHWC"):
    """The largest of its inputs. Axes of size 1 broadcast.

    >>> L.Maximum().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]), jnp.ones((1, 1)))[0]
    Array([[1., 2.]], dtype=float32)
    """

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return functools.reduce(jnp.maximum, inputs), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return _chain("Max", graph, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concat(Layer, layout="NHWC"):
    """Its inputs one after another along an axis of each example, which by default is the channels.

    >>> L.Concat().shape((3, 8, 8), (5, 8, 8))
    (8, 8, 8)
    """

    axis: int = 0

    def shape(self, *shapes: Shape) -> Shape:
        axis, first = checked_axis(self.axis, shapes[0]), shapes[0]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            where = f"along axis {axis}" if axis else "in their channels"
            raise ArgumentError(f"its inputs may differ only {where}, got {list(shapes)}")
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jnp.concatenate(inputs, array_axis(self.axis, inputs[0])), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Concat", *inputs, axis=self.axis + 1)


@dataclasses.dataclass(frozen=True)
class MatMul(Layer):
    """The matrix product of its two inputs, over their last two axes.

    >>> L.MatMul().shape((2, 3), (3, 5))
    (2, 5)
    """

    def shape(self, *shapes: Shape) -> Shape:
        if len(shapes) != 2 or min(map(len, shapes)) < 2 or shapes[0][-1] != shapes[1][-2]:
            raise ArgumentError(f"it takes two inputs (..., rows, n) and (..., n, cols), got {list(shapes)}")
        return (*broadcast([shape[:-2] for shape in shapes]), shapes[0][-2], shapes[1][-1])

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jnp.matmul(*inputs, precision="highest"), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("MatMul", *inputs)


def _gated(image: Array, gain: Array) -> Array:
    """Unlike a plain product, this finds both gradients in one pass."""
    return finish(image, mean=jnp.zeros_like(gain), gain=gain)


def _chain(kind: str, graph: OnnxGraph, inputs: Sequence[str]) -> str:
    return functools.reduce(functools.partial(graph.op, kind), inputs)

"""Convolution as `decode(encode(w) @ encode(x))`, the shape that im2col, Winograd and the DFT share.

Each step is a linear map that knows its own adjoint. Autodiff would find the same gradients, but with
transposes of the large arrays that cost as much as the products.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timl_jax._checks import Shape
from timl_jax.ops import taps
from timl_jax.ops.conv.problem import Problem
from timl_jax.ops.fusion import stored
from timl_jax.ops.windows import Windows

Function = Callable[[jax.Array], jax.Array]


class Linear(NamedTuple):
    """A linear map of an array's leading axes, and its adjoint. The batch axes pass through untouched."""

    apply: Function
    adjoint: Function

    @property
    def T(self) -> "Linear":
        """The adjoint map."""
        return Linear(self.adjoint, self.apply)

    def __rshift__(self, then: "Linear") -> "Linear":
        return Linear(lambda x: then.apply(self.apply(x)), lambda x: self.adjoint(then.adjoint(x)))


STORED = Linear(stored, lambda x: x)


def reshape(old: Shape, new: Shape) -> Linear:
    """Regroup the leading axes."""
    return Linear(lambda x: x.reshape(new + x.shape[len(old) :]), lambda x: x.reshape(old + x.shape[len(new) :]))


def permute(*order: int) -> Linear:
    """Reorder the leading axes."""

    def move(source: Sequence[int], destination: Sequence[int], x: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(x, source, destination)
        places = [place for _, place in sorted(zip(source, destination, strict=True)) if moved.shape[place] > 1]
        # Moving axes of size one is free as a reshape, but as a transpose it makes a copy.
        return x.reshape(moved.shape) if places == sorted(places) else stored(moved)

    places = range(len(order))
    return Linear(functools.partial(move, order, places), functools.partial(move, places, order))


def matrix(m: np.ndarray) -> Linear:
    """Multiply the leading axis by a constant matrix, or the second by one of a stack for each of the first."""

    def multiply(m: np.ndarray, x: jax.Array) -> jax.Array:
        stack = range(m.ndim - 2)
        dimensions = ([m.ndim - 1], [m.ndim - 2]), (stack, stack)
        return lax.dot_general(m.astype(x.dtype), x, dimensions, lax.Precision.HIGHEST)

    return Linear(functools.partial(multiply, m), functools.partial(multiply, m.swapaxes(-1, -2)))


def patches(windows: Windows) -> Linear:
    """Map (channel, row, col) to (channel, row tap, window row, col tap, window col)."""
    return Linear(
        lambda x: taps.unfold(taps.unfold(stored(x), windows.cols, 2), windows.rows, 1),
        lambda x: stored(taps.fold(taps.fold(x, windows.rows, 1), windows.cols, 2)),
    )


def taps_first(problem: Problem, transposed: bool) -> Linear:
    """Map weights to (tap, group, filter, channel), or to (tap, group, channel, filter)."""
    filters, channels, rows, cols = problem.shapes["w"]
    grouped = reshape(problem.shapes["w"], (problem.groups, filters // problem.groups, channels, rows * cols))
    return grouped >> (permute(3, 0, 2, 1) if transposed else permute(3, 0, 1, 2))


@dataclasses.dataclass(frozen=True)
class Factored:
    """The kernels of a method that is one stack of matrix products in some other domain.

    Attributes:
        encode_x: from the input to (product, inner, ...).
        encode_w: from the weights to (product, outer, inner).
        encode_w_transposed: to (product, inner, outer). It transposes the weights before they grow.
        decode_y: from (product, outer, ...) to the output.
        partitioned: whether XLA will split the program between devices by itself.
    """

    problem: Problem
    encode_x: Linear
    encode_w: Linear
    encode_w_transposed: Linear
    decode_y: Linear
    partitioned: bool = False

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Correlate the input with the weights."""
        return self.decode_y.apply(self._multiply(self.encode_w.apply(w), self.encode_x.apply(x)))

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the input."""
        return self.encode_x.adjoint(self._multiply(self.encode_w_transposed.apply(w), self.decode_y.adjoint(y)))

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the weights. XLA shares both encodings with the other two kernels."""
        x, y = self.encode_x.apply(x), self.decode_y.adjoint(y)
        # XLA transposes an operand to sum over several axes, but merging them would gather a sharded batch.
        if not self.partitioned:
            x, y = (each.reshape(*each.shape[:2], math.prod(each.shape[2:])) for each in (x, y))
        dimensions = (range(2, x.ndim),) * 2, ([0], [0])
        # A first layer's product is a few long rows, and runs up to three times faster with more of them on the left.
        if y.shape[1] < x.shape[1] <= 256 and len(x) == 1:
            return self.encode_w.adjoint(stored(lax.dot_general(x, y, dimensions, self.problem.precision)).mT)
        return self.encode_w.adjoint(lax.dot_general(y, x, dimensions, self.problem.precision))

    def _multiply(self, w: jax.Array, x: jax.Array) -> jax.Array:
        return lax.dot_general(w, x, (([2], [1]), ([0], [0])), self.problem.precision)

"""Convolution as `decode(encode(x) @ encode(w).T)`, the shape that im2col, Winograd and the DFT share."""

import dataclasses

import jax
import numpy as np
from jax import lax

from timl_jax.ops._conv._linear_maps import STORED, LinearMap, matrix, permute, reshape
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._fusion import stored


@dataclasses.dataclass(frozen=True)
class Factored:
    """The kernels of a method that is one stack of matrix products in some other domain.

    Attributes:
        encode_x: from the input to (product, row, inner).
        encode_w: from the weights to (product, outer, inner).
        encode_y: the adjoint of the map from (product, row, outer) to the output.
    """

    problem: Problem
    encode_x: LinearMap
    encode_w: LinearMap
    encode_y: LinearMap

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Correlate the input with the weights."""
        x, w = self.encode_x.apply(x), self.encode_w.apply(w)
        # XLA copies the right operand of a product, so that should be the smaller.
        if x.shape[1] < w.shape[1]:
            return self.encode_y.adjoint(_transposed(stored(self._multiply(w, x, 2, 2))))
        return self.encode_y.adjoint(self._multiply(x, w, 2, 2))

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the input."""
        return self.encode_x.adjoint(self._multiply(self.encode_y.apply(y), self.encode_w.apply(w), 2, 1))

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the weights. XLA shares the encodings between the three kernels."""
        return self.encode_w.adjoint(self._multiply(self.encode_y.apply(y), self.encode_x.apply(x), 1, 1))

    def _multiply(self, a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
        return lax.dot_general(a, b, (([a_axis], [b_axis]), ([0], [0])), self.problem.precision)


def _transposed(stack: jax.Array) -> jax.Array:
    return stored(permute(0, 2, 1).apply(stack))


def over_taps(problem: Problem, m: np.ndarray) -> LinearMap:
    """Map weights to (product, filter, channel), by a matrix from the taps to each group's products."""
    filters, channels, rows, cols = shape = problem.shapes["w"]
    return (
        reshape(shape, (filters, channels, rows * cols))
        >> permute(2, 0, 1)
        >> STORED
        >> matrix(m)
        >> reshape((len(m), filters), (len(m) * problem.groups, filters // problem.groups))
    )

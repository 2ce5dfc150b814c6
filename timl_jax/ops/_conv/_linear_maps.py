"""Linear maps that know their own adjoints, from which the convolution methods are put together.

Autodiff would find the same adjoints, but with scatters, and with transposes that cost as much as the products.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timl_jax._checks import Shape
from timl_jax._windows import places_by_key
from timl_jax.ops import _taps
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import along

_ArrayFunction = Callable[[jax.Array], jax.Array]


class LinearMap(NamedTuple):
    """A linear map and its adjoint. `f >> g` runs `f` and then `g`."""

    apply: _ArrayFunction
    adjoint: _ArrayFunction

    @property
    def T(self) -> LinearMap:
        """The adjoint map."""
        return LinearMap(self.adjoint, self.apply)

    def __rshift__(self, then: LinearMap) -> LinearMap:
        return LinearMap(lambda x: then.apply(self.apply(x)), lambda x: self.adjoint(then.adjoint(x)))


# `STORED.T` stores on the way back, and `STORED >> STORED.T` both ways.
STORED = LinearMap(stored, lambda x: x)


def reshape(old: Shape, new: Shape) -> LinearMap:
    """Regroup the leading axes."""
    return LinearMap(lambda x: x.reshape(new + x.shape[len(old) :]), lambda x: x.reshape(old + x.shape[len(new) :]))


def permute(*order: int) -> LinearMap:
    """Reorder the leading axes."""
    places = range(len(order))
    return LinearMap(functools.partial(_move, order, places), functools.partial(_move, places, order))


def _move(source: Sequence[int], destination: Sequence[int], x: jax.Array) -> jax.Array:
    moved = jnp.moveaxis(x, source, destination)
    places = [place for _, place in sorted(zip(source, destination, strict=True)) if moved.shape[place] > 1]
    # Moving axes of size one is free as a reshape, but as a transpose it makes a copy.
    return x.reshape(moved.shape) if places == sorted(places) else moved


def matrix(m: np.ndarray) -> LinearMap:
    """Multiply the leading axis by a constant matrix, or the second by one of a stack for each of the first."""

    def multiply(m: np.ndarray, x: jax.Array) -> jax.Array:
        stack = range(m.ndim - 2)
        dimensions = ([m.ndim - 1], [m.ndim - 2]), (stack, stack)
        return lax.dot_general(m.astype(x.dtype), x, dimensions, lax.Precision.HIGHEST)

    return LinearMap(functools.partial(multiply, m), functools.partial(multiply, m.swapaxes(-1, -2)))


def sparse(rows: np.ndarray, cols: np.ndarray, values: np.ndarray, shape: Shape, axis: int) -> LinearMap:
    """Multiply an axis by a matrix with a few entries in each row and column, in one fused loop."""

    def multiply(rows: np.ndarray, cols: np.ndarray, size: int, x: jax.Array) -> jax.Array:
        def term(sources: np.ndarray, weights: np.ndarray) -> jax.Array:
            return _taps.take(x, sources, axis) * along(weights, axis, x.ndim)

        # A short row reads its first entry again, with a weight of zero.
        entries = places_by_key(rows, size)
        sources = np.append(cols, 0)[np.where(entries < 0, entries[0], entries)]
        return _taps.reduce_rows(term, jnp.add, sources, np.append(values, 0)[entries].astype(x.dtype))

    return LinearMap(
        functools.partial(multiply, rows, cols, shape[0]), functools.partial(multiply, cols, rows, shape[1])
    )

"""What `"auto"` runs when each filter reads one channel of its own: shifted multiplies, fused into one loop."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _checks
from timl_jax.ops import _taps
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import NHWC


def is_small_depthwise(problem: Problem) -> bool:
    """Tell whether a convolution is depthwise, with a window small enough to unroll."""
    return problem.channels == problem.filters == problem.groups and max(problem.windows.window) <= 7


@dataclasses.dataclass(frozen=True)
class Depthwise:
    """Each kernel is a sum of shifted products."""

    problem: Problem

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Sum the taps of each window."""
        tables = [(s.positions, np.where(s.inside, np.arange(s.window)[:, None], -1)) for s in self.problem.windows]
        return _weighted_sum(x, w, tables)

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Sum the windows that read each pixel."""
        return _weighted_sum(y, w, [slide.readers()[::-1] for slide in self.problem.windows])

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Add up the rows in one fused loop, which XLA vectorises as it would not a reduction, and then the rest."""
        (rows, cols), x, y = self.problem.windows, stored(_checks.widened(x)), stored(_checks.widened(y))

        def products(pixel_rows: np.ndarray, row: np.ndarray) -> jax.Array:
            under = _taps.unfold(_taps.take_or_zero(x, pixel_rows, 1), cols, 2)
            return under * _taps.take(y, row, 1)[:, None, None]

        sums = _taps.reduce_rows(products, jnp.add, rows.positions.T, np.arange(rows.count))
        return jnp.moveaxis(stored(sums).sum((0, 3)), 2, 0)[:, None]


def _weighted_sum(images: jax.Array, w: jax.Array, tables: Sequence[Sequence[np.ndarray]]) -> jax.Array:
    """Sum pixels times weights, by a table of pixels and one of taps (-1 for none) for each axis."""
    w = stored(_checks.widened(w).transpose(1, 2, 3, 0))

    def read(value: jax.Array, row_tap: jax.Array, col_tap: jax.Array) -> jax.Array:
        weight = _taps.take(_taps.take(w, row_tap.ravel(), 1), col_tap.ravel(), 2)
        return jnp.where((row_tap >= 0) & (col_tap >= 0), value, 0) * weight

    return stored(_taps.reduce_grid(read, jnp.add, [stored(_checks.widened(images))], tables, NHWC))

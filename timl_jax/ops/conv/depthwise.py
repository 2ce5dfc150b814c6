"""What `"auto"` runs when each filter reads one channel of its own: shifted multiplies, fused into one loop."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _checks
from timl_jax.ops import taps
from timl_jax.ops.conv.problem import Kernels, Problem
from timl_jax.ops.fusion import stored
from timl_jax.ops.layout import BATCH_LAST, along


def applies(problem: Problem) -> bool:
    """Tell whether a convolution is depthwise, with a window small enough to unroll."""
    return problem.channels == problem.filters == problem.groups and max(problem.windows.window) <= 7


@dataclasses.dataclass(frozen=True)
class Depthwise:
    """The weight gradient is a reduction that no loop fuses, so it is left to another method."""

    problem: Problem
    other: Kernels

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Sum the taps of each window."""
        tables = [(s.positions, np.where(s.inside, np.arange(s.window)[:, None], -1)) for s in self.problem.windows]
        return _weighted_sum(x, w, tables)

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Sum the windows that read each pixel."""
        return _weighted_sum(y, w, [slide.readers()[::-1] for slide in self.problem.windows])

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the weights."""
        return self.other.w(x, y)


def _weighted_sum(images: jax.Array, w: jax.Array, tables: Sequence[Sequence[np.ndarray]]) -> jax.Array:
    """Sum pixels times weights, by a table of pixels and one of taps (-1 for none) for each axis."""

    def read(value: jax.Array, row_tap: jax.Array, col_tap: jax.Array) -> jax.Array:
        weight = taps.take(taps.take(w[:, 0], row_tap.ravel(), 1), col_tap.ravel(), 2)
        return jnp.where((row_tap >= 0) & (col_tap >= 0), value, 0) * along(weight, 0, value.ndim)

    return stored(taps.reduce_grid(read, jnp.add, [stored(_checks.widened(images))], tables, BATCH_LAST))

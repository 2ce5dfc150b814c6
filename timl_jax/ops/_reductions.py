"""The maxima and the means of windows in XLA, for any layout and dtype, and their backward passes."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from timl_jax import _checks
from timl_jax._windows import Slide, Windows
from timl_jax.ops import _taps
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import Axes, along
from timl_jax.ops._native import ArrayList

_LARGEST_IN_ONE_PASS = 16


def maxima(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    """Max-pool an array of any layout."""
    for each in pooling_passes(windows):
        x = stored(_maximum(stored(x), each, axes))
    return x


def winners(x: jax.Array, largest: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    """Give the first tap of each window, in row-major order, that holds its maximum or a NaN."""
    count = math.prod(windows.window)
    dtype = np.int8 if count < 128 else np.int32

    def read(value: jax.Array, row_tap: jax.Array, col_tap: jax.Array) -> jax.Array:
        tap = (row_tap * windows.cols.window + col_tap).astype(dtype)
        return jnp.where((value == largest) | (value != value), tap, dtype(count))

    # A tap in the padding reads the nearest pixel instead, and so takes that pixel's number.
    tables = [(s.positions, s.positions.clip(0, s.size - 1) - s.starts) for s in windows]
    return _taps.reduce_grid(read, jnp.minimum, [x], tables, axes)


def pooling_passes(windows: Windows) -> list[Windows]:
    """Split a large window into a row and then a column, which cost its two sides and not its area."""
    if math.prod(windows.window) <= _LARGEST_IN_ONE_PASS or 1 in windows.window:
        return [windows]
    rows, cols = windows
    return [Windows(Slide.over_each(rows.size), cols), Windows(rows, Slide.over_each(cols.count))]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _maximum(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    # Padding reads the nearest pixel, which its window holds anyway.
    return _taps.reduce_grid(lambda value: value, jnp.maximum, [x], [(s.positions,) for s in windows], axes)


@_maximum.defjvp
def _maximum_jvp(windows: Windows, axes: Axes, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    y = _maximum(primals[0], windows, axes)
    # Storing x again keeps XLA from sharing the gathers of the maximum, which it would then write out.
    x, largest = (stored(jax.lax.stop_gradient(each)) for each in (primals[0], y))
    winner = stored(winners(x, largest, windows, axes))
    return y, _taps.tangent_from(lambda cotangent: undo_maxima(cotangent, winner, windows, axes), y, tangents[0])


def undo_maxima(cotangent: jax.Array, winner: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    """Give each window's cotangent to the pixel under its winning tap, or to none if that is negative."""

    def read(cotangent: jax.Array, winner: jax.Array, row_tap: jax.Array, col_tap: jax.Array) -> jax.Array:
        tap = jnp.where((row_tap < 0) | (col_tap < 0), -2, row_tap * windows.cols.window + col_tap)
        # On integers, a short loop over the channels would compile to branches, four times slower.
        return jnp.where(winner.astype(jnp.float32) == tap.astype(jnp.float32), cotangent, 0)

    return _taps.reduce_grid(read, jnp.add, [cotangent, winner], [s.readers()[::-1] for s in windows], axes)


def divisors(slide: Slide, count_padding: bool | None) -> np.ndarray:
    """Count the taps that each window averages over, along one axis."""
    if count_padding is None:
        return np.ones(slide.count, int)
    return (slide.positions < slide.size + slide.after if count_padding else slide.inside).sum(0)


def areas(windows: Windows, count_padding: bool | None, dtype: DTypeLike) -> jax.Array:
    """Count the taps that each window averages over."""
    down, across = (jnp.asarray(divisors(slide, count_padding), dtype) for slide in windows)
    return jnp.outer(down, across)


def _divided(x: jax.Array, windows: Windows, axes: Axes, count_padding: bool | None) -> jax.Array:
    return x / along(areas(windows, count_padding, x.dtype), axes.row, x.ndim)


def means(x: jax.Array, windows: Windows, axes: Axes, count_padding: bool | None) -> jax.Array:
    """Mean-pool an array of any layout."""
    total = _checks.widened(x)
    for each in pooling_passes(windows):
        total = _sums(stored(total), each, axes)
    return stored(_divided(total, windows, axes, count_padding)).astype(x.dtype)


def undo_means(cotangent: jax.Array, windows: Windows, axes: Axes, count_padding: bool | None) -> jax.Array:
    """Share each window's cotangent among its pixels."""
    share = _divided(_checks.widened(cotangent), windows, axes, count_padding)
    for each in reversed(pooling_passes(windows)):
        share = _spread(stored(share), each, axes)
    return share.astype(cotangent.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _sums(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    return _taps.add_grid(x, [slide.positions for slide in windows], axes)


@_sums.defjvp
def _sums_jvp(windows: Windows, axes: Axes, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    y = _sums(primals[0], windows, axes)
    return y, _taps.tangent_from(lambda cotangent: _spread(cotangent, windows, axes), y, tangents[0])


def _spread(cotangent: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    return _taps.add_grid(cotangent, [slide.readers()[1] for slide in windows], axes)

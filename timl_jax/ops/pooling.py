"""Max and mean pooling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._errors import ArgumentError
from timl_jax.ops import taps
from timl_jax.ops._operator import operator
from timl_jax.ops.fusion import stored
from timl_jax.ops.layout import Axes, Layout, along
from timl_jax.ops.windows import Padding, Slide, Windows

_LARGEST_IN_ONE_PASS = 16


@operator()
def max_pool(
    x: Real[ArrayLike, "*batch channels height width"],
    window: IntOrPair,
    *,
    stride: IntOrPair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = True,
    output_size: IntOrPair | None = None,
    layout: Layout = "NCHW",
) -> Real[Array, "*batch channels out_height out_width"]:
    """Take the maximum of each window.

    Padding never wins, NaN always does, and the first maximum in row-major order takes the whole gradient.
    `stride` defaults to the window. `ceil_mode` keeps a last, partial window, as in Caffe;
    `output_size` sets the number of windows outright.

    >>> max_pool(jnp.arange(6.0).reshape(1, 2, 3), 2)
    Array([[[4., 5.]]], dtype=float32)
    """
    x = jnp.asarray(x)
    axes = Axes.of(x, layout)
    return window_maxima(x, Windows.pooling(axes.size(x), window, stride, padding, ceil_mode, output_size), axes)


@operator()
def mean_pool(
    x: Real[ArrayLike, "*batch channels height width"],
    window: IntOrPair,
    *,
    stride: IntOrPair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = True,
    output_size: IntOrPair | None = None,
    count_padding: bool = True,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels out_height out_width"]:
    """Average each window. The options are those of `max_pool`.

    The divisor counts padding (unless `count_padding=False`) but not the overhang that `ceil_mode` adds,
    as in Caffe.

    >>> mean_pool(jnp.arange(4.0).reshape(1, 2, 2), 2)
    Array([[[1.5]]], dtype=float32)
    """
    x = _checks.floating(x)
    axes = Axes.of(x, layout)
    windows = Windows.pooling(axes.size(x), window, stride, padding, ceil_mode, output_size)
    return window_means(x, windows, axes, count_padding)


@operator()
def undo_mean_pool(
    cotangent: Float[ArrayLike, "*batch channels out_height out_width"],
    size: IntOrPair,
    window: IntOrPair,
    *,
    stride: IntOrPair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = True,
    output_size: IntOrPair | None = None,
    count_padding: bool = True,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels height width"]:
    """Run `mean_pool` backward, to an input of `size`. Overlapping windows add.

    >>> undo_mean_pool(jnp.full((1, 1, 1), 4.0), (1, 2), (1, 2))
    Array([[[2., 2.]]], dtype=float32)
    """
    cotangent = _checks.floating(cotangent)
    axes = Axes.of(cotangent, layout, "cotangent")
    windows = Windows.pooling(_checks.pair("size", size), window, stride, padding, ceil_mode, output_size)
    if axes.size(cotangent) != windows.out:
        raise ArgumentError(
            f"pooling {windows.size} images gives {windows.out}, but cotangent is {axes.size(cotangent)}"
        )
    share = _checks.widened(cotangent)
    share = share / _areas(share, windows, axes, count_padding)
    for each in reversed(_passes(windows)):
        share = _spread(stored(share), each, axes)
    return share.astype(cotangent.dtype)


def window_maxima(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    """Max-pool an array of any layout."""
    for each in _passes(windows):
        x = stored(_maximum(stored(x), each, axes))
    return x


def winners(x: jax.Array, maxima: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    """Give the first tap of each window, in row-major order, that holds its maximum or a NaN."""
    count = math.prod(windows.window)
    dtype = np.int8 if count < 128 else np.int32

    def read(value: jax.Array, row_tap: jax.Array, col_tap: jax.Array) -> jax.Array:
        tap = (row_tap * windows.cols.window + col_tap).astype(dtype)
        return jnp.where((value == maxima) | (value != value), tap, dtype(count))

    # A tap in the padding reads the nearest pixel instead, and so takes that pixel's number.
    tables = [(s.positions, s.positions.clip(0, s.size - 1) - s.starts) for s in windows]
    return taps.reduce_grid(read, jnp.minimum, [x], tables, axes)


def _passes(windows: Windows) -> list[Windows]:
    """Split a large window into a row and then a column, which cost its two sides and not its area."""
    if math.prod(windows.window) <= _LARGEST_IN_ONE_PASS or 1 in windows.window:
        return [windows]
    rows, cols = windows
    return [Windows(Slide.over_each(rows.size), cols), Windows(rows, Slide.over_each(cols.count))]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _maximum(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    # Padding reads the nearest pixel, which its window holds anyway.
    return taps.reduce_grid(lambda value: value, jnp.maximum, [x], [(s.positions,) for s in windows], axes)


@_maximum.defjvp
def _maximum_jvp(windows: Windows, axes: Axes, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = _maximum(primals[0], windows, axes)
    # Storing x again keeps XLA from sharing the gathers of the maximum, which it would then write out.
    x, maxima = (stored(jax.lax.stop_gradient(each)) for each in (primals[0], y))
    winner = stored(winners(x, maxima, windows, axes))

    def read(cotangent: jax.Array, winner: jax.Array, row_tap: jax.Array, col_tap: jax.Array) -> jax.Array:
        tap = jnp.where((row_tap < 0) | (col_tap < 0), -1, row_tap * windows.cols.window + col_tap)
        # On integers, a short loop over the channels would compile to branches, four times slower.
        return jnp.where(winner.astype(jnp.float32) == tap.astype(jnp.float32), cotangent, 0)

    def backward(cotangent: jax.Array) -> jax.Array:
        return taps.reduce_grid(read, jnp.add, [cotangent, winner], [s.readers()[::-1] for s in windows], axes)

    return y, taps.tangent_from(backward, y, tangents[0])


def divisors(slide: Slide, count_padding: bool) -> np.ndarray:
    """Count the taps that each window averages over, along one axis."""
    return (slide.positions < slide.size + slide.after if count_padding else slide.inside).sum(0)


def _areas(x: jax.Array, windows: Windows, axes: Axes, count_padding: bool) -> jax.Array:
    areas = np.outer(*(divisors(slide, count_padding) for slide in windows))
    return along(areas.astype(x.dtype), axes.row, x.ndim)


def window_means(x: jax.Array, windows: Windows, axes: Axes, count_padding: bool) -> jax.Array:
    """Mean-pool an array of any layout."""
    total = _checks.widened(x)
    for each in _passes(windows):
        total = _sums(stored(total), each, axes)
    return stored(total / _areas(total, windows, axes, count_padding)).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _sums(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    return taps.add_grid(x, [slide.positions for slide in windows], axes)


@_sums.defjvp
def _sums_jvp(windows: Windows, axes: Axes, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = _sums(primals[0], windows, axes)
    return y, taps.tangent_from(lambda cotangent: _spread(cotangent, windows, axes), y, tangents[0])


def _spread(cotangent: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    return taps.add_grid(cotangent, [slide.readers()[1] for slide in windows], axes)

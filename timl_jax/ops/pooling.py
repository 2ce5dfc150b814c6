"""Max and mean pooling. Each pools one axis at a time, so a window costs its two sides and not its area."""

import functools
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
from timl_jax.ops.layout import Axes, Layout, along
from timl_jax.ops.windows import Padding, Slide, Windows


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
    if axes.size(cotangent) != windows.count:
        raise ArgumentError(
            f"pooling {windows.size} images gives {windows.count}, but cotangent is {axes.size(cotangent)}"
        )
    return _spread_means(cotangent, windows, axes, count_padding)


def window_maxima(x: jax.Array, windows: Windows, axes: Axes) -> jax.Array:
    """Max-pool an array of any layout."""
    # Columns go first, so that ties resolve in row-major order.
    return _maximum(_maximum(x, windows.cols, axes.col), windows.rows, axes.row)


def first_maximum(x: jax.Array, slide: Slide, axis: int) -> tuple[jax.Array, jax.Array]:
    """Return each window's maximum along one axis, and the tap that holds it."""
    # A tap in the padding reads the nearest pixel instead, which its window holds anyway.
    pixels = slide.positions.clip(0, slide.size - 1)
    offsets = (pixels - slide.starts).astype(np.int8 if slide.window < 128 else np.int32)

    def read(pixel: Any, offset: Any) -> tuple[jax.Array, jax.Array]:
        value = taps.take(x, pixel, axis)
        return value, jnp.zeros_like(value, offsets.dtype) + along(offset, axis, x.ndim)

    def better(best: tuple[jax.Array, jax.Array], other: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        keep = (best[0] >= other[0]) | (best[0] != best[0])
        return jnp.where(keep, best[0], other[0]), jnp.where(keep, best[1], other[1])

    return taps.reduce_rows(read, better, pixels, offsets)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _maximum(x: jax.Array, slide: Slide, axis: int) -> jax.Array:
    return first_maximum(x, slide, axis)[0]


@_maximum.defjvp
def _maximum_jvp(slide: Slide, axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    y, winner = _maximum(x, slide, axis), first_maximum(jax.lax.stop_gradient(x), slide, axis)[1]
    tap_table, window_table = slide.readers()

    def backward(cotangent: jax.Array) -> jax.Array:
        def read(tap: Any, window: Any) -> jax.Array:
            won = taps.take(winner, window, axis) == along(tap, axis, x.ndim)
            return jnp.where(won, taps.take(cotangent, window, axis), 0)

        return taps.reduce_rows(read, jnp.add, tap_table.astype(winner.dtype), window_table)

    return y, taps.tangent_from(backward, y, tangent)


def divisors(slide: Slide, count_padding: bool) -> np.ndarray:
    """Count the taps that each window averages over, along one axis."""
    return (slide.positions < slide.size + slide.after if count_padding else slide.inside).sum(0)


def _areas(x: jax.Array, windows: Windows, axes: Axes, count_padding: bool) -> jax.Array:
    areas = np.outer(*(divisors(slide, count_padding) for slide in windows))
    return along(areas.astype(x.dtype), axes.row, x.ndim)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def window_means(x: jax.Array, windows: Windows, axes: Axes, count_padding: bool) -> jax.Array:
    """Mean-pool an array of any layout."""
    total = taps.add_rows(_checks.widened(x), windows.rows.positions, axes.row)
    total = taps.add_rows(total, windows.cols.positions, axes.col)
    return (total / _areas(total, windows, axes, count_padding)).astype(x.dtype)


@window_means.defjvp
def _window_means_jvp(
    windows: Windows, axes: Axes, count_padding: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    y = window_means(primals[0], windows, axes, count_padding)
    return y, taps.tangent_from(lambda g: _spread_means(g, windows, axes, count_padding), y, tangents[0])


def _spread_means(cotangent: jax.Array, windows: Windows, axes: Axes, count_padding: bool) -> jax.Array:
    share = _checks.widened(cotangent)
    share = share / _areas(share, windows, axes, count_padding)
    share = taps.add_rows(share, windows.cols.readers()[1], axes.col)
    return taps.add_rows(share, windows.rows.readers()[1], axes.row).astype(cotangent.dtype)

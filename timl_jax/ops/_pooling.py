"""Max and mean pooling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._errors import ArgumentError
from timl_jax._windows import Padding, Windows
from timl_jax.kernels import Planes, Pool
from timl_jax.ops import _native, _reductions
from timl_jax.ops._finish import finish
from timl_jax.ops._layout import Axes, Layout
from timl_jax.ops._operator import operator
from timl_jax.ops._planes import pool_planes
from timl_jax.ops._reductions import pooling_passes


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

    >>> timl.max_pool(jnp.arange(6.0).reshape(1, 2, 3), 2)
    Array([[[4., 5.]]], dtype=float32)
    """
    x = jnp.asarray(x)
    windows = Windows.pooling(Axes.of(x, layout).size(x), window, stride, padding, ceil_mode, output_size)
    return pooled(x, Pool("max", windows), layout)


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

    >>> timl.mean_pool(jnp.arange(4.0).reshape(1, 2, 2), 2)
    Array([[[1.5]]], dtype=float32)
    """
    x = _checks.floating(x)
    windows = Windows.pooling(Axes.of(x, layout).size(x), window, stride, padding, ceil_mode, output_size)
    return pooled(x, Pool("mean", windows, count_padding), layout)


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

    >>> timl.undo_mean_pool(jnp.full((1, 1, 1), 4.0), (1, 2), (1, 2))
    Array([[[2., 2.]]], dtype=float32)
    """
    cotangent = _checks.floating(cotangent)
    axes = Axes.of(cotangent, layout, "cotangent")
    windows = Windows.pooling(_checks.pair("size", size), window, stride, padding, ceil_mode, output_size)
    if axes.size(cotangent) != windows.out:
        raise ArgumentError(
            f"pooling {windows.size} images gives {windows.out}, but cotangent is {axes.size(cotangent)}"
        )
    return _reductions.undo_means(cotangent, windows, axes, count_padding)


def pooled(x: jax.Array, pool: Pool, layout: Layout) -> jax.Array:
    """Pool images of either layout."""
    for windows in pooling_passes(pool.windows) if x.dtype == jnp.float32 else [pool.windows]:
        x = _one_pass(x, pool._replace(windows=windows), layout)
    return x


def _one_pass(x: jax.Array, pool: Pool, layout: Layout) -> jax.Array:
    if x.dtype == jnp.float32 and _native.takes(x):
        if layout == "NHWC":
            return finish(x, pool=pool)
        if (planes := Planes(x.shape, pool)).fits:
            return pool_planes(planes, x)
    if pool.kind == "max":
        return _reductions.maxima(x, pool.windows, Axes.of(x, layout))
    return _reductions.means(x, pool.windows, Axes.of(x, layout), pool.count_padding)

"""Max pooling that records where each maximum was, and the two ways back."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Real

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._windows import Padding, Windows
from timl_jax.kernels import Kernel, Planes, Pool, Target, scatter_kernel
from timl_jax.ops import _native
from timl_jax.ops._finish import nhwc_winners
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import Axes, Layout, along
from timl_jax.ops._native import run_operation
from timl_jax.ops._operator import operator
from timl_jax.ops._planes import nchw_winners
from timl_jax.ops._pooling import pooled
from timl_jax.ops._reductions import maxima, winners


class Pooled(NamedTuple):
    """The maxima of the windows, and where they were."""

    values: Real[Array, "*batch channels out_height out_width"]
    indices: Int[Array, "*batch channels out_height out_width"]


@operator()
def max_pool_with_indices(
    x: Real[ArrayLike, "*batch channels height width"],
    window: IntOrPair,
    *,
    stride: IntOrPair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = True,
    output_size: IntOrPair | None = None,
    layout: Layout = "NCHW",
) -> Pooled:
    """Run `max_pool`, and give each maximum's index within its image: `c·H·W + h·W + w` in any layout.

    >>> timl.max_pool_with_indices(jnp.array([[[1.0, 7.0], [7.0, 3.0]]]), 2).indices
    Array([[[1]]], dtype=int32)
    """
    x = jnp.asarray(x)
    axes = Axes.of(x, layout)
    height, width = axes.size(x)
    windows = Windows.pooling((height, width), window, stride, padding, ceil_mode, output_size)
    values, tap = pooled(x, pool := Pool("max", windows), layout), _winners(jax.lax.stop_gradient(x), pool, layout)
    rows = tap // windows.cols.window + along(windows.rows.starts, axes.row, x.ndim)
    cols = tap % windows.cols.window + along(windows.cols.starts, axes.col, x.ndim)
    channels = along(jnp.arange(x.shape[axes.channel]), axes.channel, x.ndim)
    return Pooled(values, ((channels * height + rows) * width + cols).astype(jnp.int32))


def _winners(x: jax.Array, pool: Pool, layout: Layout) -> jax.Array:
    """Give the tap of each window that holds its maximum."""
    if x.dtype == jnp.float32 and _native.takes(x):
        if layout == "NHWC":
            return nhwc_winners(x, pool).astype(jnp.int32)
        if (of := Planes(x.shape, pool)).fits:
            return nchw_winners(of, x)
    axes = Axes.of(x, layout)
    return winners(stored(stored(x)), maxima(x, pool.windows, axes), pool.windows, axes).astype(jnp.int32)


def undo_max_pool(
    cotangent: Float[ArrayLike, "*batch channels out_height out_width"],
    indices: Int[ArrayLike, "*batch channels out_height out_width"],
    size: IntOrPair,
    *,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels height width"]:
    """Run `max_pool` backward, to an input of `size`. Windows that share a maximum add.

    >>> timl.undo_max_pool(jnp.ones((1, 1, 2)), jnp.array([[[1, 1]]]), (1, 3))
    Array([[[0., 2., 0.]]], dtype=float32)
    """
    return _checked_scatter(cotangent, indices, size, layout, add=True)


def max_unpool(
    values: Float[ArrayLike, "*batch channels out_height out_width"],
    indices: Int[ArrayLike, "*batch channels out_height out_width"],
    size: IntOrPair,
    *,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels height width"]:
    """Put each pooled value back at its index, in zeros of `size`. Windows that share a maximum do not add.

    >>> timl.max_unpool(jnp.ones((1, 1, 2)), jnp.array([[[1, 1]]]), (1, 3))
    Array([[[0., 1., 0.]]], dtype=float32)
    """
    return _checked_scatter(values, indices, size, layout, add=False)


def _checked_scatter(values: Any, indices: ArrayLike, size: IntOrPair, layout: Layout, add: bool) -> jax.Array:
    size = _checks.pair("size", size)
    channels = values.shape[Axes.of(values, layout, "values").channel]
    _checks.indices("indices", indices, 0, channels * math.prod(size))
    return _scatter(values, indices, (channels, *size), layout, add)


@operator(2)
def _scatter(values: jax.Array, indices: Any, shape: _checks.Shape, layout: Layout, add: bool) -> jax.Array:
    values = _checks.floating(values)
    _checks.same_shape(values=values, indices=indices)
    operation, arrays = _Scatter(values.shape, shape, layout, add), (_checks.widened(values), indices.astype(jnp.int32))
    found = run_operation(operation, *arrays) if _native.takes(*arrays) else operation.plain(*arrays)
    return found[0].astype(values.dtype)


@dataclasses.dataclass(frozen=True)
class _Scatter:
    shape: _checks.Shape
    image: _checks.Shape
    layout: Layout
    add: bool

    def plain(self, values: jax.Array, indices: jax.Array) -> list[jax.Array]:
        if values.ndim > 3:
            return jax.vmap(self.plain)(values, indices)
        pixels = math.prod(self.image)
        places, valid = jnp.zeros(pixels, values.dtype).at[indices], ((indices >= 0) & (indices < pixels)).all()
        flat = jnp.where(valid, places.add(values) if self.add else places.set(values), jnp.nan)
        return [Axes(0, 1, 2).move(flat.reshape(self.image), Axes.of(values, self.layout))]

    def kernel(self, target: Target) -> Kernel:
        return scatter_kernel(self.shape, self.image, self.layout == "NHWC", self.add, target)

"""The `"im2col"` method: copy every window out as a row, and multiply once."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timl_jax._checks import Shape
from timl_jax._windows import Slide, Windows
from timl_jax.ops import _taps
from timl_jax.ops._conv._factored import Factored
from timl_jax.ops._conv._linear_maps import STORED, LinearMap, permute, reshape
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import along


def by_im2col(problem: Problem, batch: int) -> Factored:
    """Factor the convolution as `[pixels, taps·channels] @ [taps·channels, filters]` for each group."""
    windows, groups = problem.windows, problem.groups
    filters, channels, *window = problem.shapes["w"]
    pixels = batch * math.prod(windows.out)

    def by_group(inner: Shape, width: int) -> LinearMap:
        """Map (image, row, col, *inner, channel) to (group, pixel, the rest)."""
        count = math.prod(inner)
        split = reshape((batch, *windows.out, *inner, groups * width), (pixels, count, groups, width))
        merge = reshape((groups, pixels, count, width), (groups, pixels, count * width))
        return STORED >> split >> permute(2, 0, 1) >> (STORED >> merge if groups > 1 else merge)

    patches = STORED >> LinearMap(lambda x: _patches(x, windows), lambda x: _overlap(x, windows))
    pointwise = windows == Windows(*map(Slide.over_each, windows.size))
    taps_outside = permute(0, 2, 3, 1) if window == [1, 1] else permute(0, 2, 3, 1) >> STORED
    return Factored(
        problem,
        encode_x=by_group((), channels) if pointwise else patches >> by_group(windows.window, channels),
        encode_w=taps_outside >> reshape((filters, *window, channels), (groups, filters // groups, -1)),
        encode_y=by_group((), filters // groups),
    )


def _patches(x: jax.Array, windows: Windows) -> jax.Array:
    """Map NHWC images to (image, window row, window col, row tap, col tap, channel)."""
    rows, cols = windows
    padded = stored(jnp.pad(x, [(0, 0), *((slide.before, max(slide.overhang, 0)) for slide in windows), (0, 0)]))
    corners = np.stack(np.meshgrid(rows.starts + rows.before, cols.starts + cols.before, indexing="ij"), -1)
    # Gathering whole blocks keeps the runs long even when there are few channels.
    axes = lax.GatherDimensionNumbers(offset_dims=(0, 3, 4, 5), collapsed_slice_dims=(), start_index_map=(1, 2))
    block = len(x), rows.span, cols.span, x.shape[3]
    blocks = lax.gather(padded, corners, axes, block, mode="promise_in_bounds")
    return lax.slice(blocks, (0,) * 6, blocks.shape, (1, 1, 1, rows.dilation, cols.dilation, 1))


def _overlap(patches: jax.Array, windows: Windows) -> jax.Array:
    """Add patches back into images: the adjoint of `_patches`."""

    def rows_under(tap: np.ndarray, window: np.ndarray) -> jax.Array:
        taken = jnp.moveaxis(patches.at[:, window, :, tap].get(mode="clip", wrap_negative_indices=False), 0, 1)
        return jnp.where(along(tap >= 0, 1, taken.ndim), taken, 0)

    strips = stored(_taps.reduce_rows(rows_under, jnp.add, *windows.rows.readers()))
    tap, window = windows.cols.readers()
    return _taps.add_rows(lax.collapse(strips, 2, 4), np.where(tap < 0, -1, window * windows.cols.window + tap), 2)

"""im2col, its index table, and col2im."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Real

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair, Shape
from timl_jax._errors import ArgumentError
from timl_jax._windows import Padding, Windows
from timl_jax.kernels import Columns, Kernel, Target
from timl_jax.ops import _native, _taps
from timl_jax.ops._layout import Axes, Layout
from timl_jax.ops._native import ArrayList, run_operation
from timl_jax.ops._operator import operator


@operator(0)
def im2col_indices(
    size: IntOrPair,
    window: IntOrPair,
    *,
    stride: IntOrPair = 1,
    padding: Padding = 0,
    dilation: IntOrPair = 1,
    flip: bool = False,
) -> Int[Array, "taps windows"]:
    """Tabulate the pixel `h·W + w` that each tap of each window reads, with -1 in the padding.

    The table is for one channel of an image of `size`, and serves every channel.

    >>> timl.im2col_indices((1, 2), (1, 2), padding=(0, 1))
    Array([[-1,  0,  1],
           [ 0,  1, -1]], dtype=int32)
    """
    return _indices(Windows.over(_checks.pair("size", size), window, stride, padding, dilation), flip)


def _indices(windows: Windows, flip: bool) -> jax.Array:
    pixels = jnp.arange(1, np.prod(windows.size) + 1, dtype=jnp.int32).reshape(1, *windows.size)
    return _unfold(pixels, windows, flip) - 1


def im2col(
    x: Real[ArrayLike, "*batch channels height width"],
    window: IntOrPair | None = None,
    *,
    stride: IntOrPair = 1,
    padding: Padding = 0,
    dilation: IntOrPair = 1,
    flip: bool = False,
    indices: Int[ArrayLike, "taps windows"] | None = None,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels_by_taps windows"]:
    """Copy each window into a column, so that `w.reshape(filters, -1) @ columns` is the convolution.

    Give either a `window` with its options, or a table of `indices` like that of `im2col_indices`.

    >>> timl.im2col(jnp.array([[[1.0, 2.0, 3.0]]]), (1, 2))
    Array([[1., 2.],
           [2., 3.]], dtype=float32)
    """
    if indices is not None:
        _check_table(indices, Axes.of(x, layout).size(x), window)  # type: ignore[arg-type]
    return _im2col(x, indices, window, stride, padding, dilation, flip, layout)


def col2im(
    columns: Real[ArrayLike, "*batch channels_by_taps windows"],
    size: IntOrPair,
    window: IntOrPair | None = None,
    *,
    stride: IntOrPair = 1,
    padding: Padding = 0,
    dilation: IntOrPair = 1,
    flip: bool = False,
    indices: Int[ArrayLike, "taps windows"] | None = None,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels height width"]:
    """Add columns back into images of `size`: the adjoint of `im2col`, with the same options.

    >>> timl.col2im(jnp.ones((2, 2)), (1, 3), (1, 2))
    Array([[[1., 2., 1.]]], dtype=float32)
    """
    if indices is not None:
        _check_table(indices, _checks.pair("size", size), window)
    return _col2im(columns, indices, size, window, stride, padding, dilation, flip, layout)


def _check_table(indices: ArrayLike, size: Pair, window: IntOrPair | None) -> None:
    if window is not None or np.ndim(indices) != 2:
        raise ArgumentError("indices must be a (taps, windows) matrix, given in place of a window")
    _checks.indices("indices", indices, -1, size[0] * size[1])


def _unfold(x: jax.Array, windows: Windows, flip: bool) -> jax.Array:
    row = x.ndim - 2
    patches = _taps.unfold(_taps.unfold(x, windows.cols, row + 1), windows.rows, row).swapaxes(-3, -2)
    patches = jnp.flip(patches, (-4, -3)) if flip else patches
    return jax.lax.collapse(jax.lax.collapse(patches, row + 2), row - 1, row + 2)


@operator(2)
def _im2col(
    x: Any,
    indices: Any,
    window: Any,
    stride: IntOrPair,
    padding: Padding,
    dilation: IntOrPair,
    flip: bool,
    layout: Layout,
) -> jax.Array:
    x = _checks.floating(x)
    x = Axes.of(x, layout).move(x, Axes.of(x, "NCHW"))
    if indices is None:
        of = Columns(x.shape[:-2], Windows.over(x.shape[-2:], window, stride, padding, dilation), bool(flip))
        return _in_kernel(_Move(of, fold=False), x) if _has_kernel(of, x) else _unfold(x, of.windows, flip)
    pixels, indices = jax.lax.collapse(x, x.ndim - 2), jnp.asarray(indices, jnp.int32)
    columns = _taps.take_or_zero(pixels, indices, x.ndim - 2)
    columns = jnp.where(_is_valid(indices, pixels.shape[-1]), columns, jnp.nan)
    return jax.lax.collapse(columns, x.ndim - 3, x.ndim - 1)


@operator(2)
def _col2im(
    columns: Any,
    indices: Any,
    size: IntOrPair,
    window: Any,
    stride: IntOrPair,
    padding: Padding,
    dilation: IntOrPair,
    flip: bool,
    layout: Layout,
) -> jax.Array:
    columns, (height, width) = _checks.floating(columns), _checks.pair("size", size)
    windows = None if indices is not None else Windows.over((height, width), window, stride, padding, dilation)
    indices = _indices(windows, flip) if windows else jnp.asarray(indices, jnp.int32)
    if columns.ndim < 2 or columns.shape[-2] % indices.shape[0] or columns.shape[-1] != indices.shape[1]:
        raise ArgumentError(
            f"columns must have shape (..., channels * {indices.shape[0]}, {indices.shape[1]}), got {columns.shape}"
        )
    planes = (*columns.shape[:-2], columns.shape[-2] // indices.shape[0])
    if windows and _has_kernel(of := Columns(planes, windows, bool(flip)), columns):
        x = _in_kernel(_Move(of, fold=True), columns)
    else:
        x = _fold(columns, indices, planes, (height, width))
    return Axes.of(x, "NCHW").move(x, Axes.of(x, layout))


def _fold(columns: jax.Array, indices: jax.Array, planes: Shape, size: Pair) -> jax.Array:
    wide, pixels = _checks.widened(columns).reshape(*planes, *indices.shape), size[0] * size[1]
    x = jnp.zeros((*planes, pixels), wide.dtype).at[..., indices].add(wide, mode="drop", wrap_negative_indices=False)
    return jnp.where(_is_valid(indices, pixels), x, jnp.nan).reshape(*planes, *size).astype(columns.dtype)


@dataclasses.dataclass(frozen=True)
class _Move:
    """From images to columns or, to `fold`, back."""

    of: Columns
    fold: bool

    def plain(self, x: jax.Array) -> list[jax.Array]:
        windows, flip = self.of.windows, self.of.flip
        return [
            _fold(x, _indices(windows, flip), self.of.planes, windows.size) if self.fold else _unfold(x, windows, flip)
        ]

    def kernel(self, target: Target) -> Kernel:
        return self.of.kernel(target, fold=self.fold)


def _has_kernel(of: Columns, x: jax.Array) -> bool:
    return x.dtype == jnp.float32 and _native.takes(x) and of.fits


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_kernel(move: _Move, x: jax.Array) -> jax.Array:
    return run_operation(move, x)[0]


@_in_kernel.defjvp
def _in_kernel_jvp(move: _Move, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    return _in_kernel(move, *primals), _native.adjoint(_Move(move.of, not move.fold), [], tangents)[0]


def _is_valid(indices: jax.Array, pixels: int) -> jax.Array:
    return ((indices >= -1) & (indices < pixels)).all()

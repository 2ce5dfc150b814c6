"""Convolution of images, its transpose, and of two matrices."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._errors import ArgumentError
from timl_jax._windows import Padding, Windows
from timl_jax.kernels import WIDEST_DEPTHWISE
from timl_jax.ops._conv._methods import CONV_METHODS, ConvMethod
from timl_jax.ops._conv._primitive import convolve
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._layout import Axes, Layout, along
from timl_jax.ops._operator import operator

Mode = Literal["valid", "same", "full"]
Precision = lax.Precision | str | None


@operator(3)
def conv2d(
    x: Real[ArrayLike, "*batch channels height width"],
    w: Real[ArrayLike, "filters group_channels rows cols"],
    bias: Real[ArrayLike, "filters"] | None = None,
    *,
    stride: IntOrPair = 1,
    padding: Padding = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    flip: bool = False,
    layout: Layout = "NCHW",
    method: ConvMethod = "lax",
    precision: Precision = None,
) -> Float[Array, "*batch filters out_height out_width"]:
    """Correlate images with a bank of filters, or convolve them if `flip`.

    `y[k, p, q] = bias[k] + Σ w[k, c, i, j] · x[c, p·stride + i·dilation - top, q·stride + j·dilation - left]`

    Args:
        x: images in `layout`, or one image. Integers are promoted to float.
        w: filters, OIHW in either layout.
        bias: one value a filter.
        stride: an integer or (rows, cols), as is `dilation`.
        padding: an integer, (rows, cols), ((top, bottom), (left, right)), "valid", "same" or "full".
        groups: how many independent sets the channels and the filters are split into.
        method: "lax", "im2col", "winograd", "dft", "auto" for the fastest on this platform and shape, or "precise"
            for the fastest whose output is rounded about as little as that of "lax".
        precision: as in `lax`. The default is the dtype's full precision on every device.

    >>> timl.conv2d(jnp.ones((1, 3, 3)), jnp.ones((1, 1, 2, 2)), stride=2, padding=1)
    Array([[[1., 2.],
            [2., 4.]]], dtype=float32)
    """
    x, w, axes = _operands(x, w, groups, flip, layout, method)
    if x.shape[axes.channel] != w.shape[1] * groups:
        raise ArgumentError(
            f"x {x.shape} has {x.shape[axes.channel]} channels as {layout}, but w {w.shape} (OIHW) with "
            f"groups={groups} takes {w.shape[1] * groups}; check the layout"
        )
    windows = Windows.over(axes.size(x), w.shape[2:], stride, padding, dilation)
    problem = Problem(windows, w.shape[1] * groups, w.shape[0], groups, _precision(precision))
    y = convolve(axes.move(x, Axes.of(x, "NHWC")), w, result="y", problem=problem, method=method)
    return _biased(Axes.of(x, "NHWC").move(y, axes), bias, axes)


@operator(3)
def conv2d_transpose(
    x: Real[ArrayLike, "*batch channels height width"],
    w: Real[ArrayLike, "channels group_filters rows cols"],
    bias: Real[ArrayLike, "filters"] | None = None,
    *,
    stride: IntOrPair = 1,
    padding: Padding = 0,
    output_padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    flip: bool = False,
    layout: Layout = "NCHW",
    method: ConvMethod = "lax",
    precision: Precision = None,
) -> Float[Array, "*batch filters out_height out_width"]:
    """Apply the adjoint of `conv2d` with the same `w` and options: Caffe's deconvolution.

    A side of the output is `(in - 1)·stride + (k - 1)·dilation + 1 - padding on both ends + output_padding`,
    or `in·stride` with `padding="same"`.

    >>> timl.conv2d_transpose(jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 1, 2)), stride=2)
    Array([[[1., 1., 2., 2.]]], dtype=float32)
    """
    x, w, axes = _operands(x, w, groups, flip, layout, method)
    if x.shape[axes.channel] != w.shape[0]:
        raise ArgumentError(
            f"x {x.shape} has {x.shape[axes.channel]} channels as {layout}, but w {w.shape} takes "
            f"{w.shape[0]}; its axes are (in, out / groups, rows, cols)"
        )
    windows = Windows.producing(axes.size(x), w.shape[2:], stride, padding, dilation, output_padding)
    problem = Problem(windows, w.shape[1] * groups, w.shape[0], groups, _precision(precision))
    y = convolve(w, axes.move(x, Axes.of(x, "NHWC")), result="x", problem=problem, method=method)
    return _biased(Axes.of(x, "NHWC").move(y, axes), bias, axes)


@operator(2)
def convolve2d(
    a: Real[ArrayLike, "height width"], k: Real[ArrayLike, "rows cols"], *, mode: Mode = "full"
) -> Float[Array, "out_height out_width"]:
    """Convolve two matrices, as `scipy.signal.convolve2d` does.

    >>> timl.convolve2d(jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 10.0]]))
    Array([[ 1., 12., 20.]], dtype=float32)
    """
    return _filter_matrix(jnp.asarray(a), jnp.asarray(k), mode, flip=True)


@operator(2)
def correlate2d(
    a: Real[ArrayLike, "height width"], k: Real[ArrayLike, "rows cols"], *, mode: Mode = "full"
) -> Float[Array, "out_height out_width"]:
    """Correlate two matrices, as `scipy.signal.correlate2d` does.

    >>> timl.correlate2d(jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 10.0]]))
    Array([[10., 21.,  2.]], dtype=float32)
    """
    return _filter_matrix(jnp.asarray(a), jnp.asarray(k), mode, flip=False)


def _filter_matrix(a: jax.Array, k: jax.Array, mode: Mode, flip: bool) -> jax.Array:
    _checks.choice("mode", mode, ("valid", "same", "full"))
    if a.ndim != 2 or k.ndim != 2:
        raise ArgumentError(f"a and k must be matrices, got shapes {a.shape} and {k.shape}; see conv2d")
    if mode == "valid" and a.shape != k.shape and k.shape[0] >= a.shape[0] and k.shape[1] >= a.shape[1]:
        swapped = _filter_matrix(k, a, mode, flip)
        return swapped if flip else swapped[::-1, ::-1]
    padding: Padding = [(n // 2, (n - 1) // 2) for n in k.shape] if mode == "same" and flip else mode
    # The depthwise kernel is a plain sum too, and XLA's convolution is slow on one channel.
    method: ConvMethod = "precise" if jnp.result_type(a, k) == jnp.float32 and k.shape[1] <= WIDEST_DEPTHWISE else "lax"
    return conv2d(a[None], k[None, None], padding=padding, flip=flip, method=method)[0]


def _operands(
    x: ArrayLike, w: ArrayLike, groups: int, flip: bool, layout: Layout, method: ConvMethod
) -> tuple[jax.Array, jax.Array, Axes]:
    _checks.choice("method", method, CONV_METHODS)
    x, w = jnp.asarray(x), jnp.asarray(w)
    axes = Axes.of(x, layout)
    if w.ndim != 4 or w.size == 0:
        raise ArgumentError(f"w must have four axes (OIHW), none of them empty; got shape {w.shape}")
    if w.shape[0] % _checks.integer("groups", groups):
        raise ArgumentError(f"groups={groups} must divide the first axis of w {w.shape}")
    dtype = jnp.result_type(x, w)
    x, w = _checks.floating(x.astype(dtype)), _checks.floating(w.astype(dtype))
    return x, w[..., ::-1, ::-1] if flip else w, axes


def _precision(precision: Precision) -> lax.Precision:
    try:
        return lax.Precision("highest" if precision is None else precision)
    except ValueError:
        raise ArgumentError(f"precision must be 'default', 'high' or 'highest'; got {precision!r}") from None


def _biased(y: jax.Array, bias: ArrayLike | None, axes: Axes) -> jax.Array:
    if bias is None:
        return y
    bias = jnp.asarray(bias, y.dtype)
    if bias.shape != (y.shape[axes.channel],):
        raise ArgumentError(f"bias must have shape ({y.shape[axes.channel]},), one value a filter; got {bias.shape}")
    return y + along(bias, axes.channel, y.ndim)

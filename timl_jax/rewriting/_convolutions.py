"""`lax.conv_general_dilated` as one of the three results of our convolution: the output, or either gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timl_jax._checks import Pair, Shape
from timl_jax._windows import Windows
from timl_jax.ops import Problem, convolve

# A weight gradient's output is a window, and so has no more pixels than this.
_LARGEST_WINDOW = 1024


class _Axis(NamedTuple):
    """Some `windows` on `size` pixels, the first `before` the image's start. Any number of pixels may go unread."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    windows: int

    @property
    def overhang(self) -> int:
        return (self.windows - 1) * self.stride + (self.window - 1) * self.dilation + 1 - self.before - self.size

    @property
    def spare(self) -> Pair:
        """The pixels at each end that `Windows` has no place for."""
        return max(-self.before, 0), max(1 - self.stride - self.overhang, 0)


class _Form(NamedTuple):
    """Our convolution, and the way to it from `lax`'s. `spare` is cut from `x`, or added if that is the result."""

    result: str
    problem: Problem
    spare: tuple[Pair, ...]
    numbers: lax.ConvDimensionNumbers


def faster_convolution(lhs: Shape, rhs: Shape, out: Shape, **params: Any) -> Callable[..., jax.Array] | None:
    """Give our form of a convolution over one or two axes, if it has one."""
    numbers = params["dimension_numbers"]
    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    if len(lhs) not in (3, 4):
        return None
    (batch, channels, *size), (filters, _, *window), (_, _, *count) = (
        [shape[axis] for axis in spec] for shape, spec in zip((lhs, rhs, out), numbers, strict=True)
    )
    strides, spreads, dilations = (params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    before = [low for low, _ in params["padding"]]
    # JAX writes a weight gradient with examples and channels in each other's place, and the cotangent as the kernel.
    swapped = numbers.lhs_spec[1] < numbers.lhs_spec[0] and math.prod(count) <= math.prod(window)
    if max(spreads) > 1:
        if max(strides) > 1 or batch_groups > 1:
            return None
        before = [(taps - 1) * step - low for taps, step, low in zip(window, dilations, before, strict=True)]
        result, sides, widths = "x", (count, window, spreads, dilations, before, size), (filters, channels, groups)
    elif (swapped or batch_groups > 1) and groups == 1 and math.prod(count) <= _LARGEST_WINDOW:
        result, sides, widths = "w", (size, count, dilations, strides, before, window), (batch, filters, batch_groups)
    elif batch_groups == 1:
        result, sides, widths = "y", (size, window, strides, dilations, before, count), (channels, filters, groups)
    else:
        return None
    axes = [_Axis(1, 1, 1, 1, 0, 1)] * (4 - len(lhs)) + [_Axis(*map(int, each)) for each in zip(*sides, strict=True)]
    weights = list(numbers.out_spec if result == "w" else numbers.rhs_spec)
    weights[:2] = weights[:2] if result == "y" else weights[1::-1]
    order = np.argsort(weights if len(lhs) == 4 else [*weights[:2], -1, weights[2]])
    problem = Problem(_windows(axes), *widths, order=tuple(order.tolist()))
    form = _Form(result, problem, tuple(axis.spare for axis in axes), numbers)
    return functools.partial(_run, form)


def _windows(axes: Sequence[_Axis]) -> Windows:
    _, window, stride, dilation, _, _ = zip(*axes, strict=True)
    padding = [(max(axis.before, 0), max(axis.overhang, 0)) for axis in axes]
    return Windows.over([axis.size - sum(axis.spare) for axis in axes], window, stride, padding, dilation)


@functools.partial(jax.jit, static_argnums=0)
def _run(form: _Form, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    (lhs_spec, rhs_spec, out_spec), groups, flat = form.numbers, form.problem.groups, lhs.ndim == 3
    rhs = jnp.flip(rhs, rhs_spec[2:]) if form.result == "x" else rhs
    lhs, rhs = (x.transpose(spec) for x, spec in [(lhs, lhs_spec), (rhs, rhs_spec)])
    lhs, rhs = (x[:, :, None] if flat else x for x in (lhs, rhs))
    # Large tiles round more, which would tip more ReLUs and maxima the other way and so change a gradient.
    ours = functools.partial(convolve, result=form.result, problem=form.problem, method="precise")

    def grown(images: jax.Array, sign: int) -> jax.Array:
        ends = [(sign * low, sign * high, 0) for low, high in [(0, 0), *form.spare, (0, 0)]]
        return lax.pad(images, np.float32(0), ends) if np.any(form.spare) else images

    if form.result == "y":
        out = ours(grown(lhs.transpose(0, 2, 3, 1), -1), rhs).transpose(0, 3, 1, 2)
    elif form.result == "x":
        weights = lax.collapse(rhs.reshape(groups, -1, *rhs.shape[1:]).swapaxes(1, 2), 0, 2)
        out = grown(ours(weights, lhs.transpose(0, 2, 3, 1)), 1).transpose(0, 3, 1, 2)
    else:
        out = ours(grown(lhs.transpose(1, 2, 3, 0), -1), rhs.transpose(1, 2, 3, 0)).swapaxes(0, 1)
    return (out[:, :, 0] if flat else out).transpose(np.argsort(out_spec))

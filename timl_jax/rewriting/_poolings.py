"""`lax.reduce_window`'s maximum and sum, and the maximum's gradient, as our pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, primitives

from timl_jax._checks import Pair, Shape
from timl_jax._windows import Windows
from timl_jax.kernels import Planes, Pool
from timl_jax.ops import Layout, pooled, pooling_passes

Form = Callable[..., jax.Array] | None


class _View(NamedTuple):
    """A pooling of an array that is seen as `images`, with the shape of its result."""

    pool: Pool
    images: Shape
    layout: Layout
    out: Shape


def faster_max(x: Shape, out: Shape, **params: Any) -> Form:
    """Give our form of `reduce_window_max`, if it has one."""
    view = _view("max", x, out, **params)
    return view and functools.partial(_pooled, view)


def faster_sum(x: Shape, out: Shape, **params: Any) -> Form:
    """Give our form of `reduce_window_sum`, if it has one."""
    view = _view("mean", x, out, **params)
    return view and functools.partial(_pooled, view)


def faster_max_gradient(cotangent: Shape, x: Shape, out: Shape, *, select_prim: Primitive, **params: Any) -> Form:
    """Give our form of `select_and_scatter_add`, if it has one. In both, the first of equal maxima wins."""
    view = _view("max", x, cotangent, **params) if select_prim is primitives.ge_p else None
    return view and functools.partial(_unpooled, view)


def _view(
    kind: Any,
    x: Shape,
    out: Shape,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[Pair],
    base_dilation: Sequence[int] = (),
    window_dilation: Sequence[int] = (),
) -> _View | None:
    """The windows must slide along one axis, or along two neighbours, with no dilation."""
    sides = list(zip(x, window_dimensions, window_strides, padding, strict=True))
    axes = [axis for axis, side in enumerate(sides) if side[1:] != (1, 1, (0, 0))]
    if not axes or axes[-1] - axes[0] > 1 or max([1, *base_dilation, *window_dilation]) > 1:
        return None
    size, window, stride, ends = zip(*[(1, 1, 1, (0, 0)), *(sides[axis] for axis in axes)][-2:], strict=True)
    pool = Pool(kind, Windows.pooling(size, window, stride, ends, ceil_mode=False), count_padding=None)
    before, after = math.prod(x[: axes[0]]), math.prod(x[axes[-1] + 1 :])
    if after > 1:
        return _View(pool, (before, *size, after), "NHWC", out)
    fits = all(
        Planes((before, 1, *each.size), pool._replace(windows=each)).fits for each in pooling_passes(pool.windows)
    )
    return _View(pool, (before, 1, *size), "NCHW", out) if fits else None


@functools.partial(jax.jit, static_argnums=0)
def _pooled(view: _View, x: jax.Array) -> jax.Array:
    return pooled(x.reshape(view.images), view.pool, view.layout).reshape(view.out)


@functools.partial(jax.jit, static_argnums=0)
def _unpooled(view: _View, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vjp(functools.partial(_pooled, view), x)[1](cotangent)[0]

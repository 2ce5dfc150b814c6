"""Local response normalisation, which TIML calls local contrast normalisation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from timl_jax import _checks
from timl_jax.kernels import Kernel, LrnKernels, Target
from timl_jax.ops import _native, _taps
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import Axes, Layout
from timl_jax.ops._native import ArrayList, run_operation
from timl_jax.ops._operator import operator


class Normalized(NamedTuple):
    """The output of `lrn`, and its denominator before the power."""

    output: Float[Array, "*batch channels height width"]
    denominator: Float[Array, "*batch channels height width"]


class Neighbours(NamedTuple):
    """The window that a pixel is normalised over: `size` taps along each of `axes`."""

    size: int
    axes: tuple[int, ...]

    @classmethod
    def of(cls, size: int, within_channel: bool, axes: Axes) -> Neighbours:
        """Span rows and columns, or else channels."""
        return cls(_checks.integer("size", size), (axes.row, axes.col) if within_channel else (axes.channel,))

    def mean(self, x: jax.Array, adjoint: bool = False) -> jax.Array:
        """Average each zero-padded window. An even one has its extra tap after, and its adjoint before."""
        before = self.size // 2 if adjoint else (self.size - 1) // 2
        for axis in self.axes:
            length = x.shape[axis]
            shifts = np.arange(max(-before, 1 - length), min(self.size - before, length))
            if axis < x.ndim - 1:
                x = _taps.add_rows(x, shifts[:, None] + np.arange(length), axis)
            else:  # a gather along the innermost axis does not vectorise
                padded = stored(jnp.pad(x, [(0, 0)] * axis + [(-int(shifts[0]), int(shifts[-1]))]))
                shifted = functools.partial(lax.dynamic_slice_in_dim, padded, slice_size=length, axis=axis)
                x = _taps.reduce_rows(shifted, jnp.add, shifts - shifts[0])
        return x / self.size ** len(self.axes)


@operator()
def lrn(
    x: Real[ArrayLike, "*batch channels height width"],
    *,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels height width"]:
    """Divide by the energy of the neighbours: `x · d^-beta`, where `d = k + alpha · mean(x²)`.

    The mean is over `size` neighbouring channels, or over `size` by `size` pixels if `within_channel`.
    Neighbours past the edge count as zero.

    >>> timl.lrn(jnp.full((1, 1, 1), 3.0), size=1, alpha=1.0, beta=0.5, k=7.0)
    Array([[[0.75]]], dtype=float32)
    """
    x = _checks.floating(x)
    return lrn_over(x, Neighbours.of(size, within_channel, Axes.of(x, layout)), alpha, beta, k)


@operator()
def lrn_with_denominator(
    x: Real[ArrayLike, "*batch channels height width"],
    *,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    layout: Layout = "NCHW",
) -> Normalized:
    """Run `lrn`, and also give its `d`, in float32 or wider, for `undo_lrn`.

    >>> timl.lrn_with_denominator(jnp.full((1, 1, 1), 3.0), size=1, alpha=1.0, k=7.0).denominator
    Array([[[16.]]], dtype=float32)
    """
    x = _checks.floating(x)
    return _with_denominator(x, Neighbours.of(size, within_channel, Axes.of(x, layout)), alpha, beta, k)


@operator(3)
def undo_lrn(
    cotangent: Float[ArrayLike, "*batch channels height width"],
    x: Real[ArrayLike, "*batch channels height width"],
    denominator: Float[ArrayLike, "*batch channels height width"],
    *,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    within_channel: bool = False,
    layout: Layout = "NCHW",
) -> Float[Array, "*batch channels height width"]:
    """Run `lrn` backward, from its input and the denominator that `lrn_with_denominator` gave.

    >>> x, options = jnp.full((1, 1, 1), 3.0), {"size": 1, "alpha": 1.0, "beta": 0.5}
    >>> y, denominator = timl.lrn_with_denominator(x, k=7.0, **options)
    >>> round(timl.undo_lrn(jnp.full_like(y, 64), x, denominator, **options).item(), 3)
    7.0
    """
    dtype = _checks.floating(cotangent).dtype
    g, wide, d = map(_checks.widened, (cotangent, x, denominator))
    _checks.same_shape(cotangent=g, x=wide, denominator=d)
    neighbours = Neighbours.of(size, within_channel, Axes.of(wide, layout))
    return _undo(g, wide, _inverse_power(d, beta), 1 / d, neighbours, alpha * beta).astype(dtype)


def lrn_over(x: jax.Array, neighbours: Neighbours, alpha: float, beta: float, k: float) -> jax.Array:
    """Normalise an array of any layout."""
    if not _checks.is_traced(alpha, beta, k) and beta == 0.75 and _native.takes(x):
        usual = LrnKernels(
            x.shape, neighbours.size, neighbours.axes, _checks.within("alpha", alpha, 0), _checks.within("k", k, 0)
        )
        if usual.fits:
            return _with_usual_power(usual, x)
    return _with_denominator(x, neighbours, alpha, beta, k).output


@dataclasses.dataclass(frozen=True)
class _Pass:
    """From `x` to the output and any `s = d^-¼`, or `backward` from `x`, `s` and a cotangent to the gradient."""

    of: LrnKernels
    backward: bool = False
    with_s: bool = False

    def plain(self, x: jax.Array, *rest: jax.Array) -> Sequence[jax.Array]:
        neighbours = Neighbours(self.of.size, self.of.axes)
        if self.backward:
            s, g = rest
            return [_undo(g, x, s**3, s**4, neighbours, self.of.alpha * 0.75)]
        y, d = _with_denominator(x, neighbours, self.of.alpha, 0.75, self.of.k)
        return [y, 1 / jnp.sqrt(jnp.sqrt(d))] if self.with_s else [y]

    def kernel(self, target: Target) -> Kernel:
        return self.of.backward(target) if self.backward else self.of.forward(self.with_s, target)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_usual_power(of: LrnKernels, x: jax.Array) -> jax.Array:
    return run_operation(_Pass(of), x)[0]


@_with_usual_power.defjvp
def _with_usual_power_jvp(of: LrnKernels, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    y, s = run_operation(_Pass(of, with_s=True), *primals)
    return y, _native.adjoint(_Pass(of, backward=True), [*primals, s], tangents)[0]


def _undo(
    g: jax.Array, x: jax.Array, power: jax.Array, inverse: jax.Array, neighbours: Neighbours, rate: float
) -> jax.Array:
    """Give the gradient from `d^-beta`, `1 / d` and `alpha · beta`."""
    return g * power - 2 * rate * x * neighbours.mean(g * (x * power * inverse), adjoint=True)


def _with_denominator(x: jax.Array, neighbours: Neighbours, alpha: float, beta: float, k: float) -> Normalized:
    alpha, beta, k = (_checks.within("alpha", alpha, 0), _checks.within("beta", beta, 0), _checks.within("k", k, 0))
    wide = stored(_checks.widened(x))
    d = k + alpha * stored(_window_mean(wide * wide, neighbours))
    return Normalized((wide * _inverse_power(d, beta)).astype(x.dtype), d)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _window_mean(x: jax.Array, neighbours: Neighbours) -> jax.Array:
    return neighbours.mean(x)


@_window_mean.defjvp
def _window_mean_jvp(neighbours: Neighbours, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    y = _window_mean(primals[0], neighbours)
    return y, _taps.tangent_from(functools.partial(neighbours.mean, adjoint=True), y, tangents[0])


def _inverse_power(d: jax.Array, beta: float) -> jax.Array:
    if not _checks.is_traced(beta) and beta == 0.75:  # nearly every net's choice
        return _inverse_three_quarters(d)
    return jnp.exp(-beta * jnp.log(d))


@jax.custom_jvp
def _inverse_three_quarters(d: jax.Array) -> jax.Array:
    return 1 / (jnp.sqrt(d) * jnp.sqrt(jnp.sqrt(d)))


_inverse_three_quarters.defjvps(lambda tangent, power, d: tangent * (-0.75 * power / d))

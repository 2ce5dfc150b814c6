"""Batch statistics, their merger across devices, and the normalisation that uses them."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.ops._operator import operator
from timl_jax.ops.fusion import stored
from timl_jax.ops.layout import along

# `E[x²] - E[x]²` multiplies the rounding error by `1 + mean² / variance`, so it serves only up to this ratio.
_CANCELLATION = 8


class BatchStats(NamedTuple):
    """For each channel, the mean and `1 / sqrt(biased variance + eps)`."""

    mean: Float[Array, "channels"]
    invstd: Float[Array, "channels"]


class Population(NamedTuple):
    """Which values of an array make up each channel's statistics."""

    channel_axis: int
    batch_axis: int
    axis_name: Hashable | None

    def total(self, x: jax.Array, where: jax.Array | None) -> jax.Array:
        """Sum each channel's values, on every device."""
        if where is not None:  # masking each example's sums is cheaper than masking its values
            x = x.sum([axis for axis in range(x.ndim) if axis not in self[:2]], keepdims=True)
            x = jnp.where(along(where, self.batch_axis, x.ndim), x, 0)
        return self._across(x.sum([axis for axis in range(x.ndim) if axis != self.channel_axis]))

    def size(self, x: jax.Array, where: jax.Array | None) -> Any:
        """Count each channel's values, on every device."""
        examples = x.shape[self.batch_axis] if where is None else where.sum(dtype=x.dtype)
        return self._across(examples) * float(x.size // x.shape[self.channel_axis] // x.shape[self.batch_axis])

    def mean(self, x: jax.Array, where: jax.Array | None) -> jax.Array:
        """Average each channel's values, on every device."""
        return self.total(x, where) / self.size(x, where)

    def centred(self, x: jax.Array, centre: jax.Array) -> jax.Array:
        """Subtract one value from each channel."""
        return x - along(centre, self.channel_axis, x.ndim)

    def _across(self, x: Any) -> Any:
        return x if self.axis_name is None else lax.psum(x, self.axis_name)


@operator(traced=["where"])
def batch_norm_stats(
    x: Float[ArrayLike, "batch channels *rest"],
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    where: Bool[ArrayLike, "batch"] | None = None,
    axis_name: Hashable | None = None,
) -> BatchStats:
    """Give each channel's mean and inverse standard deviation, in float32 or wider.

    Both stay accurate when the mean is far larger than the spread.

    Args:
        x: floats of rank 2 to 8.
        eps: added to the biased variance.
        channel_axis: the axis that is kept. The first of the others is the batch.
        where: one flag an example; those that are false are left out.
        axis_name: an axis of `shard_map` or `vmap` that the statistics span.

    >>> batch_norm_stats(jnp.array([[9999.0], [10003.0]]), eps=0)
    BatchStats(mean=Array([10001.], dtype=float32), invstd=Array([0.5], dtype=float32))
    """
    x = jnp.asarray(x)
    channel_axis = _channel_axis(x, channel_axis)
    if not _checks.is_float(x):
        raise DTypeError(f"x must be floating-point, got {x.dtype}; cast it with astype(jnp.float32)")
    if x.size == 0:
        raise ArgumentError(f"x {x.shape} has no {'elements' if x.shape[channel_axis] else 'channels'}")
    population = Population(channel_axis, int(channel_axis == 0), axis_name)
    if where is not None:
        where, examples = jnp.asarray(where, bool), x.shape[population.batch_axis]
        if where.size != examples or examples not in where.shape:
            raise ArgumentError(f"where must have shape ({examples},), one flag an example; got {where.shape}")
        where = where.ravel()
    mean, variance = moments(_checks.widened(x), where, population)
    return BatchStats(mean, lax.rsqrt(variance + _checks.within("eps", eps, 0)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def moments(x: jax.Array, where: jax.Array | None, population: Population) -> tuple[jax.Array, jax.Array]:
    """Return each channel's mean and biased variance."""
    mean = population.mean(x, where)

    def from_residuals() -> tuple[jax.Array, jax.Array]:
        centre = mean + population.mean(population.centred(x, mean), where)
        return centre, population.mean(jnp.square(population.centred(x, centre)), where)

    def from_squares_if_possible() -> tuple[jax.Array, jax.Array]:
        variance = population.mean(x * x, where) - mean * mean
        accurate = (mean * mean <= _CANCELLATION * variance) & (variance < jnp.inf)
        return lax.cond(accurate.all(), lambda: (mean, variance), from_residuals)

    return lax.platform_dependent(cpu=from_squares_if_possible, default=from_residuals)


@moments.defjvp
def _moments_jvp(population: Population, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x, where), (tangent, _) = primals, tangents
    mean, variance = moments(x, where, population)
    if where is not None:  # a NaN that is left out must not reach the gradient either
        x = jnp.where(along(where, population.batch_axis, x.ndim), x, 0)
    spread = population.mean(population.centred(x, mean) * tangent, where)
    return (mean, variance), (population.mean(tangent, where), 2 * spread)


def merge_batch_norm_stats(
    mean: Float[ArrayLike, "parts channels"],
    invstd: Float[ArrayLike, "parts channels"],
    counts: Real[ArrayLike, "parts"],
) -> BatchStats:
    """Join the statistics of several parts of a batch, with `counts` examples in each.

    The result has the `eps` that the parts were given. A part with a count of zero is ignored.

    >>> merge_batch_norm_stats(jnp.array([[0.0], [4.0]]), jnp.ones((2, 1)), [3, 1])
    BatchStats(mean=Array([1.], dtype=float32), invstd=Array([0.5], dtype=float32))
    """
    if not _checks.is_traced(*jax.tree.leaves(counts)):
        concrete = np.asarray(counts)
        if not (concrete >= 0).all() or not concrete.any():
            raise ArgumentError(f"counts must not be negative, nor all zero; got {concrete.tolist()}")
    return _merge(mean, invstd, counts)


@operator(3)
def _merge(mean: Any, invstd: Any, counts: Any) -> BatchStats:
    mean, invstd, counts = map(_checks.widened, (mean, invstd, counts))
    _checks.same_shape(mean=mean, invstd=invstd)
    if mean.ndim != 2 or counts.shape != mean.shape[:1]:
        raise ArgumentError(f"expected (parts, channels) and (parts,), got mean {mean.shape}, counts {counts.shape}")
    share = (jnp.where(counts < 0, jnp.nan, counts) / counts.sum())[:, None]
    centre = mean[counts.argmax()]
    offsets = jnp.where(share == 0, 0, mean - centre[None])
    shift = (share * offsets).sum(0)
    variance = (share * (jnp.where(share == 0, 1, invstd) ** -2 + (offsets - shift[None]) ** 2)).sum(0)
    return BatchStats(centre + shift, lax.rsqrt(variance))


@operator(5)
def batch_norm(
    x: Real[ArrayLike, "batch channels *rest"],
    mean: Float[ArrayLike, "channels"],
    invstd: Float[ArrayLike, "channels"],
    scale: Float[ArrayLike, "channels"] | None = None,
    bias: Float[ArrayLike, "channels"] | None = None,
    *,
    channel_axis: int = 1,
) -> Float[Array, "batch channels *rest"]:
    """Normalise each channel: `(x - mean) · invstd · scale + bias`.

    >>> x = jnp.array([[1.0], [5.0]])
    >>> batch_norm(x, *batch_norm_stats(x, eps=0)).ravel()
    Array([-1.,  1.], dtype=float32)
    """
    x = _checks.floating(x)
    axis = _channel_axis(x, channel_axis)

    def per_channel(name: str, values: Any) -> jax.Array:
        values = _checks.widened(values)
        if values.shape != (x.shape[axis],):
            raise ArgumentError(f"{name} must have shape ({x.shape[axis]},) to fit x {x.shape}, got {values.shape}")
        return along(values, axis, x.ndim)

    gain = per_channel("invstd", invstd) * (1 if scale is None else per_channel("scale", scale))
    offset = jnp.zeros_like(gain) if bias is None else per_channel("bias", bias)
    return _affine(_checks.widened(x), per_channel("mean", mean), gain, offset).astype(x.dtype)


@jax.custom_jvp
def _affine(x: jax.Array, mean: jax.Array, gain: jax.Array, offset: jax.Array) -> jax.Array:
    return (x - mean) * gain + offset


@_affine.defjvp
def _affine_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, mean, gain, _), (x_tangent, mean_tangent, gain_tangent, offset_tangent) = primals, tangents
    # The gradients of the mean and the offset share one sum. `mean - x` is not the forward pass's `x - mean`,
    # so XLA fuses it into the other sum and does not write it out.
    stretch = (mean - x) * _spread(gain_tangent, x)
    return _affine(*primals), x_tangent * gain - stretch + (offset_tangent - mean_tangent * gain)


def _spread(values: jax.Array, x: jax.Array) -> jax.Array:
    """Broadcast so that the gradient first adds slices, in a loop that fuses with what is summed."""
    if x.ndim < 3 or values.shape[1] > 1 or jax.typeof(x).sharding.spec[1]:
        return values
    parts = max(count for count in range(1, 9) if x.shape[1] % count == 0)
    return jnp.concatenate([stored(values * jnp.ones_like(x[:, : x.shape[1] // parts]))] * parts, 1)


def _channel_axis(x: jax.Array, axis: int) -> int:
    if not 2 <= x.ndim <= 8:
        raise ArgumentError(f"x must have rank 2 to 8, with a batch and a channel axis; got shape {x.shape}")
    if _checks.integer("channel_axis", axis, -x.ndim) >= x.ndim:
        raise ArgumentError(f"channel_axis {axis} is not an axis of x {x.shape}")
    return axis % x.ndim

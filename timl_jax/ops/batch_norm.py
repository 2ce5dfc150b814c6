"""Batch statistics, their merger across devices, and the normalisation that uses them."""

import functools
import math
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
from timl_jax.ops.layout import along

# The mean of one value in 8 is within √7 deviations of the true mean, whatever the data.
_SAMPLED = 8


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
        if where is not None:
            x = jnp.where(along(where, self.batch_axis, x.ndim), x, 0)
        return self._across(x.sum([axis for axis in range(x.ndim) if axis != self.channel_axis]))

    def count(self, x: jax.Array, where: jax.Array | None) -> Any:
        """Count each channel's values, on every device."""
        examples = x.shape[self.batch_axis] if where is None else where.sum(dtype=x.dtype)
        return self._across(examples) * float(x.size // x.shape[self.channel_axis] // x.shape[self.batch_axis])

    def mean(self, x: jax.Array, where: jax.Array | None) -> jax.Array:
        """Average each channel's values, on every device."""
        return self.total(x, where) / self.count(x, where)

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
    """Return each channel's mean and biased variance, from sums about a point near the mean."""
    spatial = [axis for axis in range(x.ndim) if axis not in population[:2] and x.shape[axis] > 1]
    sample = lax.slice_in_dim(x, 0, math.ceil(x.shape[spatial[0]] / _SAMPLED), axis=spatial[0]) if spatial else x
    centre = population.mean(sample, where)
    centre += population.mean(population.centred(sample, centre), where)
    residuals = population.centred(x, centre)
    shift = population.mean(residuals, where)
    return centre + shift, jnp.maximum(population.mean(residuals * residuals, where) - shift * shift, 0)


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
    # `mean - centre` is zero, but carries the mean's gradient, which then shares one sum with the bias's.
    mean = per_channel("mean", mean)
    centre = lax.stop_gradient(mean)
    offset = (0 if bias is None else per_channel("bias", bias)) - (mean - centre) * gain
    return ((x - centre) * gain + offset).astype(x.dtype)


def _channel_axis(x: jax.Array, axis: int) -> int:
    if not 2 <= x.ndim <= 8:
        raise ArgumentError(f"x must have rank 2 to 8, with a batch and a channel axis; got shape {x.shape}")
    if _checks.integer("channel_axis", axis, -x.ndim) >= x.ndim:
        raise ArgumentError(f"channel_axis {axis} is not an axis of x {x.shape}")
    return axis % x.ndim

"""Batch statistics, their merger across devices, and the normalisation that uses them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.ops._affine import affine
from timl_jax.ops._finish import finish
from timl_jax.ops._layout import along
from timl_jax.ops._moments import Population, moments
from timl_jax.ops._operator import operator


class BatchStats(NamedTuple):
    """For each channel, the mean and `1 / sqrt(biased variance + eps)`."""

    mean: Float[Array, "channels"]
    invstd: Float[Array, "channels"]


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

    >>> timl.batch_norm_stats(jnp.array([[9999.0], [10003.0]]), eps=0)
    BatchStats(mean=Array([10001.], dtype=float32), invstd=Array([0.5], dtype=float32))
    """
    x = jnp.asarray(x)
    channel_axis = _channel_axis(x, channel_axis)
    if not _checks.is_float(x):
        raise DTypeError(f"x must be floating-point, got {x.dtype}; cast it with astype(jnp.float32)")
    if x.size == 0:
        raise ArgumentError(f"x {x.shape} has no {'elements' if x.shape[channel_axis] else 'channels'}")
    if channel_axis == 0:
        x, channel_axis = x.swapaxes(0, 1), 1
    if where is not None:
        where, examples = jnp.asarray(where, bool), len(x)
        if where.size != examples or examples not in where.shape:
            raise ArgumentError(f"where must have shape ({examples},), one flag an example; got {where.shape}")
        where = where.ravel()
    mean, variance = moments(_checks.widened(x), where, Population(channel_axis, axis_name))
    return BatchStats(mean, lax.rsqrt(variance + _checks.within("eps", eps, 0)))


def merge_batch_norm_stats(
    mean: Float[ArrayLike, "parts channels"],
    invstd: Float[ArrayLike, "parts channels"],
    counts: Real[ArrayLike, "parts"],
) -> BatchStats:
    """Join the statistics of several parts of a batch, with `counts` examples in each.

    The result has the `eps` that the parts were given. A part with a count of zero is ignored.

    >>> timl.merge_batch_norm_stats(jnp.array([[0.0], [4.0]]), jnp.ones((2, 1)), [3, 1])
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
    >>> timl.batch_norm(x, *timl.batch_norm_stats(x, eps=0)).ravel()
    Array([-1.,  1.], dtype=float32)
    """
    x = _checks.floating(x)
    axis = _channel_axis(x, channel_axis)

    def per_channel(name: str, values: ArrayLike) -> jax.Array:
        values = _checks.widened(values)
        if values.shape != (x.shape[axis],):
            raise ArgumentError(f"{name} must have shape ({x.shape[axis]},) to fit x {x.shape}, got {values.shape}")
        return values

    gain = per_channel("invstd", invstd) * (1 if scale is None else per_channel("scale", scale))
    offset = jnp.zeros_like(gain) if bias is None else per_channel("bias", bias)
    mean = per_channel("mean", mean)
    if axis == x.ndim - 1:
        return finish(x, mean=mean, gain=gain, offset=offset)
    return affine(_checks.widened(x), *(along(each, axis, x.ndim) for each in (mean, gain, offset))).astype(x.dtype)


def _channel_axis(x: jax.Array, axis: int) -> int:
    if not 2 <= x.ndim <= 8:
        raise ArgumentError(f"x must have rank 2 to 8, with a batch and a channel axis; got shape {x.shape}")
    if _checks.integer("channel_axis", axis, -x.ndim) >= x.ndim:
        raise ArgumentError(f"channel_axis {axis} is not an axis of x {x.shape}")
    return axis % x.ndim

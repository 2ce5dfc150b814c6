"""The arithmetic of normalising in XLA, with a gradient that it runs in few passes."""

import jax
import jax.numpy as jnp

from timl_jax.ops._fusion import stored
from timl_jax.ops._native import ArrayList


@jax.custom_jvp
def affine(x: jax.Array, mean: jax.Array, gain: jax.Array, offset: jax.Array) -> jax.Array:
    """Compute `(x - mean) · gain + offset`, from terms that broadcast."""
    return (x - mean) * gain + offset


@affine.defjvp
def _affine_jvp(primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    (x, mean, gain, _), (x_tangent, mean_tangent, gain_tangent, offset_tangent) = primals, tangents
    # The gradients of the mean and the offset share one sum. `mean - x` is not the forward pass's `x - mean`,
    # so XLA fuses it into the other sum and does not write it out.
    stretch = (mean - x) * _spread(gain_tangent, x)
    return affine(*primals), x_tangent * gain - stretch + (offset_tangent - mean_tangent * gain)


def _spread(values: jax.Array, x: jax.Array) -> jax.Array:
    """Broadcast so that the gradient first adds slices, in a loop that fuses with what is summed."""
    if x.ndim < 3 or values.shape[1] > 1 or jax.typeof(x).sharding.spec[1]:
        return values
    parts = max(count for count in range(1, 9) if x.shape[1] % count == 0)
    return jnp.concatenate([stored(values * jnp.ones_like(x[:, : x.shape[1] // parts]))] * parts, 1)

"""The arithmetic of the exact remainder.

`fmod` and integer division are exact but do not vectorise. On a CPU, float64 does the same work for 32-bit
values at the speed of a copy.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from timl_jax import _checks

Binary = Callable[[jax.Array, jax.Array], jax.Array]

# A 24-bit divisor times a quotient below this is exact in float64's 53 bits.
_QUICK_QUOTIENT = 2.0**28


def of_integers(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Floor-divide integers of one dtype. A zero divisor gives an arbitrary value."""

    def quick(x: jax.Array, divisor: jax.Array) -> jax.Array:
        # Half a unit keeps a whole quotient from being rounded down.
        return _in_float64(lambda x, d: x - jnp.floor((x + 0.5 * jnp.sign(d)) * (1 / d)) * d, x, divisor)

    if x.dtype.itemsize == 8:
        return jnp.remainder(x, divisor)
    return lax.platform_dependent(x, divisor, cpu=quick, default=jnp.remainder)


@jax.custom_jvp
def of_floats(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Floor-divide floats or integers by floats. The result has the divisor's dtype."""
    wide = _checks.widened(divisor)
    size = jnp.abs(wide)

    def general() -> jax.Array:
        return _distance(x, size, (x < 0) != (wide < 0))

    def quick() -> jax.Array:
        return _in_float64(_quick_distance, x, wide)

    def quick_if_possible() -> jax.Array:
        too_large = jnp.abs(x.astype(wide.dtype)) / _QUICK_QUOTIENT >= size
        return lax.cond(too_large.any() | jnp.isinf(size).any(), general, quick)

    narrow = max(x.dtype.itemsize, divisor.dtype.itemsize) < 8
    distance = lax.platform_dependent(cpu=quick_if_possible, default=general) if narrow else general()
    # Rounding may reach the divisor itself, which is outside the range of a remainder.
    below = jnp.where(jnp.isinf(divisor), jnp.inf, _previous(jnp.abs(divisor)))
    distance = distance.astype(divisor.dtype)
    return jnp.copysign(jnp.where(distance > below, below, distance), divisor)


@of_floats.defjvp
def _of_floats_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, divisor), (x_tangent, divisor_tangent) = primals, tangents
    result = of_floats(x, divisor)
    quotient = jnp.round((_checks.widened(x) - result) / divisor)
    quotient = jnp.where(jnp.isinf(divisor), -1.0 * jnp.isinf(result), quotient).astype(result.dtype)
    # An overflowing quotient times a zero tangent must stay zero.
    limit = jnp.finfo(result.dtype).max
    tangent = -lax.stop_gradient(jnp.clip(quotient, -limit, limit)) * divisor_tangent
    return result, tangent + x_tangent if _checks.is_float(x) else tangent


def _previous(size: jax.Array) -> jax.Array:
    """Return the float before a positive one, in any float dtype."""
    bits = lax.bitcast_convert_type(size, f"int{8 * size.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.maximum(bits, 1) - 1, size.dtype)


def _in_float64(fn: Binary, x: jax.Array, divisor: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return fn(x.astype(jnp.float64), divisor.astype(jnp.float64)).astype(divisor.dtype)


def _quick_distance(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Return the remainder's magnitude. The rounded quotient leaves an exact rest within one divisor of zero."""
    x, size = x * jnp.sign(divisor), jnp.abs(divisor)
    rest = x - lax.round(x * (1 / size), lax.RoundingMethod.TO_NEAREST_EVEN) * size
    return jnp.where(rest < 0, rest + size, rest)


def _distance(x: jax.Array, size: jax.Array, opposite: jax.Array) -> jax.Array:
    """Return the remainder's magnitude by `fmod`, for any quotient, where the signs are `opposite` or not."""
    dtype = size.dtype
    if not _checks.is_float(x):
        dtype = jnp.promote_types(dtype, f"float{max(8 * x.dtype.itemsize, 32)}")
    high, low = _split(x, dtype)
    # XLA flushes a subnormal rest to zero, so a tiny divisor is scaled up, with what is left of x beside it.
    info = jnp.finfo(dtype)
    boost = 2.0 ** (2 * info.nmant + 2)
    scale = jnp.where(size < float(info.tiny) * 2.0 ** (info.nmant + 1), boost, 1).astype(dtype)
    d = size.astype(dtype) * scale

    def reduce(part: jax.Array) -> jax.Array:
        return jnp.fmod(jnp.fmod(part, d) * scale, d)

    a = reduce(high)
    if low is None:
        return (jnp.where(opposite & (a != 0), d - a, a) / scale).astype(size.dtype)
    # Add the two parts' rests with one rounding: `gap + lost` is exactly `d - a`.
    b, gap = reduce(low), d - a
    lost = jnp.where(jnp.isinf(d), 0, (d - gap) - a)
    rest = jnp.where(b >= gap, b - gap, a + b)
    back = jnp.where(b >= gap, d - rest, gap + (lost - b))
    return (jnp.where(opposite & (rest != 0), back, rest) / scale).astype(size.dtype)


def _split(x: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array | None]:
    """Return `|x|` as floats: in one part, or in two for integers too long for the mantissa."""
    if _checks.is_float(x) or x.dtype.itemsize < 4:
        return jnp.abs(x.astype(dtype)), None
    magnitude = jnp.abs(x).astype(f"uint{8 * x.dtype.itemsize}")
    low = magnitude & 2047
    return (magnitude - low).astype(dtype), low.astype(dtype)

"""The arithmetic of the exact remainder.

`fmod` and integer division are exact but do not vectorise. On a CPU, float64 does the same work for 32-bit
values: in a kernel for float32 and int32, and in XLA for narrower dtypes and divisors that broadcast along some axes.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from timl_jax import _checks
from timl_jax.kernels import Buffer, Kernel, Target, remainder_kernel
from timl_jax.ops import _native
from timl_jax.ops._native import ArrayList, run_operation

_Binary = Callable[[jax.Array, jax.Array], jax.Array]

# A 24-bit divisor times 28 bits of quotient is exact in float64, and a float32 quotient has at most 254 bits.
_STEP_BITS, _ALL_STEPS = 27, 10


def of_integers(x: jax.Array, divisor: jax.Array, zero_keeps_x: bool, in_place: bool) -> jax.Array:
    """Floor-divide integers of one dtype. A zero divisor gives `x`, or zero."""
    return _run(x, divisor, zero_keeps_x, in_place)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def of_floats(x: jax.Array, divisor: jax.Array, in_place: bool) -> jax.Array:
    """Floor-divide floats or integers by floats. The result has the divisor's dtype."""
    return _run(x, divisor, False, in_place)


@dataclasses.dataclass(frozen=True)
class _Remainder:
    x: Buffer
    divisor: Buffer
    zero_keeps_x: bool
    in_place: bool

    def plain(self, x: jax.Array, divisor: jax.Array) -> list[jax.Array]:
        if _checks.is_float(divisor):
            return [_of_floats(x, divisor)]
        return [jnp.where(divisor == 0, x if self.zero_keeps_x else 0, _of_integers(x, divisor))]

    def kernel(self, target: Target) -> Kernel:
        return remainder_kernel(self.x, self.divisor, self.zero_keeps_x, self.in_place, target)


def _run(x: jax.Array, divisor: jax.Array, zero_keeps_x: bool, in_place: bool) -> jax.Array:
    buffers = Buffer(x.shape, x.dtype.name), Buffer(divisor.shape, divisor.dtype.name)
    operation = _Remainder(*buffers, zero_keeps_x, in_place and x.dtype == divisor.dtype)
    if _native.takes(x, divisor) and divisor.size in (1, x.size):
        return run_operation(operation, x, divisor)[0]
    return operation.plain(x, divisor)[0]


def _of_integers(x: jax.Array, divisor: jax.Array) -> jax.Array:
    def quick(x: jax.Array, divisor: jax.Array) -> jax.Array:
        # Half a unit keeps a whole quotient from being rounded down.
        return _in_float64(lambda x, d: x - jnp.floor((x + 0.5 * jnp.sign(d)) * (1 / d)) * d, x, divisor)

    if x.dtype.itemsize == 8:
        return jnp.remainder(x, divisor)
    return lax.platform_dependent(x, divisor, cpu=quick, default=jnp.remainder)


def _of_floats(x: jax.Array, divisor: jax.Array) -> jax.Array:
    wide = _checks.widened(divisor)

    def signed(distance: jax.Array) -> jax.Array:
        # Rounding may reach the divisor itself, which is outside the range of a remainder.
        below = jnp.where(jnp.isinf(divisor), jnp.inf, _previous(jnp.abs(divisor)))
        distance = distance.astype(divisor.dtype)
        return jnp.copysign(jnp.where(distance > below, below, distance), divisor)

    def by_fmod() -> jax.Array:
        return signed(_fmod_distance(x, jnp.abs(wide), (x < 0) != (wide < 0)))

    def by_steps(steps: int) -> Callable[[], jax.Array]:
        return lambda: signed(_in_float64(functools.partial(_stepped_distance, steps), x, wide))

    def in_float64() -> jax.Array:
        # A sum of squares bounds every quotient, in one quick pass that does not drop NaN as a maximum would.
        bound = jnp.square(_checks.widened(x) / wide).sum()
        tier = 2 - (bound < 4.0**_STEP_BITS).astype(int) - (bound < 16.0**_STEP_BITS)
        return lax.switch(tier, [by_steps(steps) for steps in (1, 2, _ALL_STEPS)])

    if max(x.dtype.itemsize, divisor.dtype.itemsize) == 8:
        return by_fmod()
    return lax.platform_dependent(cpu=in_float64, default=by_fmod)


@of_floats.defjvp
def _of_floats_jvp(in_place: bool, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    (x, divisor), (x_tangent, divisor_tangent) = primals, tangents
    result = of_floats(x, divisor, False)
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


def _in_float64(fn: _Binary, x: jax.Array, divisor: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return fn(x.astype(jnp.float64), divisor.astype(jnp.float64)).astype(divisor.dtype)


def _stepped_distance(steps: int, x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Return the remainder's magnitude by long division, each step of which is exact."""
    rest, size = x * jnp.sign(divisor), jnp.abs(divisor)
    finite = jnp.where(jnp.isinf(size), 0, size)
    for steps_left in reversed(range(steps)):
        quotient = rest * (1 / size)
        if steps_left:
            quotient = lax.reduce_precision(quotient, 11, _STEP_BITS)
        rest -= lax.round(quotient, lax.RoundingMethod.TO_NEAREST_EVEN) * finite
    return jnp.where(rest < 0, rest + size, rest)


def _fmod_distance(x: jax.Array, size: jax.Array, opposite: jax.Array) -> jax.Array:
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


def _split(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """Return `|x|` as floats: in one part, or in two for integers too long for the mantissa."""
    if _checks.is_float(x) or x.dtype.itemsize < 4:
        return jnp.abs(x.astype(dtype)), None
    magnitude = jnp.abs(x).astype(f"uint{8 * x.dtype.itemsize}")
    low = magnitude & 2047
    return (magnitude - low).astype(dtype), low.astype(dtype)

"""The remainder with the divisor's sign: its dtypes, its policy for zero, and its in-place form."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.ops import _modulo
from timl_jax.ops._operator import KEEPS_WIDTH, is_wide

OnZero = Literal["self", "zero", "raise"]

_ZERO = "remainder: integer division by zero; pass on_zero='self' or 'zero' to give it a result"


def remainder(x: Real[ArrayLike, "..."], other: Real[ArrayLike, "..."], *, on_zero: OnZero = "self") -> Array:
    """Compute `x - floor(x / other) · other` exactly, and round it once.

    The result has the divisor's sign and is smaller than it. Concrete 64-bit arrays stay 64-bit.

    Args:
        x: integers or floats, of any rank.
        other: a number, rounded to the result's dtype first, or an array that broadcasts.
        on_zero: what an integer division by zero gives: `x` itself, zero, or an error. Floats give NaN.

    >>> timl.remainder(jnp.array([-1, -2, -3, -4]), 3.5)
    Array([2.5, 1.5, 0.5, 3. ], dtype=float32)
    """
    return _run(_compiled, x, other, on_zero)


def remainder_inplace(x: Real[Array, "..."], other: Real[ArrayLike, "..."], *, on_zero: OnZero = "self") -> Array:
    """Compute `remainder` into the buffer of `x`, which is deleted: write `x = remainder_inplace(x, 3)`.

    A result with another shape or dtype than that of `x` is refused, and `x` stays alive.

    >>> x = jnp.array([-1, 7])
    >>> timl.remainder_inplace(x, 3), x.is_deleted()
    (Array([2, 1], dtype=int32), True)
    """
    if not isinstance(x, jax.Array):
        raise DTypeError(f"remainder_inplace needs a JAX array, got {type(x).__name__}; use remainder")
    return _run(_donating, x, other, on_zero)


KEEPS_WIDTH.update([remainder, remainder_inplace])


def _run(compiled: Callable[..., jax.Array], x: Any, other: Any, on_zero: OnZero) -> jax.Array:
    if not hasattr(x, "ndim") or isinstance(x, np.generic):
        x = np.asarray(x) if isinstance(x, np.generic) else _from_python(x)
    if type(other) not in (int, float):
        other = _divisor(other)
    if (is_wide(x) or is_wide(other)) and not jax.config.read("jax_enable_x64") and not _checks.is_traced(x, other):
        with jax.enable_x64(True):
            return _run(compiled, x, other, on_zero)
    if type(other) in (int, float):
        other, zero = _typed(other, x.dtype), other == 0
    else:
        zero = on_zero == "raise" and not _checks.is_traced(other) and not np.all(other)
    if zero and on_zero == "raise" and not _checks.is_float(x) and not _checks.is_float(other):
        raise ArgumentError(_ZERO)
    return compiled(x, other, on_zero)


def _from_python(numbers: Any) -> Any:
    """Give Python numbers JAX's default dtype, or 64 bits if they are integers that need them."""
    try:
        return jnp.asarray(numbers)
    except OverflowError:
        return np.asarray(numbers)


def _divisor(other: Any) -> Any:
    """Return an array, or a Python number for a 64-bit NumPy scalar, which `x` should not be widened for."""
    if isinstance(other, np.generic):
        return other.item() if other.dtype.itemsize == 8 and other.dtype.kind in "iuf" else other
    if isinstance(other, list | tuple | bool):
        return _from_python(other)
    if not isinstance(other, jax.Array | np.ndarray):
        raise DTypeError(f"other must be a real number or an array, got {other!r}")
    return other


@functools.lru_cache(maxsize=256, typed=True)
def _typed(number: float, dtype: np.dtype) -> np.ndarray:
    """Round a Python number to the result's dtype."""
    _check_real(dtype)
    if jnp.issubdtype(dtype, jnp.integer) and isinstance(number, int):
        if not jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max:
            wider = [name for name in ("int16", "int32", "int64") if abs(number) <= jnp.iinfo(name).max]
            wider = [name for name in wider if np.can_cast(dtype, name)]
            raise DTypeError(f"{dtype} cannot hold the divisor {number}; cast x to {[*wider, 'float64'][0]}")
        return np.asarray(number, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        dtype = np.dtype("float64" if dtype.itemsize == 8 else "float32")
    with np.errstate(over="ignore"):
        rounded = np.asarray(float(number)).astype(dtype)
    # Arithmetic runs in float32 or wider, where XLA takes subnormal numbers for zero.
    smallest = float(jnp.finfo(jnp.promote_types(dtype, "float32")).tiny)
    if number and math.isfinite(number) and not smallest <= abs(float(rounded)) < math.inf:
        wider_float = "float32" if 1.2e-38 < abs(number) < 3.4e38 else "float64"
        raise DTypeError(f"{dtype} cannot hold the divisor {number}; cast x to {wider_float}")
    return rounded


def _check_real(dtype: np.dtype) -> None:
    if not (jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)):
        raise DTypeError(f"remainder takes integers and real floats, got {dtype}; cast it to one of those")


def _remainder(x: jax.Array, other: jax.Array, on_zero: OnZero, in_place: bool = False) -> jax.Array:
    _checks.choice("on_zero", on_zero, ("self", "zero", "raise"))
    _check_real(x.dtype)
    _check_real(other.dtype)
    try:
        shape = jnp.broadcast_shapes(x.shape, other.shape)
    except ValueError:
        raise ArgumentError(f"x {x.shape} and other {other.shape} do not broadcast") from None
    dtype = jnp.result_type(x, other)
    x = jnp.broadcast_to(x, shape)
    divisor = other.astype(dtype).reshape((1,) * (len(shape) - other.ndim) + other.shape)
    if _checks.is_float(x) or _checks.is_float(other):
        return _modulo.of_floats(x.astype(dtype) if _checks.is_float(x) else x, divisor, in_place)
    if _checks.is_float(divisor) or not all(np.can_cast(a.dtype, dtype) or a.weak_type for a in (x, other)):
        raise DTypeError(f"no integer dtype holds both {x.dtype} and {other.dtype}; cast them to one dtype")
    x = x.astype(dtype)
    if on_zero == "raise":
        jax.debug.callback(_refuse_zero, (divisor == 0).any())
    return _modulo.of_integers(x, divisor, on_zero == "self", in_place)


def _refuse_zero(found: Any) -> None:
    if np.any(found):
        raise ArgumentError(_ZERO)


def _remainder_over(x: jax.Array, other: jax.Array, on_zero: OnZero) -> jax.Array:
    result = _remainder(x, other, on_zero, in_place=True)
    if result.dtype != x.dtype:
        raise DTypeError(f"the result is {result.dtype}, which x ({x.dtype}) cannot hold; use remainder")
    if result.shape != x.shape:
        raise ArgumentError(f"the result has shape {result.shape}, which x {x.shape} cannot hold; use remainder")
    return result


_compiled = jax.jit(_remainder, static_argnums=2)
_donating = jax.jit(_remainder_over, static_argnums=2, donate_argnums=0)

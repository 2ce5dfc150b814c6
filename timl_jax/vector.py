"""TIML's vector utilities. Each works along the last axis, and keeps concrete 64-bit input whole."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.ops import keeps_width, operator

__all__ = ["apply", "argmax", "argsort", "fill", "max", "multiply", "sort", "subtract", "total"]


@keeps_width
def fill(x: Real[ArrayLike, "*shape"], value: Real[ArrayLike, ""]) -> Real[Array, "*shape"]:
    """Make an array like `x` that holds `value` throughout.

    >>> timl.vector.fill(jnp.zeros(2), 7)
    Array([7., 7.], dtype=float32)
    """
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if x.dtype.kind in "iu" and isinstance(value, int | float):
        limits = jnp.iinfo(x.dtype)
        if value % 1 or not limits.min <= value <= limits.max:
            raise DTypeError(f"{x.dtype} cannot hold {value}; cast x to a dtype that can")
    return _fill(x, value if isinstance(value, jax.Array) else np.asarray(value, x.dtype))


_fill = jax.jit(jnp.full_like, keep_unused=True)


@keeps_width
@operator()
def total(x: Real[ArrayLike, "*batch n"]) -> Real[Array, "*batch"]:
    """Sum, in at least 32 bits.

    >>> timl.vector.total(jnp.ones(1000, jnp.bfloat16))
    Array(1000., dtype=float32)
    """
    x = _vector(x)
    return (_checks.widened(x) if _checks.is_float(x) else x).sum(-1)


@keeps_width
@operator()
def argsort(x: Real[ArrayLike, "*batch n"]) -> Int[Array, "*batch n"]:
    """Give the positions from the largest value to the smallest. Ties keep their order, and NaN is last.

    >>> timl.vector.argsort(jnp.array([1.0, jnp.nan, 3.0, 1.0]))
    Array([2, 0, 3, 1], dtype=int32)
    """
    return _descending_order(_vector(x))


@keeps_width
@operator()
def sort(x: Real[ArrayLike, "*batch n"]) -> Real[Array, "*batch n"]:
    """Sort in the order of `argsort`.

    >>> timl.vector.sort(jnp.array([1.0, jnp.nan, 3.0]))
    Array([ 3.,  1., nan], dtype=float32)
    """
    x = _vector(x)
    return jnp.take_along_axis(x, _descending_order(x), -1)


@keeps_width
@operator()
def argmax(x: Real[ArrayLike, "*batch n"], *, inc: int = 1) -> Int[Array, "*batch"]:
    """Give the position in `x[::inc]` of its first maximum, or of its first NaN.

    >>> timl.vector.argmax(jnp.array([1.0, 9.0, 3.0]), inc=2)
    Array(1, dtype=int32)
    """
    return _strided(x, inc).argmax(-1).astype(jnp.int32)


@keeps_width
@operator()
def max(x: Real[ArrayLike, "*batch n"], *, inc: int = 1) -> Real[Array, "*batch"]:
    """Give the maximum of `x[::inc]`, or NaN if it holds one.

    >>> timl.vector.max(jnp.array([1.0, 9.0, 3.0]), inc=2)
    Array(3., dtype=float32)
    """
    x = _strided(x, inc)
    # `jnp.max` drops NaN on large CPU arrays.
    return jnp.where(jnp.isnan(x).any(-1), jnp.nan, x.max(-1)) if _checks.is_float(x) else x.max(-1)


@keeps_width
@operator(2)
def multiply(a: Real[ArrayLike, "*shape"], b: Real[ArrayLike, "*shape"]) -> Real[Array, "*shape"]:
    """Multiply two arrays of one shape, element by element.

    >>> timl.vector.multiply(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0]))
    Array([3., 8.], dtype=float32)
    """
    a, b = jnp.asarray(a), jnp.asarray(b)
    _checks.same_shape(a=a, b=b)
    return a * b


@keeps_width
@operator(2)
def subtract(x: Real[ArrayLike, "*shape"], y: Real[ArrayLike, "..."]) -> Real[Array, "*shape"]:
    """Subtract a number, or an array of the same shape. Unsigned integers become floats, so as not to wrap.

    >>> timl.vector.subtract(jnp.array([1, 5], jnp.uint8), 2)
    Array([-1.,  3.], dtype=float32)
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    if y.ndim:
        _checks.same_shape(x=x, y=y)
    return (_checks.floating(x) if x.dtype.kind == "u" else x) - y


@keeps_width
def apply(fn: Callable[[jax.Array], ArrayLike], x: Real[ArrayLike, "*shape"]) -> Array:
    """Apply a JAX function of one number to every element.

    >>> timl.vector.apply(lambda v: jax.lax.cond(v > 0, jnp.sqrt, jnp.abs, v), jnp.array([4.0, -3.0]))
    Array([2., 3.], dtype=float32)
    """
    return jnp.vectorize(fn)(x)


def _vector(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if x.ndim == 0:
        raise ArgumentError("x must be a vector, got a scalar")
    return x


def _strided(x: ArrayLike, inc: int) -> jax.Array:
    x = _vector(x)
    if x.shape[-1] == 0:
        raise ArgumentError("x is empty, so it has no maximum")
    return x[..., :: _checks.integer("inc", inc)]


def _descending_order(x: jax.Array) -> jax.Array:
    # Negating an integer would overflow at its minimum, and wrap if it is unsigned.
    return jnp.argsort(-x if _checks.is_float(x) else ~x, stable=True).astype(jnp.int32)

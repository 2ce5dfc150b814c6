"""TIML's BLAS routines, as pure functions.

The dtype picks the single or the double routine: concrete float64 input gives float64, whatever JAX's x64
setting. A term whose factor is zero is not read, so a NaN in it does not reach the result.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.ops import keeps_width, operator

__all__ = ["axpy", "copy", "gemm", "gemv", "ger", "scal"]

Scalar = Real[ArrayLike, ""]


@keeps_width
@operator(3, traced=["alpha", "beta"])
def gemm(
    a: Real[ArrayLike, "m k"],
    b: Real[ArrayLike, "k n"],
    c: Real[ArrayLike, "m n"] | None = None,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Float[Array, "m n"]:
    """Compute `alpha · op(a) @ op(b) + beta · c`, where `op` transposes if asked.

    >>> timl.blas.gemm(jnp.ones((1, 2)), jnp.ones((1, 2)), alpha=3.0, transpose_b=True)
    Array([[6.]], dtype=float32)
    """
    left, right = _of_rank("a", a, 2), _of_rank("b", b, 2)
    return _multiply_add(left.T if transpose_a else left, right.T if transpose_b else right, c, alpha, beta)


@keeps_width
@operator(3, traced=["alpha", "beta"])
def gemv(
    a: Real[ArrayLike, "m n"],
    x: Real[ArrayLike, "n"],
    y: Real[ArrayLike, "m"] | None = None,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    transpose_a: bool = False,
) -> Float[Array, "m"]:
    """Compute `alpha · op(a) @ x + beta · y`.

    >>> timl.blas.gemv(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.ones(2))
    Array([3., 7.], dtype=float32)
    """
    left = _of_rank("a", a, 2)
    return _multiply_add(left.T if transpose_a else left, _of_rank("x", x, 1), y, alpha, beta)


@keeps_width
@operator(3, traced=["alpha"])
def ger(
    x: Real[ArrayLike, "m"], y: Real[ArrayLike, "n"], a: Real[ArrayLike, "m n"] | None = None, *, alpha: Scalar = 1.0
) -> Float[Array, "m n"]:
    """Compute `alpha · outer(x, y) + a`.

    >>> timl.blas.ger(jnp.array([2.0]), jnp.array([3.0, 4.0]))
    Array([[6., 8.]], dtype=float32)
    """
    return _plus(_times(alpha, jnp.outer(_of_rank("x", x, 1), _of_rank("y", y, 1))), a, 1)


@keeps_width
@operator(2, traced=["alpha"])
def axpy(x: Real[ArrayLike, "*shape"], y: Real[ArrayLike, "*shape"], *, alpha: Scalar = 1.0) -> Float[Array, "*shape"]:
    """Compute `alpha · x + y`.

    >>> timl.blas.axpy(jnp.array([1.0, 2.0]), jnp.ones(2), alpha=3.0)
    Array([4., 7.], dtype=float32)
    """
    return _plus(_times(alpha, x), y, 1)


@keeps_width
@operator(2)
def scal(x: Real[ArrayLike, "*shape"], alpha: Scalar) -> Float[Array, "*shape"]:
    """Compute `alpha · x`.

    >>> timl.blas.scal(jnp.array([1.0, 2.0]), 3.0)
    Array([3., 6.], dtype=float32)
    """
    return _times(alpha, x)


@keeps_width
@operator()
def copy(x: Real[ArrayLike, "*shape"]) -> Real[Array, "*shape"]:
    """Copy `x` into a buffer of its own.

    >>> x = jnp.ones(2)
    >>> y = timl.blas.copy(x)
    >>> timl.free(x)
    >>> y
    Array([1., 1.], dtype=float32)
    """
    return jnp.copy(x)


def _of_rank(name: str, x: ArrayLike, rank: int) -> jax.Array:
    x = _checks.floating(x)
    if x.ndim != rank:
        raise ArgumentError(f"{name} must be a {'matrix' if rank == 2 else 'vector'}, got shape {x.shape}")
    return x


def _multiply_add(a: jax.Array, b: jax.Array, c: ArrayLike | None, alpha: ArrayLike, beta: ArrayLike) -> jax.Array:
    if a.shape[1] != b.shape[0]:
        raise ArgumentError(f"cannot multiply {a.shape} by {b.shape}, their shapes after any transposes")
    return _plus(_times(alpha, jnp.matmul(a, b, precision="highest")), c, beta)


def _times(factor: ArrayLike, x: ArrayLike) -> jax.Array:
    x = _checks.floating(x)
    factor = jnp.asarray(factor, x.dtype)
    if factor.ndim:
        raise ArgumentError(f"alpha and beta must be scalars, got shape {factor.shape}")
    # Finite values stay, since the gradient in the factor needs them.
    return factor * jnp.where((factor == 0) & ~jnp.isfinite(x), 0, x)


def _plus(result: jax.Array, addend: ArrayLike | None, factor: ArrayLike) -> jax.Array:
    if addend is None:
        return result
    addend = _times(factor, addend)
    _checks.same_shape(**{"the result": result, "the array added to it": addend})
    return result + addend

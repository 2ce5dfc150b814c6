"""TIML's random generators. Each takes its key first."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.ops import operator

__all__ = ["discrete_uniform", "normal", "permutation", "uniform"]

permutation = jax.random.permutation


def discrete_uniform(key: PRNGKeyArray, shape: Sequence[int] = (), *, low: int = 0, high: int) -> Int[Array, "..."]:
    """Draw int32 values from `low` to `high`, both included.

    >>> timl.random.discrete_uniform(jax.random.key(0), (2,), low=7, high=7)
    Array([7, 7], dtype=int32)
    """
    _checks.indices("low", low, -(2**31), 2**31)
    _checks.indices("high", high, -(2**31), 2**31)
    _check_order(low, high)
    return _discrete_uniform(key, low, high, shape)


@operator(3)
def _discrete_uniform(key: PRNGKeyArray, low: int, high: int, shape: Sequence[int]) -> jax.Array:
    # `high + 1` may overflow, so the range is shifted down by one wherever there is room.
    room = low > -(2**31)
    draws = jax.random.randint(key, shape, low - room, high + 1 - room, jnp.int32) + room
    return jnp.where(~room & (high == 2**31 - 1), jax.random.bits(key, shape, jnp.uint32).astype(jnp.int32), draws)


def uniform(
    key: PRNGKeyArray, shape: Sequence[int] = (), *, low: float = 0.0, high: float = 1.0, dtype: DTypeLike = jnp.float32
) -> Float[Array, "..."]:
    """Draw floats uniformly between `low` and `high`.

    >>> round(timl.random.uniform(jax.random.key(0), (1000,), low=2.0, high=4.0).mean().item())
    3
    """
    _check_order(low, high)
    return jax.random.uniform(key, shape, dtype, low, high)


def normal(
    key: PRNGKeyArray, shape: Sequence[int] = (), *, mean: float = 0.0, std: float = 1.0, dtype: DTypeLike = jnp.float32
) -> Float[Array, "..."]:
    """Draw floats from a normal distribution.

    >>> round(timl.random.normal(jax.random.key(0), (1000,), mean=5.0, std=2.0).mean().item())
    5
    """
    return _normal(key, mean, _checks.within("std", std, 0), shape, dtype)


@operator(3)
def _normal(key: PRNGKeyArray, mean: float, std: float, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    return (mean + std * jax.random.normal(key, shape, dtype)).astype(dtype)


def _check_order(low: float, high: float) -> None:
    if not _checks.is_traced(low, high) and not low <= high:
        raise ArgumentError(f"low ({low}) must not be above high ({high})")

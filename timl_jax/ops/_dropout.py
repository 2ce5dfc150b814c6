"""Dropout, which TIML calls masking."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.ops._operator import operator


class Dropped(NamedTuple):
    """The output of `dropout`, and which values it kept."""

    output: Float[Array, "*shape"]
    mask: Bool[Array, "*shape"]


def dropout(
    key: PRNGKeyArray | None,
    x: Real[ArrayLike, "*shape"],
    rate: Float[ArrayLike, ""],
    *,
    draws: Float[ArrayLike, "*shape"] | None = None,
) -> Dropped:
    """Zero each value with probability `rate`, and scale the rest by `1 / (1 - rate)`.

    In place of a key, `draws` may give uniform numbers in [0, 1]: a value is kept where `draws >= rate`.

    >>> timl.dropout(None, jnp.ones(2), 0.5, draws=jnp.array([0.1, 0.9])).output
    Array([0., 2.], dtype=float32)
    """
    if (key is None) == (draws is None):
        raise ArgumentError("dropout takes either a key, or None and your own draws")
    return _dropout(key, x, _checks.within("rate", rate, 0, 1), draws)


def undo_dropout(
    cotangent: Real[ArrayLike, "*shape"], mask: Bool[ArrayLike, "*shape"], rate: Float[ArrayLike, ""]
) -> Float[Array, "*shape"]:
    """Run `dropout` backward, with the mask that it gave.

    >>> timl.undo_dropout(jnp.ones(2), jnp.array([False, True]), 0.5)
    Array([0., 2.], dtype=float32)
    """
    return _masked(cotangent, mask, _checks.within("rate", rate, 0, 1))


@operator(4)
def _dropout(key: Any, x: ArrayLike, rate: Any, draws: ArrayLike | None) -> Dropped:
    x = _checks.floating(x)
    draws = jax.random.uniform(key, x.shape) if draws is None else jnp.asarray(draws)
    _checks.same_shape(x=x, draws=draws)
    mask = (draws >= rate) & (rate < 1)
    return Dropped(_masked(x, mask, rate), mask)


@operator(3)
def _masked(x: ArrayLike, mask: ArrayLike, rate: ArrayLike) -> jax.Array:
    x, mask = _checks.floating(x), jnp.asarray(mask)
    _checks.same_shape(cotangent=x, mask=mask)
    return (jnp.where(mask, _checks.widened(x), 0) / jnp.where(rate == 1, 1, 1 - rate)).astype(x.dtype)

"""Everything that changes in training."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from timl_jax.layers.internal import Arrays


class TrainState(NamedTuple):
    """A pytree of the weights, the optimiser's state, the number of steps taken, and the run's key.

    Each step draws from `fold_in(key, step)`, so the key itself never changes.
    """

    params: Arrays
    state: Arrays
    opt_state: Any
    step: Int[Array, ""]
    key: PRNGKeyArray

    @classmethod
    def create(cls, params: Arrays, state: Arrays, optimizer: Any, key: PRNGKeyArray) -> TrainState:
        """Start at step 0, with a new state for an optax optimiser."""
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        return cls(params, state, optimizer.init(params), jnp.zeros((), jnp.int32), key)

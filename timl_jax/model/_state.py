"""Everything that changes in training."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray

from timl_jax.layers.internal import Arrays


class TrainState(NamedTuple):
    """A pytree of the weights, the optimiser's state, the number of steps taken, and the run's key.

    Each step draws from `fold_in(key, step)`, so the key itself never changes.

    >>> state = timl.TrainState.create({"w": jnp.ones(3)}, {}, optax.adam(1e-3), jax.random.key(0))
    >>> int(state.step)
    0
    """

    params: Arrays
    state: Arrays
    opt_state: optax.OptState
    step: Int[Array, ""]
    key: PRNGKeyArray

    @classmethod
    def create(
        cls, params: Arrays, state: Arrays, optimizer: optax.GradientTransformation, key: PRNGKeyArray
    ) -> TrainState:
        """Start at step 0, with a new state for an optax optimiser."""
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        return cls(params, state, optimizer.init(params), jnp.zeros((), jnp.int32), key)

"""Many training steps in one compiled call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from timl_jax.model.objective import Totals
from timl_jax.model.state import TrainState
from timl_jax.train.sharding import AXIS, Placement
from timl_jax.train.step import TrainStep


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def run_steps(
    step: TrainStep, placement: Placement, state: TrainState, images: Any, labels: Any, rows: Any, start: Any, stop: Any
) -> tuple[TrainState, jax.Array, jax.Array]:
    """Run a `Block`'s steps from `start` until `stop`, or until one has a loss that is not finite.

    The bounds are traced, so the result does not depend on how an epoch is cut into calls.
    Returns the state, the step reached, and the `Totals` of each step as a matrix.
    """

    def run(state: TrainState, images: Any, labels: Any, rows: Any, start: Any, stop: Any) -> Any:
        def take_step(carry: Any) -> Any:
            state, index, log = carry
            real = rows[index] >= 0
            batch = index if images.ndim == 5 else jnp.where(real, rows[index], rows[index, 0])
            state, totals = step.advance(state, images[batch], labels[batch], real)
            return state, index + 1, log.at[index].set(jnp.array(totals, log.dtype))

        def unfinished(carry: Any) -> jax.Array:
            _, index, log = carry
            return (index < stop) & jnp.isfinite(log[index - 1, 0])

        log = jnp.zeros((len(rows), len(Totals._fields)), jnp.float32)
        return lax.while_loop(unfinished, take_step, (state, start, log))

    if placement.axis_name is not None:
        whole, split = jax.P(), jax.P(None, AXIS)
        run = jax.shard_map(
            run, mesh=placement.mesh, in_specs=(whole, split, split, split, whole, whole), out_specs=whole
        )
    return run(state, images, labels, rows, start, stop)


@jax.jit
def all_finite(tree: Any) -> jax.Array:
    """Tell whether every number in a tree is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()

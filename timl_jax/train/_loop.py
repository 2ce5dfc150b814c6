"""Many training steps in one compiled call."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from timl_jax.model import Totals, TrainState
from timl_jax.train._sharding import Placement
from timl_jax.train._step import Dials, TrainStep

_Carry = tuple[TrainState, jax.Array, jax.Array]


def run_steps(
    step: TrainStep,
    placement: Placement,
    state: TrainState,
    dials: Dials,
    images: jax.Array,
    labels: jax.Array,
    rows: jax.Array,
    start: jax.Array,
    stop: jax.Array,
) -> tuple[TrainState, jax.Array, jax.Array]:
    """Run a `StepBlock`'s steps from `start` until `stop`, or until one has a loss that is not finite.

    The bounds are traced, so the result does not depend on how an epoch is cut into calls.
    Returns the state, the step reached, and the `Totals` of each step as a matrix.
    """

    def run(
        state: TrainState,
        dials: Dials,
        images: jax.Array,
        labels: jax.Array,
        rows: jax.Array,
        start: jax.Array,
        stop: jax.Array,
    ) -> _Carry:
        def take_step(carry: _Carry) -> _Carry:
            state, index, log = carry
            state, totals = step.advance(state, *batch_at(index, images, labels, rows), dials)
            return state, index + 1, log.at[index].set(jnp.array(totals, log.dtype))

        def unfinished(carry: _Carry) -> jax.Array:
            _, index, log = carry
            return (index < stop) & jnp.isfinite(log[index - 1, 0])

        log = jnp.zeros((len(rows), len(Totals._fields)), jnp.float32)
        return lax.while_loop(unfinished, take_step, (state, start, log))

    mapped = placement.mapped(run, (False, False, True, True, True, False, False))
    return mapped(state, dials, images, labels, rows, start, stop)


def batch_at(
    index: jax.Array | int, images: jax.Array, labels: jax.Array, rows: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Give one step's images and labels from a `StepBlock`, and the mask of its real examples."""
    real = rows[index] >= 0
    batch = index if images.ndim == 5 else jnp.where(real, rows[index], rows[index, 0])
    return images[batch], labels[batch], real


@jax.jit
def all_finite(tree: PyTree) -> jax.Array:
    """Tell whether every number in a tree is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()

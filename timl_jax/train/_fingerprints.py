"""What a caller's own optimiser, cost and augmentation compute on seeded input.

Their code cannot be compared, but this can.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from timl_jax import _probes
from timl_jax._checks import ArraySource
from timl_jax._probes import Fingerprint
from timl_jax.data import Dataset
from timl_jax.layers.internal import Arrays
from timl_jax.model import Objective
from timl_jax.train._step import TrainStep

_FIRST_STEPS = 128
# After those, the optimiser's counters jump 2% at a time, so that a schedule is seen up to four million steps.
_COUNTS = np.r_[[-1] * _FIRST_STEPS, _FIRST_STEPS * 1.02 ** np.arange(525)].astype(np.int32)
# Gradients grow past any epsilon and any bound to clip at.
_SCALES = np.r_[np.geomspace(1e-7, 1e3, _FIRST_STEPS), [1e3] * 525].astype(np.float32)
# The loss falls ever more slowly, towards a plateau.
_LOSSES = (1 + 4 * 0.85 ** np.arange(len(_COUNTS))).astype(np.float32)


def of_optimizer(optimizer: optax.GradientTransformation, shapes: Arrays) -> Fingerprint:
    """Record the updates for parameters of these shapes: a few at their true sizes, and many at tiny ones."""
    true = jax.tree.map(lambda like: np.zeros(like.shape, "f"), shapes)
    tiny = jax.tree.map(lambda like: np.zeros(np.minimum(like.shape, 3).astype(int), "f"), shapes)
    try:
        runs = [_updates(optimizer, tiny, slice(None)), _updates(optimizer, true, slice(0, _FIRST_STEPS, 16))]
    except TypeError, ValueError:  # it holds arrays of the true shapes
        runs = [_updates(optimizer, true, slice(None))]
    rows = []
    for run in runs:
        projections, lengths = np.nan_to_num(np.asarray(run, np.float64), posinf=0, neginf=0).T
        # Where a schedule nears zero, its rounding is still that of its peak.
        rows += np.stack([projections, np.maximum.accumulate(lengths)], 1).tolist()
    return rows


def _updates(optimizer: optax.GradientTransformation, like: Arrays, steps: slice) -> jax.Array:
    size = sum(leaf.size for leaf in jax.tree.leaves(like))

    @jax.jit
    def run(like: Arrays, weights: jax.Array, direction: jax.Array, noise: jax.Array) -> jax.Array:
        unravel = ravel_pytree(like)[1]
        params = unravel(100 * weights)  # large, so that a small weight decay shows

        def step(state: optax.OptState, at: PyTree) -> tuple[optax.OptState, jax.Array]:
            index, count, scale, value = at
            grads = unravel(gradient := scale * jnp.roll(noise, index))

            def value_fn(moved: Arrays) -> jax.Array:
                shift = ravel_pytree(moved)[0] - 100 * weights
                return value + (gradient * shift + shift**2 / 2).sum()

            extras = {"value": value, "grad": grads, "value_fn": value_fn}
            updates, state = optax.with_extra_args_support(optimizer).update(grads, _at(state, count), params, **extras)
            flat = ravel_pytree(updates)[0]
            return state, jnp.stack([(flat * direction).sum(), jnp.linalg.norm(flat)])

        inputs = np.arange(len(_COUNTS)), _COUNTS, _SCALES, _LOSSES
        return lax.scan(step, optimizer.init(params), [each[steps] for each in inputs])[1]

    return run(like, *(_probes.numbers((size,), seed) for seed in range(3)))


def _at(state: optax.OptState, count: jax.Array) -> optax.OptState:
    """Set the counters of optax's schedules, unless `count` is negative."""

    def moved(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        counts = path and getattr(path[-1], "name", None) == "count" and jnp.issubdtype(leaf.dtype, jnp.integer)
        return jnp.where(count < 0, leaf, count.astype(leaf.dtype)) if counts else leaf

    return jax.tree.map_with_path(moved, state)


def of_cost(objective: Objective, targets: ArraySource, batch_size: int) -> Fingerprint:
    """Record the values and the gradients for batches whose targets are of the kind of `targets`."""
    net, shape = objective.net, (batch_size, *targets.shape[1:])
    values = batch_size * sum(math.prod(net.shapes[head]) for head in net.heads)
    classes = net.output_shape[0]

    @jax.jit
    def run(outputs: Arrays, targets: jax.Array) -> tuple[jax.Array, ...]:
        outputs = outputs if len(outputs) > 1 else outputs[net.heads[0]]
        costs, pull_back = jax.vjp(lambda outputs: objective.own_cost(outputs, targets), outputs)
        return costs, ravel_pytree(pull_back(jnp.ones_like(costs)))[0]

    rows = []
    for batch in range(min(max(2**20 // values, 1), -(-min(classes, 1024) // batch_size))):
        x = _probes.numbers(shape, batch)
        places = np.arange(math.prod(shape)).reshape(shape) + batch * batch_size
        # Floats like probabilities, flags and measurements; or every class, and some that repeat.
        kinds = [_unit(x), x > 0, _unit(x), 300 * x, 300 * np.abs(x)]
        if targets.dtype.kind in "iu":
            limit = 100 if objective.task == "regression" else max(classes, 2)
            kinds = [each % limit for each in (places, places // 2, places, places // 3, places)]
        drawn = {head: _probes.numbers((batch_size, *net.shapes[head]), batch + 1) for head in net.heads}
        for factor, fake in zip((None, 1, 10, 1, 300), kinds, strict=True):
            outputs = {head: factor * y if factor else _unit(y) for head, y in drawn.items()}
            rows += _probes.fingerprint(*run(outputs, fake.astype(targets.dtype)))
    return rows


def of_augmentation(step: TrainStep, data: Dataset, batch_size: int) -> Fingerprint:
    """Record the results for seeded batches of the data's shapes, about 256 examples in all."""
    step, shape = dataclasses.replace(step, axis_name=None), (batch_size, *data.image_shape)
    run, rows = jax.jit(step.augmented), []
    targets = np.abs(_probes.numbers((batch_size, *data.labels.shape[1:])) * 2) % 2
    for batch in range(min(max(2**23 // math.prod(shape), 1), -(-256 // batch_size))):
        images = 255 * _unit(_probes.numbers(shape, batch))
        result = run(jax.random.key(batch), images, targets.astype(data.labels.dtype), np.ones(batch_size, bool))
        rows += _probes.fingerprint(*result)
    return rows


def _unit(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))

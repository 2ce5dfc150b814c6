"""Batch normalisation's statistics, measured again for the weights as they are.

The running averages of training lag behind the weights, and after a short run they still hold their first values.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from timl_jax import _interrupts
from timl_jax._programs import cached_program
from timl_jax.data import Transform
from timl_jax.layers import BatchNorm
from timl_jax.layers.internal import Arrays
from timl_jax.model import TrainState
from timl_jax.net import Net
from timl_jax.train._feed import Feed
from timl_jax.train._loop import batch_at
from timl_jax.train._sharding import Placement
from timl_jax.train._step import TrainStep


def settled(step: TrainStep, feed: Feed, transform: Transform, state: TrainState) -> Arrays:
    """Give the state of each `BatchNorm` that learns, pooled over some training batches as a test sees them."""
    net, placement = step.objective.net, feed.placement
    norms = (layer for layer in net.layers if isinstance(layer, BatchNorm) and layer.name not in step.frozen)
    if step.freeze_statistics or not (names := tuple(layer.name for layer in norms if layer.momentum < 1)):
        return {}
    options: tuple[PyTree, ...] = net, names, transform, step.compute_dtype, placement
    found = []
    with contextlib.closing(feed.some_batches()) as batches:
        for batch in batches:
            with _interrupts.deferred():
                program = cached_program(_statistics, *options, shapes=batch[1].shape)
                found.append(program(state.params, state.state, state.key, *batch))
    counts, states = zip(*jax.device_get(placement.own(found)), strict=True)
    pooled = {
        name: _pooled(np.array(counts) * math.prod(net.shapes[name][1:]), [each[name] for each in states])
        for name in names
    }
    return jax.device_put(pooled, placement.own(state.step).sharding)


def _statistics(
    net: Net, names: Sequence[str], transform: Transform, dtype: DTypeLike | None, placement: Placement, *arrays: PyTree
) -> tuple[jax.Array, Arrays]:
    """Give a batch's number of examples, and its statistics at the named layers. All other layers run as at test."""
    layers = [dataclasses.replace(each, momentum=0.0) if each.name in names else each for each in net.layers]  # type: ignore[call-arg]
    forgetful, others = (
        dataclasses.replace(net, layers=layers),
        [each.name for each in layers if each.name not in names],
    )

    def run(params: Arrays, state: Arrays, key: jax.Array, *block: jax.Array) -> tuple[jax.Array, Arrays]:
        (images, _, real), axis = batch_at(*block), placement.axis_name
        options: PyTree = {"key": key, "mask": real, "axis_name": axis, "compute_dtype": dtype, "freeze": others}
        _, state = forgetful.apply(params, state, transform(images), train=True, **options)
        count = real.sum(dtype=np.float32)
        return count if axis is None else lax.psum(count, axis), {name: state[name] for name in names}

    return placement.mapped(run, (False, False, False, False, True, True, True))(*arrays)


def _pooled(sizes: np.ndarray, states: Sequence[Arrays]) -> Arrays:
    """Give the mean and the unbiased variance of all values, from those of batches of these sizes."""
    means, variances = (np.array([each[part] for each in states], np.float64) for part in ("mean", "variance"))
    mean = sizes @ means / sizes.sum()
    variance = ((sizes - 1) @ variances + sizes @ np.square(means - mean)) / max(sizes.sum() - 1, 1)
    first = states[0]
    return first | {"mean": mean.astype(first["mean"].dtype), "variance": variance.astype(first["variance"].dtype)}

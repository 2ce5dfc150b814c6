"""Running a model over many examples: the size of a batch, and the threads."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import jax
import numpy as np
from jaxtyping import PyTree

from timl_jax import _checks
from timl_jax._checks import ArraySource
from timl_jax.data import Transform
from timl_jax.layers.internal import Arrays
from timl_jax.model._heads import Heads
from timl_jax.model._image_files import ImageFiles
from timl_jax.model._prepared import Job, prepared
from timl_jax.net import Net

# The values in a batch's largest feature map. On a CPU, they should stay in the cache.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**19, 2**26
# Whole batches keep the cores busier than XLA's threads do within one, and overlap reading with computing.
_POOL = ThreadPoolExecutor(min((os.cpu_count() or 1) + 1, 8), "timl")


class Predictor(Protocol):
    """What the files below `model.py` use of a `Model`."""

    @property
    def net(self) -> Net:
        """The net."""

    @property
    def weights(self) -> tuple[Arrays, Arrays]:
        """Its parameters and its state."""

    @property
    def transform(self) -> Transform:
        """From raw pixels to its input."""

    @property
    def heads(self) -> Heads:
        """Its outputs under the task."""

    @property
    def raw_shape(self) -> _checks.Shape:
        """One raw image's shape."""

    @property
    def output_names(self) -> Sequence[str]:
        """The name of each output."""


def _batch_size(model: Predictor) -> int:
    leaves = jax.tree.leaves(model.weights)
    placed = next((leaf for leaf in leaves if isinstance(leaf, jax.Array)), None)
    platform = jax.default_backend() if placed is None else next(iter(placed.devices())).platform
    # Each batch reads all the weights, so many weights call for larger batches.
    values = max(_CPU_VALUES, sum(leaf.size for leaf in leaves)) if platform == "cpu" else _ACCELERATOR_VALUES
    largest = max(map(math.prod, model.net.shapes.values()))
    return 2 ** min(max((values // largest).bit_length() - 1, 0), 10)


def over_batches(
    job: Job, model: Predictor, arrays: Sequence[ArraySource | ImageFiles], batch_size: int | None
) -> list[PyTree]:
    """Give a job's results, in NumPy, for each batch of some arrays.

    A batch is filled up to a power of two, so that few sizes are compiled.
    """
    total = len(arrays[0])
    if batch_size is None:
        batch_size = _batch_size(model) if total > 1 else 1
    size = min(_checks.integer("batch_size", batch_size), 2 ** max(total - 1, 0).bit_length())
    program, weights = prepared(job, model, model.weights, size)

    def run(start: int) -> PyTree:
        batch = [padded(array[start : start + size], size) for array in arrays]
        result = program(weights, *batch, min(total - start, size))
        return np.asarray(result) if isinstance(result, jax.Array) else jax.tree.map(np.asarray, result)

    if total <= size:
        return [run(0)]
    wide, device = jax.enable_x64.value, jax.default_device.value

    def in_thread(start: int) -> PyTree:
        with jax.enable_x64(wide), jax.default_device(device):
            return run(start)

    return list(_POOL.map(in_thread, range(0, total, size)))


def padded(batch: np.ndarray, size: int) -> np.ndarray:
    """Fill a short batch up with copies of its own examples, which are safe to compute on."""
    return batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))

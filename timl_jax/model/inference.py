"""Running a model over many examples: the size of a batch, the form of the weights, and the threads."""

import dataclasses
import math
import operator
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from timl_jax import _checks
from timl_jax.layers import Conv
from timl_jax.net import sizes
from timl_jax.ops.conv import choose
from timl_jax.ops.conv.encoded import Encoded, encode

if TYPE_CHECKING:
    from timl_jax.model.model import Model

# The values in a batch's largest feature map. On a CPU, they should stay in the cache.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**19, 2**26
# Whole batches keep the cores busier than XLA's threads do within one, and overlap reading with computing.
_POOL = ThreadPoolExecutor(min((os.cpu_count() or 1) + 1, 8), "timl")


def _call(fn: Callable[..., Any], options: Hashable, *arguments: Any) -> Any:
    return fn(options, *arguments)


_parallel_loops = jax.jit(_call, static_argnums=(0, 1))
# Waking another core takes longer than a loop over a small feature map.
_serial_loops = jax.jit(
    _call, static_argnums=(0, 1), compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
)


class _Prepared:
    """What is worked out once for one set of weights."""

    def __init__(self, model: "Model", leaves: Sequence[Any]) -> None:
        self.leaves, self.largest = leaves, max(map(math.prod, model.net.shapes.values()))
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        platforms = {device.platform for leaf in arrays for device in leaf.devices()} or {jax.default_backend()}
        self.on_cpu = platforms == {"cpu"}
        # Each batch reads all the weights, so many weights call for larger batches.
        values = max(_CPU_VALUES, sizes.count(leaves) // 4) if self.on_cpu else _ACCELERATOR_VALUES
        self.batch_size = 2 ** min(max((values // self.largest).bit_length() - 1, 0), 10)
        # NumPy weights may change in place, so nothing is derived from them.
        self.encodes = self.on_cpu and len(arrays) == len(leaves) and model.net.conv_method == "auto"
        self.models: dict[int, Model] = {}
        self.encoded: dict[tuple[str, str], Encoded] = {}

    def for_batches(self, model: "Model", size: int) -> "Model":
        """Give the model with each convolution's weights encoded for the fastest method."""
        if size not in self.models:
            params = dict(model.weights[0])
            for layer in (each for each in model.net.layers if type(each) is Conv):
                problem, own = layer.problem(*model.net.input_shapes(layer)), params[layer.name]
                if (method := choose.fastest(problem, size, encoded=True)) in choose.FACTORED:
                    if (layer.name, method) not in self.encoded:
                        with jax.ensure_compile_time_eval():  # a tracer must not be kept
                            self.encoded[layer.name, method] = encode(own["weight"], problem, method)
                    params[layer.name] = own | {"weight": self.encoded[layer.name, method]}
            self.models[size] = dataclasses.replace(model, params=params)
        return self.models[size]


_PREPARED: "weakref.WeakKeyDictionary[Model, _Prepared]" = weakref.WeakKeyDictionary()


def over_batches(
    fn: Callable[..., Any], options: Hashable, model: "Model", arrays: Sequence[Any], batch_size: int | None
) -> list[Any]:
    """Compile `fn(options, model, *batch, count)`, and give its NumPy results for each batch of some arrays.

    A batch is `count` examples and then padding, up to a power of two so that few sizes are compiled.
    """
    prepared, leaves = _PREPARED.get(model), jax.tree.leaves(model.weights)
    if prepared is None or not all(map(operator.is_, leaves, prepared.leaves)):
        prepared = _PREPARED[model] = _Prepared(model, leaves)
    total = len(arrays[0])
    size = prepared.batch_size if batch_size is None else _checks.integer("batch_size", batch_size)
    size = min(size, 2 ** max(total - 1, 0).bit_length())
    wide, device = jax.enable_x64.value, jax.default_device.value
    model = prepared.for_batches(model, size) if prepared.encodes and not wide else model
    compiled = _serial_loops if prepared.on_cpu and size * prepared.largest <= _CPU_VALUES else _parallel_loops

    def run(start: int) -> Any:
        batch = [padded(array[start : start + size], size) for array in arrays]
        return jax.tree.map(np.asarray, compiled(fn, options, model, *batch, min(total - start, size)))

    def in_thread(start: int) -> Any:
        with jax.enable_x64(wide), jax.default_device(device):
            return run(start)

    return [run(0)] if total <= size else list(_POOL.map(in_thread, range(0, total, size)))


def padded(batch: np.ndarray, size: int) -> np.ndarray:
    """Fill a short batch up with copies of its own examples, which are safe to compute on."""
    return batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))

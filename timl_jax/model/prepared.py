"""A model's weights made ready for many calls: packed once, and kept for as long as they stay the same."""

import dataclasses
import functools
import operator
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from timl_jax._programs import MOST_KEPT, kept
from timl_jax.kernels import bridge
from timl_jax.layers import Context, Layer
from timl_jax.layers._contract import Arrays
from timl_jax.net.call import Options, call, check_images
from timl_jax.net.lowering import Step
from timl_jax.net.net import Net
from timl_jax.net.packing import pack
from timl_jax.net.run import run

Forward = Callable[[jax.Array], Any]

# Packed weights take up to seven times the room of plain ones. Past this, those used longest ago are dropped.
_MOST_BYTES = 2**30


class Job(NamedTuple):
    """`fn(*options, forward, *batch, count)`, for a batch whose first `count` examples are real.

    `forward` runs `net` at test, and gives its output or that of one `layer`.
    """

    fn: Callable[..., Any]
    options: tuple[Hashable, ...]
    net: Net
    layer: str | None = None


@dataclasses.dataclass
class _Entry:
    sources: list[jax.Array]
    program: Callable[..., Any]
    weights: list[jax.Array]
    used: float = 0.0


_lock = threading.Lock()
_entries = weakref.WeakKeyDictionary[object, dict[tuple[Job, int], _Entry]]()


def prepared(job: Job, owner: object, weights: tuple[Arrays, Arrays], batch: int) -> tuple[Callable[..., Any], Any]:
    """Give a job's `program(weights, *batch, count)`, and the weights for it. No copy outlives their `owner`."""
    sources, wide = jax.tree.leaves(weights), jax.enable_x64.value
    entry = _entries.get(owner, {}).get((job, batch))
    # The dicts of a model can be changed in place, and its arrays cannot.
    if wide or entry is None or len(sources) != len(entry.sources) or any(map(operator.is_not, sources, entry.sources)):
        device = None if wide else _one_cpu(sources)
        if device is None or (target := bridge.target()) is None:
            return kept(_plain, job, shapes=batch), weights
        job.net.check_weights(*weights)
        steps = pack(job.net, weights, _wanted(job), batch, target, device)
        state = {step.owner: weights[1][step.owner] for step in steps if step.owner in weights[1]}
        arrays, structure = jax.tree.flatten(([step.params for step in steps], state))
        layers = tuple((step.layer, step.owner) for step in steps)
        entry = _Entry(sources, kept(_packed, job, layers, structure), arrays)
        _keep(owner, (job, batch), entry)
    entry.used = time.monotonic()
    return entry.program, entry.weights


def _one_cpu(leaves: Sequence[Any]) -> jax.Device | None:
    """Give the CPU that holds all of some arrays. NumPy's are on none, since they may change at any time."""
    if not all(isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return None
    devices = {device for leaf in leaves for device in leaf.devices()}
    return device if len(devices) == 1 and (device := devices.pop()).platform == "cpu" else None


def _keep(owner: object, key: tuple[Job, int], entry: _Entry) -> None:
    with _lock:
        others = [(each.used, own, name) for own in _entries.values() for name, each in own.items()]
        room = _MOST_BYTES - sum(array.nbytes for array in entry.weights)
        for place, (_, own, name) in enumerate(sorted(others, key=operator.itemgetter(0), reverse=True), 1):
            room -= sum(array.nbytes for array in own[name].weights)
            if room < 0 or place >= MOST_KEPT:
                del own[name]
        _entries.setdefault(owner, {})[key] = entry


def _wanted(job: Job) -> tuple[str, ...]:
    return job.net.heads if job.layer is None else (job.layer,)


def _plain(job: Job, weights: tuple[Arrays, Arrays], *batch: jax.Array) -> Any:
    def outputs(x: jax.Array) -> Arrays:
        return call(job.net, Options(train=False), _wanted(job), *weights, x, None, None, {})[0]

    return job.fn(*job.options, functools.partial(_forward, outputs), *batch)


def _packed(
    job: Job, layers: Sequence[tuple[Layer, str]], structure: Any, arrays: list[jax.Array], *batch: jax.Array
) -> Any:
    (params, state), net = jax.tree.unflatten(structure, arrays), job.net
    steps = [Step(layer, own, owner) for (layer, owner), own in zip(layers, params, strict=True)]

    def outputs(x: jax.Array) -> Arrays:
        check_images(x.shape, net.input_shape, "the net")
        return run(net, steps, state, x, Context(conv_method=net.conv_method), (), {}, _wanted(job))[0]

    return job.fn(*job.options, functools.partial(_forward, outputs), *batch)


def _forward(outputs: Callable[[jax.Array], Arrays], x: jax.Array) -> Any:
    found = outputs(x)
    return found if len(found) > 1 else found.popitem()[1]

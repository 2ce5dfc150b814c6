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
from jaxtyping import PyTree

from timl_jax._checks import is_traced
from timl_jax._programs import MOST_KEPT, cached_program
from timl_jax.kernels import cpu_target
from timl_jax.layers import Context, Layer
from timl_jax.layers.internal import Arrays, PackedConv, Unlinked
from timl_jax.net import CallOptions, Net, NetStep, Outputs, call_net, check_images, pack_net, run_layers

Forward = Callable[[jax.Array], Any]

# Packed weights take up to seven times the room of plain ones. Past this, those used longest ago are dropped.
_MOST_BYTES = 2**30


class Job(NamedTuple):
    """`fn(*options, forward, *batch, count)`, for a batch whose first `count` examples are real.

    `forward` runs `net` at test, and gives its output or that of one `layer`.
    """

    fn: Callable[..., PyTree]
    options: tuple[Hashable, ...]
    net: Net
    layer: str | None = None


class _PackedWeights(NamedTuple):
    """The store of packed weights, and the parameters and the state of the steps that have their own."""

    store: jax.Array
    params: Arrays
    state: Arrays


@dataclasses.dataclass
class _Entry:
    sources: list[jax.Array]
    program: Callable[..., PyTree]
    weights: _PackedWeights
    names: Sequence[Hashable] = ()
    used: float = 0.0


_lock = threading.Lock()
_entries = weakref.WeakKeyDictionary[object, dict[tuple[Job, int], _Entry]]()


def prepared(
    job: Job, owner: object, weights: tuple[Arrays, Arrays], batch: int
) -> tuple[Callable[..., PyTree], PyTree]:
    """Give a job's `program(weights, *batch, count)`, and the weights for it. No copy outlives their `owner`."""
    # The dicts of a model can be changed in place, and JAX's arrays cannot. This is quicker than `jax.tree.leaves`.
    dicts = [own for tree in weights for own in tree.values()]
    sources = [leaf for own in dicts for leaf in (own.values() if isinstance(own, dict) else [own])]
    names = [name for own in (*weights, *dicts) if isinstance(own, dict) for name in own]
    usual = not jax.enable_x64.value and jax.sharding.get_abstract_mesh().empty
    entry = _entries.get(owner, {}).get((job, batch)) if usual else None
    if entry is None or names != entry.names or any(map(operator.is_not, sources, entry.sources, strict=True)):
        if not usual or (entry := _entry(job, weights, sources, batch)) is None:
            return cached_program(_plain, job, shapes=batch), weights
        entry.names = names
        _keep(owner, (job, batch), entry)
    entry.used = time.monotonic()
    return entry.program, entry.weights


def _entry(job: Job, weights: tuple[Arrays, Arrays], sources: list[jax.Array], batch: int) -> _Entry | None:
    """Pack weights that are JAX's arrays on one CPU. NumPy's may change at any time."""
    if not all(isinstance(leaf, jax.Array) and not is_traced(leaf) for leaf in sources):
        return None
    devices = list({device for leaf in sources for device in leaf.devices()})
    if len(devices) != 1 or devices[0].platform != "cpu" or (target := cpu_target()) is None:
        return None
    job.net.check_weights(*weights)
    try:
        with jax.ensure_compile_time_eval():  # a call under `jit` by mistake must leave no tracer here
            steps, store = pack_net(job.net, weights, _wanted(job), batch, target, devices[0])
    except Unlinked:
        return None
    params = {step.layer.name: step.params for step in steps if step.params}
    state = {step.owner: weights[1][step.owner] for step in steps if step.owner in weights[1]}
    program = cached_program(_packed, job, tuple((step.layer, step.owner) for step in steps))
    return _Entry(sources, program, _PackedWeights(store, params, state))


def _keep(owner: object, key: tuple[Job, int], entry: _Entry) -> None:
    with _lock:
        others = [(each.used, own, name) for own in _entries.values() for name, each in own.items()]
        room = _MOST_BYTES - entry.weights.store.nbytes
        programs = {entry.program}
        for _, own, name in sorted(others, key=operator.itemgetter(0), reverse=True):
            programs.add(own[name].program)
            room -= own[name].weights.store.nbytes
            if room < 0 or len(programs) > MOST_KEPT:
                del own[name]
        _entries.setdefault(owner, {})[key] = entry


def _wanted(job: Job) -> tuple[str, ...]:
    return job.net.heads if job.layer is None else (job.layer,)


def _plain(job: Job, weights: tuple[Arrays, Arrays], *batch: jax.Array) -> PyTree:
    def outputs(x: jax.Array) -> Arrays:
        return call_net(job.net, CallOptions(train=False), _wanted(job), *weights, x, None, None, {})[0]

    return job.fn(*job.options, functools.partial(_forward, outputs), *batch)


def _packed(job: Job, layers: Sequence[tuple[Layer, str]], weights: _PackedWeights, *batch: jax.Array) -> PyTree:
    net, steps = job.net, []
    for layer, owner in layers:
        own = {"store": weights.store} if isinstance(layer, PackedConv) else weights.params.get(layer.name, {})
        steps.append(NetStep(layer, own, owner))

    def outputs(x: jax.Array) -> Arrays:
        check_images(x.shape, net.input_shape, "the net")
        return run_layers(net, steps, weights.state, x, Context(conv_method=net.conv_method), (), {}, _wanted(job))[0]

    return job.fn(*job.options, functools.partial(_forward, outputs), *batch)


def _forward(outputs: Callable[[jax.Array], Arrays], x: jax.Array) -> Outputs:
    found = outputs(x)
    return found if len(found) > 1 else found.popitem()[1]

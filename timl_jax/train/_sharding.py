"""The devices of a run, and arrays placed across them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from timl_jax._devices import Device, DeviceId, device, devices
from timl_jax._errors import ArgumentError, cure

AXIS = "batch"


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices that share each batch, over all processes."""

    devices: tuple[Device, ...]

    @classmethod
    def of(cls, device_id: DeviceId | Sequence[DeviceId]) -> Placement:
        """Resolve one id, a list of them, or "all". Every process gives the same share of its own devices."""
        ids = device_id if isinstance(device_id, list | tuple | range) else [device_id]
        local = devices() if device_id == "all" else [device(each) for each in ids]
        if not local or len(set(local)) < len(local) or len({each.platform for each in local}) > 1:
            option = cure("device_id", "--device")
            raise ArgumentError(f"{option} must name different devices of one platform, got {device_id!r}")
        platform = local[0].platform
        places = [jax.local_devices(backend=platform).index(each) for each in local]
        processes = [jax.local_devices(process, platform) for process in range(jax.process_count())]
        return cls(tuple(own[place] for own in processes for place in places))

    @property
    def axis_name(self) -> str | None:
        """The name of the device axis, if there is more than one device."""
        return AXIS if len(self.devices) > 1 else None

    @property
    def own_device(self) -> Device:
        """This process's first device."""
        return next(each for each in self.devices if each.process_index == jax.process_index())

    @functools.cached_property
    def mesh(self) -> jax.sharding.Mesh:
        """The devices along one axis."""
        return jax.sharding.Mesh(np.array(self.devices), (AXIS,))

    def own_examples(self, batch_size: int) -> tuple[int, slice]:
        """Round a batch up so that the devices divide it, and give this process's part of that."""
        size = -(-batch_size // len(self.devices)) * len(self.devices)
        share = size // jax.process_count()
        return size, slice(jax.process_index() * share, (jax.process_index() + 1) * share)

    def split(self, steps: PyTree) -> PyTree:
        """Place this process's part of (steps, batch, ...) arrays, divided along the batch."""
        if self.axis_name is None:
            return jax.device_put(steps, self.devices[0])
        sharding = jax.NamedSharding(self.mesh, jax.P(None, AXIS))
        return jax.tree.map(lambda array: jax.make_array_from_process_local_data(sharding, array), steps)

    def least(self, value: float) -> float:
        """Give every process the least of their values."""
        if jax.process_count() == 1:
            return value
        return float(self.split(np.full((1, len(self.devices) // jax.process_count()), value, np.float32)).min())

    def mapped(self, fn: Callable[..., PyTree], split: Sequence[bool]) -> Callable[..., PyTree]:
        """Run a function on each device. The arguments that are marked come from `split`; the rest are replicated."""
        if self.axis_name is None:
            return fn
        specs = tuple(jax.P(None, AXIS) if flag else jax.P() for flag in split)
        return jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=jax.P())

    def replicate(self, tree: PyTree) -> PyTree:
        """Put a copy of a tree on every device, which may be donated without harm to the original."""
        target = self.devices[0] if self.axis_name is None else jax.NamedSharding(self.mesh, jax.P())
        if jax.process_count() > 1:
            tree = jax.jit(lambda tree: tree, out_shardings=target)(jax.device_get(tree))
        return _copy(jax.device_put(tree, target))

    def own(self, tree: PyTree) -> PyTree:
        """View a replicated tree on this process's first device."""
        return tree if self.axis_name is None else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)

    def own_copy(self, tree: PyTree) -> PyTree:
        """Like `own`, in buffers that outlive the next step."""
        return _copy(self.own(tree))


@jax.jit
def _copy(tree: PyTree) -> PyTree:
    # The cast also drops weak types, which would make the second step compile again.
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x.copy(), tree)

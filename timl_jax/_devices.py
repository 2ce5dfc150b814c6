"""Device ids, and arrays on devices."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PyTree

from timl_jax import _checks
from timl_jax._errors import ArgumentError

Device = Any  # jax.Device is not usable as a static type
DeviceId = int | str | Device


def devices() -> list[Device]:
    """List this process's devices. An integer `device_id` is a position in this list.

    >>> timl.devices()[0] == timl.device(0)
    True
    """
    return list(jax.local_devices())


def device(device_id: DeviceId = 0) -> Device:
    """Find a device by its position in `devices()`, or by a name such as `"cpu"` or `"gpu:1"`.

    >>> timl.device("cpu").platform
    'cpu'
    """
    if isinstance(device_id, jax.Device):
        return device_id
    found: Sequence[Device] = []
    position = 0
    if isinstance(device_id, str | numbers.Integral):
        if re.fullmatch(r"[0-9]+", str(device_id)):
            found, position = devices(), int(device_id)
        elif match := re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(device_id)):
            found, position = _on_platform(match[1]), int(match[2] or 0)
    if position >= len(found):
        known = ", ".join(f"{index} ({each.platform}:{index})" for index, each in enumerate(devices()))
        raise ArgumentError(f"there is no device {device_id!r}; the devices are {known}")
    return found[position]


def _on_platform(platform: str) -> Sequence[Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def put[Tree](tree: Tree, device_id: DeviceId = 0) -> Tree:
    """Copy every array of a pytree to a device. Freeing or donating the copy leaves the original alive.

    >>> timl.put({"w": np.ones(2, np.float32)}, "cpu")
    {'w': Array([1., 1.], dtype=float32)}
    """
    target = device(device_id)
    return jax.tree.map(lambda leaf: jax.device_put(leaf, target).copy(), tree)


def allocate(shape: int | Sequence[int], dtype: DTypeLike = jnp.float32, *, device_id: DeviceId = 0) -> jax.Array:
    """Make an array of zeros on a device.

    >>> timl.allocate(3, jnp.int32, device_id="cpu")
    Array([0, 0, 0], dtype=int32)
    """
    sizes = [_checks.integer("shape", size, 0) for size in (shape if isinstance(shape, Sequence) else [shape])]
    return jnp.zeros(sizes, dtype, device=device(device_id))


def free(tree: PyTree) -> None:
    """Release the device memory of every array in a pytree now. Using one afterwards is an error.

    >>> x = timl.allocate(3)
    >>> timl.free(x)
    >>> x.is_deleted()
    True
    """
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.delete()

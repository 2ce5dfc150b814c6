"""The two-phase call: check and compile first, run later."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from timl_jax._checks import AnyArray
from timl_jax._devices import Device, DeviceId, device
from timl_jax._errors import ArgumentError
from timl_jax.ops import KEEPS_WIDTH, remainder_inplace, width_scope


@dataclasses.dataclass(frozen=True)
class Plan:
    """A compiled operator. Calling it with arrays of the planned shapes never compiles.

    Attributes:
        output: the shapes and dtypes of the result.
        workspace_bytes: the scratch memory that a call needs, beside its inputs and outputs.
        device: where it runs.

    >>> x = jnp.ones((1, 4, 4))
    >>> pool = timl.plan(timl.max_pool, x, 2)
    >>> pool(x).shape == pool.output.shape
    True
    """

    output: PyTree
    workspace_bytes: int
    device: Device
    _run: Callable[..., PyTree] = dataclasses.field(repr=False)

    def __call__(self, *arrays: PyTree) -> PyTree:
        """Run on the array arguments. The planned scalars may be repeated in their places."""
        return self._run(*arrays)


def plan(fn: Callable[..., PyTree], *arguments: Any, device_id: DeviceId = 0, **options: object) -> Plan:
    """Check the arguments of any operator and compile it for one device.

    Arrays and `jax.ShapeDtypeStruct`s give their shape and dtype. Other arguments are fixed in the plan.

    >>> pool = timl.plan(timl.max_pool, jax.ShapeDtypeStruct((3, 8, 8), "float32"), 2)
    >>> pool.output.shape
    (3, 4, 4)
    """
    target = device(device_id)
    slots = [index for index, argument in enumerate(arguments) if _is_arrays(argument)]
    fixed = {index: argument for index, argument in enumerate(arguments) if index not in slots}
    wide = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves([arguments[i] for i in slots])]

    def scope() -> contextlib.AbstractContextManager[object]:
        return width_scope(wide if fn in KEEPS_WIDTH else [])

    def call(*arrays: PyTree) -> PyTree:
        merged = fixed | dict(zip(slots, arrays, strict=True))
        return fn(*(merged[index] for index in sorted(merged)), **options)

    with scope():
        planned = _describe([arguments[index] for index in slots], target)
        lowered = jax.jit(call, donate_argnums=(0,) if fn is remainder_inplace else ()).lower(*planned)
        compiled = lowered.compile()

    def run(*given: PyTree) -> PyTree:
        if len(given) == len(arguments) and all(np.array_equal(given[i], fixed[i]) for i in fixed):
            given = tuple(given[index] for index in slots)
        with scope():
            if not all(map(_is_arrays, given)) or _describe(given, target) != planned:
                raise ArgumentError(
                    f"this plan takes {_signature(planned)} with {list(fixed.values())} fixed, "
                    f"got {_signature(given)}; make another plan"
                )
            return compiled(*jax.device_put(given, target))

    output = jax.tree.map(lambda info: jax.ShapeDtypeStruct(info.shape, info.dtype), lowered.out_info)
    memory: Any = compiled.memory_analysis()
    return Plan(output, memory.temp_size_in_bytes, target, run)


def _is_arrays(argument: object) -> bool:
    leaves = jax.tree.leaves(argument)
    return bool(leaves) and all(isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for x in leaves)


def _describe(arrays: Sequence[PyTree], target: Device) -> list[PyTree]:
    sharding = jax.sharding.make_single_device_sharding(target)

    def describe(x: AnyArray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding)

    return jax.tree.map(describe, list(arrays))


def _signature(arguments: Sequence[PyTree]) -> str:
    leaves = jax.tree.leaves(arguments)
    return ", ".join(f"{x.dtype}{list(x.shape)}" if _is_arrays(x) else repr(x) for x in leaves)

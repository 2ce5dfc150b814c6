"""Kernels as XLA custom calls: their names, their registration, and the check that this machine can run them."""

import concurrent.futures
import ctypes
import functools
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from timl_jax.kernels import _machine, _threads
from timl_jax.kernels._kernel import Buffer, Kernel, Stage, Target
from timl_jax.kernels._language import Code, Index, Pointer, module

Launch = Callable[..., Sequence[jax.Array]]

_lock = threading.RLock()
_registered: set[str] = set()


def cpu_target() -> Target | None:
    """Describe this CPU, or warn once and give None if kernels cannot run here."""
    with _lock:
        if failure := _first_use():
            _warn(failure)
            return None
        return _machine.host().target


def launcher(kernel: Kernel) -> Launch | None:
    """Compile a kernel that is built for `target()`, and give the traceable function from its inputs to its outputs.

    If it cannot be linked, warn once and give None.
    """
    with _lock:
        try:
            return _launcher(kernel)
        except RuntimeError as error:
            _warn(str(error).partition(":")[0])
            return None


def _launcher(kernel: Kernel) -> Launch:
    host = _machine.host()
    text = module(*kernel.functions(host.target.lanes), _threads.handler(kernel))
    # JAX's compilation cache keys a program by the names in it, so a name must stand for the code and the CPU.
    name = f"timl_{kernel.name}_{host.digest(text)}"
    if name not in _registered:
        (handler,) = host.load(text, ["handler"], {"dispatch": _dispatch()})
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(handler)), platform="cpu")
        _registered.add(name)
    results = [jax.ShapeDtypeStruct(*buffer) for buffer in kernel.buffers[len(kernel.inputs) :]]
    call = jax.ffi.ffi_call(name, results, input_output_aliases=dict([kernel.overwrites] if kernel.overwrites else []))

    def launch(*arrays: jax.Array) -> Sequence[jax.Array]:
        # The code has its sizes built in, and would run past the end of anything smaller.
        given = [Buffer(x.shape, x.dtype.name) for x in arrays]
        if len(given) != len(kernel.inputs) or not all(map(Buffer.takes, kernel.inputs, given, strict=True)):
            raise TypeError(f"the kernel {kernel.name} takes {kernel.inputs}, got {given}")
        return call(*arrays)[: len(kernel.outputs)]

    return launch


@functools.cache
def _dispatch() -> int:
    return _machine.host().load(_threads.runtime(), ["dispatch"])[0]


@functools.cache
def _first_use() -> str | None:
    """Run one tiny kernel, and say what went wrong if anything did."""

    def add_one(code: Code, item: Index, scratch: Pointer, x: Pointer, y: Pointer) -> None:
        (y + item).store((x + item).scalar() + 1)

    def probe() -> list[float]:
        launch = _launcher(Kernel("probe", [Buffer((2,))], [Buffer((2,))], [Stage((2,), add_one)], cycles=1e6))
        x = jax.device_put(np.array([1, 2], np.float32), jax.local_devices(backend="cpu")[0])
        return jax.device_get(jax.jit(launch)(x)[0]).tolist()

    try:
        if (major := _major_version()) != _threads.API_VERSION[0]:
            return f"XLA's foreign function interface has changed to version {major}"
        # A new thread is outside the trace, the mesh and the settings of the program that is being lowered.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return None if thread.submit(probe).result() == [2, 3] else "a test kernel gave a wrong result"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _major_version() -> int:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return int(re.findall(r"#define XLA_FFI_API_MAJOR (\d+)", header)[0])


@functools.cache
def _warn(failure: str) -> None:
    warnings.warn(f"timl-jax cannot use its CPU kernels, and runs XLA's slower loops ({failure})", stacklevel=1)

"""Runs a kernel without XLA, on memory that exposes any stray read or write."""

import ctypes
import mmap
import os

import numpy as np

from timl_jax.kernels import _machine
from timl_jax.kernels._kernel import Buffer, Target
from timl_jax.kernels._language import module

TARGETS = [Target(4, 32), Target(8, 16), Target(16, 32)]
# More seeds make a longer search: TIML_KERNEL_SEEDS=2000 pytest tests/kernels
SEEDS = range(int(os.environ.get("TIML_KERNEL_SEEDS", 36)))


def last(images):
    return np.moveaxis(images, 1, -1)


def fenced(buffer, at_end):
    """Give an array of NaN, or of -1 for integers, that ends or starts at a page that cannot be touched."""
    size, page = int(np.prod(buffer.shape)) * np.dtype(buffer.dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 255
    for fence in (0, page + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0)
    start = page + inner - size if at_end else page
    return memory[start : start + size].view(buffer.dtype).reshape(buffer.shape)


def run(kernel, target, *inputs):
    """Run twice, with the fences at either end and each stage's items in another order, and expect the same bits."""
    address = _machine.host().load(module(*kernel.functions(target.lanes)), ["run"])[0]
    item = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(address)
    results = []
    for at_end in (False, True):
        arrays = [fenced(buffer, at_end) for buffer in kernel.buffers]
        for array, given in zip(arrays[: len(kernel.inputs)], inputs, strict=True):
            assert array.shape == np.shape(given)
            array[...] = given
        source, output = kernel.overwrites or (None, None)
        if kernel.overwrites:
            arrays[len(inputs) + output] = arrays[source]
        kept = [array for place, array in enumerate(arrays[: len(inputs)]) if place != source]
        before = [array.tobytes() for array in kept]
        table, scratch = np.array([array.ctypes.data for array in arrays]), fenced(Buffer((kernel.private,)), at_end)
        first = 0
        for stage in kernel.stages:
            for number in range(first, first := first + stage.items)[:: -1 if at_end else 1]:
                scratch[:] = np.nan
                item(number, scratch.ctypes.data, table.ctypes.data)
        assert before == [array.tobytes() for array in kept]
        results.append([array.copy() for array in arrays[len(inputs) :][: len(kernel.outputs)]])
    assert [each.tobytes() for each in results[0]] == [each.tobytes() for each in results[1]]
    return results[0]

"""The native side of a call: from XLA's call frame to a kernel's items, run on XLA's own threads.

Each thread has a share of each stage's items, so that one kernel after another it works on the part of an image that
its own cache holds. Then it takes from the other shares, so an item waits only for others that are running.
A helper that starts late finds nothing left, and nobody waits for a thread that is busy elsewhere.
"""

import math
import sys
from collections.abc import Sequence

import numpy as np

from timl_jax.kernels._kernel import Buffer, Kernel, Span
from timl_jax.kernels._language import (
    ADDRESS,
    INDEX,
    VOID,
    Code,
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    least,
    module,
    most,
)

API_VERSION = 0, 3
# Where fields lie in the structures of `xla/ffi/api/c_api.h`, in 8-byte words.
FIELDS = {
    "CallFrame": {"extension_start": 1, "api": 2, "ctx": 3, "args": 5, "rets": 10},
    "Args": {"size": 2, "args": 4},
    "Rets": {"size": 2, "rets": 4},
    "Buffer": {"data": 3},
    "Metadata_Extension": {"metadata": 3},
    "Metadata": {"api_version": 1, "traits": 4},
    "Api_Version": {"major_version": 2},
    "Api": {
        "XLA_FFI_Error_Create": 6,
        "XLA_FFI_Error_Destroy": 8,
        "XLA_FFI_ThreadPool_Schedule": 17,
        "XLA_FFI_ThreadPool_NumThreads": 18,
    },
    "Error_Create_Args": {"message": 2, "errc": 3},
    "Error_Destroy_Args": {"error": 2},
    "ThreadPool_Schedule_Args": {"ctx": 2, "task": 3, "data": 4},
    "ThreadPool_NumThreads_Args": {"ctx": 2, "num_threads": 3},
}
_RESOURCE_EXHAUSTED = 8
_NO_MEMORY = "timl-jax could not allocate the scratch memory of a CPU kernel"
# The words of a job, which the last thread to leave frees. The buffers' addresses follow, and then a counter for each
# share, of the items before its next. Those are `_LINE` words apart.
_SEATS, _DONE, _USERS, _RUN, _STOP, _ITEMS, _BYTES, _THREADS, _COUNTERS, _BUFFERS = range(10)
_LINE = 8
# A thread is worth waking for about this much work.
_CYCLES_A_THREAD = 25_000
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14


def handler(kernel: Kernel) -> Code:
    """Write the function that XLA calls for one kernel."""
    code = Code("handler", 1, ADDRESS, result=ADDRESS)
    threads = min(max(stage.items for stage in kernel.stages), int(kernel.cycles // _CYCLES_A_THREAD))
    functions = (Value(code, ADDRESS, name) for name in ("@run", "@stop"))
    sizes = map(code.index, (kernel.items, 4 * kernel.private, threads))
    if sys.platform == "linux":
        _ask_for_huge_pages(code.arguments[0], kernel.buffers[len(kernel.inputs) :])
    code.give(code.call("dispatch", ADDRESS, code.arguments[0], *functions, *sizes))
    return code


def _ask_for_huge_pages(frame: Value, results: Sequence[Buffer]) -> None:
    """XLA maps a large program's memory afresh for each call, and faults on small pages cost more than the kernels."""
    code = frame.code
    with code.when(_is_null(_read(frame, "CallFrame", "extension_start"))):
        table = Pointer(_read(_field(frame, "CallFrame", "rets").address, "Rets", "rets"), "ptr")
        for place, buffer in enumerate(results):
            if (size := math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize) >= _HUGE_PAGE // 4:
                data = _field((table + place).scalar(), "Buffer", "data").scalar()
                start, stop = data & -_HUGE_PAGE, (data + (size + _HUGE_PAGE - 1)) & -_HUGE_PAGE
                advice = code.constant(_MADV_HUGEPAGE, Type("i32"))
                code.call("madvise", Type("i32"), start, stop - start, advice)


def runtime() -> str:
    """Write the module that all handlers share. Its `dispatch` is what they call."""
    message = f'@message = private constant [{len(_NO_MEMORY) + 1} x i8] c"{_NO_MEMORY}\\00"'
    return module(_work(), _help(), _dispatch()) + "\n" + message


def _dispatch() -> Code:
    code = Code("dispatch", 1, *[ADDRESS] * 3, *[INDEX] * 3, result=ADDRESS)
    frame, run, stop, items, scratch_bytes, wanted = code.arguments
    extension, api, context = (_read(frame, "CallFrame", name) for name in ("extension_start", "api", "ctx"))
    with code.when(~_is_null(extension)):  # XLA only asks which version of its interface this is
        metadata = _read(extension, "Metadata_Extension", "metadata")
        version = _field(_field(metadata, "Metadata", "api_version").address, "Api_Version", "major_version")
        version.store(code.index(API_VERSION[0] | API_VERSION[1] << 32))
        _field(metadata, "Metadata", "traits").store(code.constant(0, Type("i32")))
        code.give(_null(code))

    tables = [(_field(frame, "CallFrame", name).address, name.title(), name) for name in ("args", "rets")]
    counts = [_field(table, kind, "size").scalar() for table, kind, _ in tables]
    zero, one, pool = code.index(0), code.index(1), code.local(INDEX)
    pool.store(one)
    with code.when(wanted > 1):
        _failed(api, _ask(api, "ThreadPool_NumThreads", ctx=context, num_threads=pool.address))
    threads, counters = code.index(most(least(wanted, pool.scalar()), 1)), counts[0] + counts[1] + (_BUFFERS + _LINE)
    job = Pointer(code.call("calloc", ADDRESS, counters + threads * _LINE, code.index(8)), "i64")
    scratch = code.call("malloc", ADDRESS, scratch_bytes + 64)
    with code.when(_is_null(job.address) | _is_null(scratch)):
        code.call("free", VOID, job.address)
        code.call("free", VOID, scratch)
        failure = {"message": Value(code, ADDRESS, "@message"), "errc": code.index(_RESOURCE_EXHAUSTED)}
        code.give(_ask(api, "Error_Create", **failure))
    for word, value in enumerate([one, zero, one, run, stop, items, scratch_bytes, threads, counters]):
        (job + word).store(value)
    for (table, kind, name), count, first in zip(tables, counts, (zero, counts[0]), strict=True):
        for n in code.range(count):
            buffer = (Pointer(_read(table, kind, name), "ptr") + n).scalar()
            (job + (first + n + _BUFFERS)).store(_read(buffer, "Buffer", "data"))

    for _ in code.range(1, threads):
        _add(job + _USERS, 1)
        error = _ask(api, "ThreadPool_Schedule", ctx=context, task=Value(code, ADDRESS, "@help"), data=job.address)
        with code.when(_failed(api, error)):
            _add(job + _USERS, -1)
    code.call(Value(code, ADDRESS, "@work"), VOID, job.address, scratch, zero)
    _wait(job, items)
    _leave(job, scratch)
    code.give(_null(code))
    return code


def _help() -> Code:
    code = Code("help", 1, ADDRESS)
    job = Pointer(code.arguments[0], "i64")
    scratch = code.call("malloc", ADDRESS, (job + _BYTES).scalar() + 64)
    with code.when(~_is_null(scratch)):
        code.call(Value(code, ADDRESS, "@work"), VOID, job.address, scratch, _add(job + _SEATS, 1))
    _leave(job, scratch)
    code.give()
    return code


def _work() -> Code:
    code = Code("work", 1, ADDRESS, ADDRESS, INDEX)
    job, memory, seat = Pointer(code.arguments[0], "i64"), *code.arguments[1:]
    scratch = Pointer(memory, "i8") + ((0 - code.emit(INDEX, f"ptrtoint {memory} to i64")) & 63)
    items, threads, counters = ((job + word).scalar() for word in (_ITEMS, _THREADS, _COUNTERS))
    stage = Variable(code.index(0))
    with code.repeating(lambda: stage.get() < items):
        start = stage.get()
        stage.set(stop := code.call((job + _STOP).of("ptr").scalar(), INDEX, start))
        for turn in code.range(threads):
            share = (seat + turn) % threads
            ends = Span(*(start + (stop - start) * end // threads for end in (share, share + 1)))
            _take(job, scratch, job + (counters + share * _LINE), ends, start)
    code.give()
    return code


def _take(job: Pointer, scratch: Pointer, counter: Pointer, share: Span, earlier: Value) -> None:
    """Run what is left of a share, after the `earlier` stages' items. The short runs at its end even threads out."""
    code, seen = job.address.code, Variable(_current(counter))
    with code.repeating(lambda: code.index(most(seen.get(), share.start)) < share.stop):
        first = code.index(most(seen.get(), share.start))
        count = code.index(most((share.stop - first) // 3, 1))
        text = f"cmpxchg {counter.address}, {seen.get()}, {first + count} acq_rel acquire"
        with code.when(code.emit(Type("i1"), f"extractvalue {code.emit(Type('{i64, i1}'), text)}, 1")):
            _wait(job, earlier)
            run = (job + _RUN).of("ptr").scalar()
            for item in code.range(first, first + count):
                code.call(run, VOID, code.index(item), scratch.address, (job + _BUFFERS).address)
            _add(job + _DONE, count)
        seen.set(_current(counter))


def _wait(job: Pointer, count: Index) -> None:
    with job.address.code.repeating(lambda: _current(job + _DONE) < count):
        job.address.code.call("sched_yield", Type("i32"))


def _current(counter: Pointer) -> Value:
    return counter.address.code.emit(INDEX, f"load atomic i64, {counter.address} acquire, align 8")


def _leave(job: Pointer, scratch: Value) -> None:
    code = scratch.code
    code.call("free", VOID, scratch)
    with code.when(_add(job + _USERS, -1).equals(1)):
        code.call("free", VOID, job.address)


def _add(counter: Pointer, step: Index) -> Value:
    """Add atomically, and give the value before."""
    code = counter.address.code
    return code.emit(INDEX, f"atomicrmw add {counter.address}, {code.index(step)} acq_rel")


def _ask(api: Value, function: str, **arguments: Value) -> Value:
    """Call a function of XLA's interface, and give its error or null."""
    code, kind = api.code, f"{function}_Args"
    words = max(FIELDS[kind].values()) + 1
    request = code.local(INDEX, words)
    request.store(code.index(8 * words))
    (request + 1).store(_null(code))
    for name, value in arguments.items():
        _field(request.address, kind, name).store(value)
    result = VOID if function == "Error_Destroy" else ADDRESS
    return code.call(_read(api, "Api", f"XLA_FFI_{function}"), result, request.address)


def _failed(api: Value, error: Value) -> Value:
    """Tell whether there is an error, and drop it: without a pool, the caller does all the work."""
    with api.code.when(failed := ~_is_null(error)):
        _ask(api, "Error_Destroy", error=error)
    return failed


def _field(structure: Value, kind: str, name: str) -> Pointer:
    return Pointer(structure, "i64") + FIELDS[kind][name]


def _read(structure: Value, kind: str, name: str) -> Value:
    return _field(structure, kind, name).of("ptr").scalar()


def _null(code: Code) -> Value:
    return Value(code, ADDRESS, "null")


def _is_null(address: Value) -> Value:
    return address.equals(_null(address.code))

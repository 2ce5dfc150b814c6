"""The places of each row's `n` largest values, by `n` passes over the row in the cache. The first of equals wins."""

import math

from timl_jax.kernels._kernel import Buffer, Kernel, Span, Stage, Target, blocks, round_up
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable
from timl_jax.kernels._pixels import item_pixels

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def ranking_fits(shape: tuple[int, ...], n: int) -> bool:
    """Tell whether so many passes beat a sort, over rows that the cache can hold."""
    return n <= 32 and shape[-1] <= 2**18


def ranking_kernel(shape: tuple[int, ...], n: int, target: Target) -> Kernel:
    """Give the kernel. A row that holds a NaN gives -1 throughout."""
    rows, count, lanes = math.prod(shape[:-1]), shape[-1], target.lanes
    step = item_pixels(count * n)

    def body(code: Code, item: Index, scratch: Pointer, x: Pointer, y: Pointer) -> None:
        keys = scratch.of("i32")
        for row in code.range(*Span.of(item, step, rows)):
            has_nan = _write_keys(x + row * count, count, keys)
            for rank in code.range(n):
                place = _first_largest(keys, blocks(count, lanes))
                (keys + place.astype("i64")).store(place.like(_LOWEST))
                (y + (row * n + rank)).store(has_nan.pick(-1, place))

    stages, cycles = [Stage((blocks(rows, step),), body)], rows * n * (40 + 2 * count / lanes)
    return Kernel(
        "top_n", [Buffer(shape)], [Buffer((*shape[:-1], n), "int32")], stages, cycles, 0, round_up(count, lanes)
    )


def _write_keys(row: Pointer, count: int, keys: Pointer) -> Value:
    """Write integers in the order of a row's floats, all above `_LOWEST`, and tell whether one was NaN."""
    code = row.address.code
    lanes, nans = code.lanes, Variable(code.zeros("i1"))

    def key(value: Value) -> Value:
        nans.set(nans.get() | ~value.equals(value))
        bits = value.equals(0).pick(0, value).view("i32")
        return (bits < 0).pick(bits ^ _HIGHEST, bits)

    for vector in code.range(count // lanes):
        (keys + vector * lanes).store(key((row + vector * lanes).load()))
    if tail := count % lanes:
        (keys + (count - tail)).store(code.lanes_within(0, tail).pick(key((row + (count - tail)).load(tail)), _LOWEST))
    return nans.get().any()


def _first_largest(keys: Pointer, vectors: int) -> Value:
    code = keys.address.code
    best, where = Variable(code.zeros("i32") + _LOWEST), Variable(code.zeros("i32"))
    places = Variable(code.integers(range(code.lanes)))
    for vector in code.range(vectors):
        key = (keys + vector * code.lanes).load()
        where.set((key > best.get()).pick(places.get(), where.get()))
        best.set(key.apply("smax", best.get()))
        places.add(code.lanes)
    wins = best.get().equals(best.get().across_lanes(lambda a, b: a.apply("smax", b)))
    return wins.pick(where.get(), _HIGHEST).across_lanes(lambda a, b: a.apply("smin", b)).lane(0)

"""Each channel's mean and variance in one pass, from float64 sums of the distances to its first value.

The outputs are the mean in float32, what that rounding lost, and the biased variance.
"""

import math
from collections.abc import Callable

from timl_jax.kernels.kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels.language import Code, Index, Pointer, Type, Value, Variable, least, most
from timl_jax.kernels.pixels import Channels, Sums

# The shared scratch starts with two integers: the first row that counts, and how many do.
_HEADER = 16
_STRIP = 16


def kernel(shape: tuple[int, ...], axis: int, masked: bool, target: Target) -> Kernel:
    """Give the kernel for `x` and, if `masked`, a flag for each index of its first axis, which is not `axis`."""
    rows, count, length = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    each_example = rows // shape[0] if masked else rows

    def counts(buffers: tuple[Pointer, ...], row: Index) -> Value:
        code = buffers[0].address.code
        return ~(buffers[1] + row // each_example).scalar().equals(0) if masked else code.constant(1, Type("i1"))

    def survey(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        first, total = Variable(code.index(0)), Variable(code.index(0))
        for example in code.range(rows // each_example):
            with code.when(counts(buffers, example * each_example)):
                first.set(total.get().equals(0).pick(example * each_example, first.get()))
                total.add(each_example)
        for place, value in enumerate((first, total)):
            (buffers[-1].of("i64") + place).store(value.get())

    stages, floats = (
        _along_runs(rows, count, length, counts, target) if length > 1 else _across(rows, count, counts, target)
    )
    inputs, outputs = [Buffer(shape), *[Buffer(shape[:1], "bool")] * masked], [Buffer((count,))] * 3
    return Kernel("moments", inputs, outputs, [Stage((1,), survey), *stages], math.prod(shape) / 2, _HEADER + floats)


def _results(origin: Value, first: Value, second: Value, size: Value) -> list[Value]:
    shift = first / size
    mean, variance = (origin + shift).astype("float"), second / size - shift * shift
    return [
        mean,
        (origin - mean.astype("double") + shift).astype("float"),
        (variance < 0).pick(0, variance).astype("float"),
    ]


def _header(buffers: tuple[Pointer, ...]) -> list[Value]:
    return [(buffers[-1].of("i64") + place).scalar() for place in range(2)]


def _across(rows: int, count: int, counts: Callable[..., Value], target: Target) -> tuple[list[Stage], int]:
    """With the channels last, each lane is a channel."""
    channels = Channels(count, target.lanes, 2)
    sums = Sums(channels, 2, rows, "double")

    def load(x: Pointer, row: Index, block: Index) -> list[Value]:
        return [vector.astype("double") for vector in channels.load(x + row * count, block)]

    def accumulate(code: Code, part: Index, scratch: Pointer, *buffers: Pointer) -> None:
        shared, first_row = buffers[-1] + _HEADER, _header(buffers)[0]
        start, stop = sums.begin(shared, part)
        for strip in code.range((stop - start + (_STRIP - 1)) // _STRIP):
            for block in code.range(channels.blocks):
                origins = load(buffers[0], first_row, block)
                totals = [[Variable(code.zeros("double")) for _ in origins] for _ in range(2)]
                for row in code.range(start + strip * _STRIP, least(start + strip * _STRIP + _STRIP, stop)):
                    with code.when(counts(buffers, row)):
                        for value, origin, first, second in zip(
                            load(buffers[0], row, block), origins, *totals, strict=True
                        ):
                            first.add(distance := value - origin)
                            second.add(distance * distance)
                for power, variables in enumerate(totals):
                    sums.add(shared, part, power, block, [each.get() for each in variables])

    def total(code: Code, block: Index, scratch: Pointer, *buffers: Pointer) -> None:
        first_row, size = _header(buffers)
        totals = [sums.total(buffers[-1] + _HEADER, power, block) for power in range(2)]
        vectors = zip(load(buffers[0], first_row, block), *totals, strict=True)
        results = [_results(origin, first, second, size.astype("double").splat()) for origin, first, second in vectors]
        for output, each in zip(buffers[-4:-1], zip(*results, strict=True), strict=True):
            channels.store(output, block, each)

    return [Stage((sums.parts,), accumulate), Stage((channels.blocks,), total)], sums.floats


def _along_runs(
    rows: int, count: int, length: int, counts: Callable[..., Value], target: Target
) -> tuple[list[Stage], int]:
    """Otherwise a vector lies along one channel. A part is some whole runs of it, or a piece of one."""
    lanes, piece = target.lanes, 2 * ITEM_FLOATS
    part_rows, pieces = max(piece // length, 1), blocks(length, piece)
    parts = blocks(rows, part_rows) * pieces

    def origin(buffers: tuple[Pointer, ...], channel: Index) -> Value:
        return (buffers[0] + (_header(buffers)[0] * count + channel) * length).scalar().astype("double")

    def sums(buffers: tuple[Pointer, ...], channel: Index, part: Index) -> Pointer:
        return (buffers[-1] + _HEADER).of("double") + (channel * parts + part) * 2

    def accumulate(code: Code, part: Index, channel: Index, scratch: Pointer, *buffers: Pointer) -> None:
        zero, (start, stop) = (
            origin(buffers, channel).splat(),
            Span.of(part % pieces if pieces > 1 else 0, piece, length),
        )
        # Two sets of sums keep the adders busy.
        totals = [[Variable(code.zeros("double")) for _ in range(2)] for _ in range(2)]

        def add(which: int, distance: Value) -> None:
            totals[0][which].add(distance)
            totals[1][which].add(distance * distance)

        for row in code.range(*Span.of(part // pieces, part_rows, rows)):
            with code.when(counts(buffers, row)):
                run, pairs = buffers[0] + (row * count + channel) * length + start, (stop - start) // (2 * lanes)
                for pair in code.range(pairs):
                    for which in range(2):
                        add(which, (run + pair * (2 * lanes) + which * lanes).load().astype("double") - zero)
                for which in range(blocks(length % (2 * lanes), lanes)):
                    inside = code.lanes_within(first := pairs * (2 * lanes) + which * lanes, most(stop - start, 0))
                    add(which, inside.pick((run + first).load_where(inside).astype("double") - zero, 0))
        for power, (a, b) in enumerate(totals):
            both = a.get() + b.get()
            (sums(buffers, channel, part) + power).store(sum(map(both.lane, range(1, lanes)), both.lane(0)))

    def total(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        for channel in code.range(*Span.of(item, 256, count)):
            first, second = (Variable(code.constant(0, Type("double"))) for _ in range(2))
            for part in code.range(parts):
                first.add(sums(buffers, channel, part).scalar())
                second.add((sums(buffers, channel, part) + 1).scalar())
            size = (_header(buffers)[1] * length).astype("double")
            for output, value in zip(
                buffers[-4:-1], _results(origin(buffers, channel), first.get(), second.get(), size), strict=True
            ):
                (output + channel).store(value)

    return [Stage((parts, count), accumulate), Stage((blocks(count, 256),), total)], 4 * count * parts

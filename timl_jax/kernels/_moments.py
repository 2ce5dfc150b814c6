"""Each channel's mean and variance in one pass, from float64 sums of the distances to its first value.

The outputs are the mean in float32, what that rounding lost, and the biased variance.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from timl_jax.kernels._kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels._language import Code, Index, Pointer, Type, Value, Variable, least
from timl_jax.kernels._pixels import Channels, Sums

# The floats that the shared scratch has before the sums, for two integers: the first row that counts, and how many do.
_HEADER = 16
# With the channels last: the rows that are summed in float32, how many at a time, and for how many blocks of channels.
_STRIP, _TOGETHER, _BAND = 16, 4, 128


def moments_kernel(shape: tuple[int, ...], axis: int, masked: bool, target: Target) -> Kernel:
    """Give the kernel for `x` and, if `masked`, a flag for each index of its first axis, which is not `axis`."""
    rows = math.prod(shape[:axis])
    view = _Layout(rows, shape[axis], math.prod(shape[axis + 1 :]), rows // shape[0] if masked else 0)
    stages, floats = _along_runs(view) if view.length > 1 else _across(view, Channels(view.channels, target.lanes, 2))
    inputs, outputs = [Buffer(shape), *[Buffer(shape[:1], "bool")] * masked], [Buffer((view.channels,))] * 3
    stages = [Stage((1,), view.survey), *stages]
    return Kernel("moments", inputs, outputs, stages, math.prod(shape) / 2, _HEADER + floats)


class _Layout(NamedTuple):
    """The array as (row, channel, place in a run). Each flag of a mask is for `flagged` rows."""

    rows: int
    channels: int
    length: int
    flagged: int

    def counts(self, buffers: Sequence[Pointer], row: Index) -> Value:
        if not self.flagged:
            return buffers[0].address.code.constant(1, Type("i1"))
        return ~(buffers[1] + row // self.flagged).scalar().equals(0)

    def survey(self, code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        first, total, step = Variable(code.index(0)), Variable(code.index(0)), self.flagged or self.rows
        for flag in code.range(self.rows // step):
            with code.when(self.counts(buffers, flag * step)):
                first.set(total.get().equals(0).pick(flag * step, first.get()))
                total.add(step)
        for place, value in enumerate((first, total)):
            (buffers[-1].of("i64") + place).store(value.get())

    def first_row(self, buffers: Sequence[Pointer]) -> Pointer:
        return buffers[0] + buffers[-1].of("i64").scalar() * (self.channels * self.length)

    def size(self, buffers: Sequence[Pointer]) -> Value:
        return ((buffers[-1].of("i64") + 1).scalar() * self.length).astype("double")


def _results(origin: Value, first: Value, second: Value, size: Value) -> list[Value]:
    origin, shift = origin.astype("double"), first / size
    mean, variance = (origin + shift).astype("float"), second / size - shift * shift
    rest = origin - mean.astype("double") + shift
    return [mean, rest.astype("float"), (variance < 0).pick(0, variance).astype("float")]


def _across(view: _Layout, channels: Channels) -> tuple[list[Stage], int]:
    """With the channels last, each lane is a channel."""
    sums = Sums(channels, 2, view.rows, "double")

    def accumulate(code: Code, part: Index, scratch: Pointer, *buffers: Pointer) -> None:
        start, stop = sums.begin(buffers[-1] + _HEADER, part)
        row = Variable(code.index(start))
        with code.repeating(lambda: row.get() < stop):
            counted = view.counts(buffers, first := row.get())
            row.set(counted.pick(least(first + _STRIP, stop), first + 1))
            with code.when(counted):
                for band in code.range(blocks(channels.blocks, _BAND)):
                    _add_strip(view, sums, buffers, part, Span(first, row.get()), Span.of(band, _BAND, channels.blocks))

    def total(code: Code, block: Index, scratch: Pointer, *buffers: Pointer) -> None:
        totals = [sums.total(buffers[-1] + _HEADER, power, block) for power in range(2)]
        vectors = zip(channels.load(view.first_row(buffers), block), *totals, strict=True)
        results = [_results(origin, first, second, view.size(buffers).splat()) for origin, first, second in vectors]
        for output, each in zip(buffers[-4:-1], zip(*results, strict=True), strict=True):
            channels.store(output, block, each)

    return [Stage((sums.parts,), accumulate), Stage((channels.blocks,), total)], sums.floats


def _add_strip(view: _Layout, sums: Sums, buffers: Sequence[Pointer], part: Index, strip: Span, band: Span) -> None:
    """Sum a few rows' distances from the first of them, for which float32 is enough, and move that to the origin."""
    code, channels, base_row = buffers[0].address.code, sums.channels, buffers[0] + strip.start * view.channels
    vectors, size = len(channels.offsets), Variable(code.index(0))
    memory = code.local(Type("float", code.lanes), 2 * vectors * _BAND)

    def running(block: Index) -> list[list[Pointer]]:
        own = memory + (block - band.start) * (2 * vectors * code.lanes)
        return [[own + (2 * vector + power) * code.lanes for power in range(2)] for vector in range(vectors)]

    for block in code.range(*band):
        for place in itertools.chain(*running(block)):
            place.store(code.zeros())
    for group in code.range((strip.stop - strip.start + (_TOGETHER - 1)) // _TOGETHER):
        rows = []
        for row in (code.index(strip.start + group * _TOGETHER + n) for n in range(_TOGETHER)):
            # A row that does not count reads the first instead, whose distance is zero.
            counted = (row < strip.stop) & view.counts(buffers, least(row, view.rows - 1))
            rows.append((buffers[0] + row * view.channels).where(counted, base_row))
            size.add(counted.pick(1, 0))
        for block in code.range(*band):
            loaded = (channels.load(each, block) for each in (base_row, *rows))
            for (first, second), base, *values in zip(running(block), *loaded, strict=True):
                distances = [value - base for value in values]
                first.store(sum(distances, first.load()))
                second.store(sum((each * each for each in distances), second.load()))
    for block in code.range(*band):
        moved, loaded = [], (channels.load(each, block) for each in (base_row, view.first_row(buffers)))
        for places, base, origin in zip(running(block), *loaded, strict=True):
            shift, (low, high) = (
                base.astype("double") - origin.astype("double"),
                (p.load().astype("double") for p in places),
            )
            total = low + size.get().astype("double").splat() * shift
            moved.append((total, high + shift * (low + total)))
        for power, each in enumerate(zip(*moved, strict=True)):
            sums.add(buffers[-1] + _HEADER, part, power, block, each)


def _along_runs(view: _Layout) -> tuple[list[Stage], int]:
    """Otherwise a vector lies along one channel. A part is some whole runs of it, or a piece of one."""
    rows, count, length, piece = view.rows, view.channels, view.length, 2 * ITEM_FLOATS
    part_rows, pieces = max(piece // length, 1), blocks(length, piece)
    parts = blocks(rows, part_rows) * pieces

    def sums(buffers: Sequence[Pointer], channel: Index, part: Index) -> Pointer:
        return (buffers[-1] + _HEADER).of("double") + (channel * parts + part) * 2

    def accumulate(code: Code, part: Index, channel: Index, scratch: Pointer, *buffers: Pointer) -> None:
        lanes, origin = code.lanes, (view.first_row(buffers) + channel * length).scalar().astype("double").splat()
        start, stop = Span.of(part % pieces, piece, length)
        # Two sets of sums keep the adders busy.
        totals = [[Variable(code.zeros("double")) for _ in range(2)] for _ in range(2)]

        def add(which: int, distance: Value) -> None:
            totals[0][which].add(distance)
            totals[1][which].add(distance * distance)

        for row in code.range(*Span.of(part // pieces, part_rows, rows)):
            with code.when(view.counts(buffers, row)):
                run, pairs = buffers[0] + (row * count + channel) * length + start, (stop - start) // (2 * lanes)
                for pair in code.range(pairs):
                    for which in range(2):
                        add(which, (run + pair * (2 * lanes) + which * lanes).load().astype("double") - origin)
                for which in range(blocks(length % (2 * lanes), lanes)):
                    inside = code.lanes_within(first := pairs * (2 * lanes) + which * lanes, stop - start)
                    add(which, inside.pick((run + first).load_where(inside).astype("double") - origin, 0))
        for power, (a, b) in enumerate(totals):
            both = a.get() + b.get()
            (sums(buffers, channel, part) + power).store(sum(map(both.lane, range(1, lanes)), both.lane(0)))

    def total(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        for channel in code.range(*Span.of(item, 256, count)):
            first, second = (Variable(code.constant(0, Type("double"))) for _ in range(2))
            for part in code.range(parts):
                first.add(sums(buffers, channel, part).scalar())
                second.add((sums(buffers, channel, part) + 1).scalar())
            origin = (view.first_row(buffers) + channel * length).scalar()
            results = _results(origin, first.get(), second.get(), view.size(buffers))
            for output, value in zip(buffers[-4:-1], results, strict=True):
                (output + channel).store(value)

    return [Stage((parts, count), accumulate), Stage((blocks(count, 256),), total)], 4 * count * parts

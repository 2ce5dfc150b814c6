"""Convolution in which each filter reads one channel of its own, and its gradients.

`y[p, c] = Σ w[c, tap] · x[pixel under that tap of p, c]`

A row is cut into strips of a few pixels, within which each value is loaded once for all the taps that use it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from timl_jax._windows import Slide
from timl_jax.kernels._conv._chain import ConvChain, Operands, PackedKernel
from timl_jax.kernels._conv._convolution import Convolution
from timl_jax.kernels._kernel import LINE, Kernel, Span, Stage, Target, blocks, round_up
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, unravel
from timl_jax.kernels._pixels import Channels, Sums, item_pixels, over, under

# The code grows with the square of a window's width, and with the stride.
WIDEST_DEPTHWISE = 32
# The vectors of sums that a strip keeps in registers.
_SUMS = 10


class _Link(NamedTuple):
    """A tap between a column that is read and one of a strip's own, both counted from where the strip starts."""

    read: int
    own: int
    tap: int


class _Strips(NamedTuple):
    """Strips of `width` columns of `y` or, if `backward`, of `x`."""

    slide: Slide
    width: int
    backward: bool

    @property
    def step(self) -> int:
        """The columns that are read from one strip's start to the next's."""
        return self.width // self.slide.stride if self.backward else self.width * self.slide.stride

    def each(self, code: Code) -> Iterator[tuple[Index, Index, int, list[_Link]]]:
        """Loop over them: the first column of its own and that is read, its width, and its links on the image."""
        slide, own_taps = self.slide, itertools.product(range(self.width), range(self.slide.window))
        if self.backward:
            size, other = slide.size, slide.count
            places = ((own + slide.before - tap * slide.dilation, own, tap) for own, tap in own_taps)
            links = [_Link(place // slide.stride, own, tap) for place, own, tap in places if place % slide.stride == 0]
        else:
            size, other = slide.count, slide.size
            links = [_Link(own * slide.stride - slide.before + tap * slide.dilation, own, tap) for own, tap in own_taps]
        links, step = sorted(links), self.step
        numbers, (reads, owns, _) = np.arange(blocks(size, self.width))[:, None], np.reshape(links, (-1, 3)).T
        widths = np.minimum(size - numbers * self.width, self.width)
        used = (owns < widths) & (numbers * step + reads >= 0) & (numbers * step + reads < other)
        # Neighbours that are alike share their code.
        changes = np.flatnonzero(np.diff(np.hstack([used, widths]), axis=0).any(1)) + 1
        for first, stop in itertools.pairwise([0, *changes.tolist(), len(used)]):
            for strip in code.range(first, stop):
                yield strip * self.width, strip * step, int(widths[first, 0]), [*itertools.compress(links, used[first])]


def depthwise_fits(convolution: Convolution) -> bool:
    """Tell whether a convolution has as many groups as channels and filters, and windows that are not too wide."""
    cols = convolution.windows.cols
    return (
        convolution.channels == convolution.filters == convolution.groups
        and max(cols.window, cols.stride) <= WIDEST_DEPTHWISE
    )


def depthwise_kernel(convolution: Convolution, target: Target) -> Kernel:
    """Give the kernel for a convolution that `depthwise_fits`."""
    channels, strips, cycles = _cut(convolution, target)
    stages, shared = (_weight_gradient if convolution.result == "w" else _weighted_sum)(convolution, channels, strips)
    return Kernel(f"depthwise_{convolution.result}", *convolution.buffers, stages, cycles, shared)


def packed_depthwise(chain: ConvChain, target: Target) -> PackedKernel:
    """Give the kernel for a chain with no gate and no pooling."""
    convolution = chain.convolution
    channels, strips, cycles = _cut(convolution, target)

    def body(code: Code, item: Index, scratch: Pointer, arrays: Operands) -> None:
        for place, block, sums in _sums(convolution, channels, strips, item, arrays.x, arrays.weights, arrays.y):
            residuals = channels.load(arrays.residual + place, block) if arrays.residual else [None] * len(sums)
            finished = map(chain.finished, sums, channels.load(arrays.offset, block), residuals, strict=True)
            channels.store(arrays.y + place, block, list(finished))

    stages, floats = [Stage((_items(convolution)[0],), body)], math.prod(convolution.shapes["w"])
    return PackedKernel(
        chain, chain.kernel("depthwise", stages, cycles), floats, lambda w: w.reshape(len(w), -1).T.ravel()
    )


def _cut(convolution: Convolution, target: Target) -> tuple[Channels, _Strips, float]:
    """Choose the blocks of channels and the strips, and estimate the cycles."""
    cols, area, backward = convolution.windows.cols, math.prod(convolution.windows.window), convolution.result == "x"
    channels = Channels(convolution.channels, target.lanes, 2 if cols.window <= 3 else 1)
    size, most = cols.size if backward else cols.count, _SUMS // len(channels.offsets)
    strips = _Strips(cols, round_up(blocks(size, blocks(size, most)), cols.stride if backward else 1), backward)
    return channels, strips, math.prod(convolution.shapes["y"]) * area / channels.width


def _pixel(images: Pointer, shape: tuple[int, ...], image: Index, row: Index, col: Index) -> Pointer:
    return images + ((image * shape[1] + row) * shape[2] + col) * shape[3]


def _loader(channels: Channels, row: Pointer, block: Index) -> Callable[[int], list[Value]]:
    """Give a function that loads a block of the pixel at some column, the first time that it is asked for."""
    return functools.cache(lambda col: channels.load(row + col * channels.count, block))


def _prefetch(channels: Channels, pixels: Pointer, columns: int, block: Index) -> None:
    """Ask for a block's share of some pixels, in the order of memory. Strips are read in one that hardware misses."""
    first = pixels + block * (columns * channels.size)
    for offset in range(0, columns * channels.size, LINE):
        (first + offset).prefetch()


def _new_rows(rows: Slide, row: Index, backward: bool) -> list[Index]:
    """Give the rows that the next row of the result reads, and this one does not."""
    if backward:
        return [(row + rows.before) // rows.stride + 1]
    return [
        row * rows.stride + (rows.span - rows.before + n) for n in range(max(rows.stride - rows.span, 0), rows.stride)
    ]


def _items(convolution: Convolution) -> tuple[int, int]:
    """Count the items that make an image's result, and the rows of each."""
    batch, height, width, count = convolution.shapes[convolution.result]
    step = item_pixels(count * width)
    return blocks(batch * height, step), step


def _sums(
    convolution: Convolution,
    channels: Channels,
    strips: _Strips,
    item: Index,
    images: Pointer,
    weights: Pointer,
    output: Pointer,
) -> Iterator[tuple[Index, Index, list[Value]]]:
    """Loop over an item's results: a pixel's place in the output, a block, and its sums. Weights are (tap, channel)."""
    (rows, cols), forward, count = convolution.windows, convolution.result == "y", channels.count
    code, (batch, height, width, _) = images.address.code, convolution.shapes[convolution.result]
    for line in code.range(*Span.of(item, _items(convolution)[1], batch * height)):
        image, row = unravel(line, batch, height)
        pixel = functools.partial(_pixel, images, convolution.shapes["x" if forward else "y"], image)
        for own, read, columns, links in strips.each(code):
            for block in code.range(channels.blocks):
                totals = [[Variable(code.zeros()) for _ in channels.offsets] for _ in range(columns)]
                for source in _new_rows(rows, row, strips.backward):
                    _prefetch(channels, pixel(source, read), strips.step, block)
                _prefetch(channels, output + ((line + 1) * width + own) * count, columns, block)
                for tap, source in (under if forward else over)(code, rows, row):
                    xs = _loader(channels, pixel(source, read), block)
                    ws = _loader(channels, weights + tap * (cols.window * count), block)
                    for link in links:
                        for total, x, w in zip(totals[link.own], xs(link.read), ws(link.tap), strict=True):
                            total.add(x * w)
                for col, sums in enumerate(totals):
                    yield (line * width + own + col) * count, block, [total.get() for total in sums]


def _weighted_sum(convolution: Convolution, channels: Channels, strips: _Strips) -> tuple[list[Stage], int]:
    forward, area, count = convolution.result == "y", math.prod(convolution.windows.window), channels.count

    def pack(code: Code, block: Index, scratch: Pointer, *buffers: Pointer) -> None:
        first = buffers[1 if forward else 0] + channels.start(block) * area
        for tap in code.range(area):
            vectors = [(first + tap + offset * area).gather(area, channels.width) for offset in channels.offsets]
            channels.store(buffers[3] + tap * count, block, vectors)

    def convolve(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        images, output, weights = buffers[0 if forward else 1], *buffers[2:]
        for place, block, sums in _sums(convolution, channels, strips, item, images, weights, output):
            channels.store(output + place, block, sums)

    return [Stage((channels.blocks,), pack), Stage((_items(convolution)[0],), convolve)], area * count


def _weight_gradient(convolution: Convolution, channels: Channels, strips: _Strips) -> tuple[list[Stage], int]:
    (rows, cols), batch, count = convolution.windows, convolution.batch, channels.count
    sums = Sums(channels, area := rows.window * cols.window, batch * rows.count * cols.count)

    def accumulate(
        code: Code, part: Index, scratch: Pointer, x: Pointer, y: Pointer, w: Pointer, shared: Pointer
    ) -> None:
        # A part takes the rows that start in it.
        for line in code.range(*((end + (cols.count - 1)) // cols.count for end in sums.begin(shared, part))):
            image, row = unravel(line, batch, rows.count)
            pixel = functools.partial(_pixel, x, convolution.shapes["x"], image)
            for block in code.range(channels.blocks):
                for tap, source in under(code, rows, row):
                    totals = [[Variable(code.zeros()) for _ in channels.offsets] for _ in range(cols.window)]
                    for own, read, _, links in strips.each(code):
                        xs = _loader(channels, pixel(source, read), block)
                        gs = _loader(channels, y + (line * cols.count + own) * count, block)
                        with code.when(code.index(tap).equals(rows.window // 2)):
                            _prefetch(channels, y + ((line + 1) * cols.count + own) * count, strips.width, block)
                            for ahead in _new_rows(rows, row, backward=False):
                                _prefetch(channels, pixel(ahead, read), strips.step, block)
                        for link in links:
                            for total, a, g in zip(totals[link.tap], xs(link.read), gs(link.own), strict=True):
                                total.add(a * g)
                    for col, vectors in enumerate(totals):
                        sums.add(shared, part, tap * cols.window + col, block, [each.get() for each in vectors])

    def total(code: Code, block: Index, scratch: Pointer, x: Pointer, y: Pointer, w: Pointer, shared: Pointer) -> None:
        for tap in code.range(area):
            for offset, vector in zip(channels.offsets, sums.total(shared, tap, block), strict=True):
                (w + (channels.start(block) + offset) * area + tap).scatter(
                    vector.astype("float"), area, channels.width
                )

    return [Stage((sums.parts,), accumulate), Stage((channels.blocks,), total)], sums.floats

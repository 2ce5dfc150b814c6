"""Loops over NHWC images that treat each channel alone: over pixels, blocks of channels, and windows."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from timl_jax._windows import Slide, Windows
from timl_jax.kernels._kernel import ITEM_FLOATS, Span, blocks, round_up
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, least, most, unravel


@dataclasses.dataclass(frozen=True)
class Channels:
    """`count` channels, in equal blocks of at most `limit` vectors. Blocks and vectors overlap to fit."""

    count: int
    lanes: int
    limit: int = 4

    @property
    def blocks(self) -> int:
        """The number of blocks."""
        return blocks(self.count, self.limit * self.lanes)

    @property
    def size(self) -> int:
        """The channels in a block."""
        return min(round_up(blocks(self.count, self.blocks), self.lanes), self.count)

    @property
    def width(self) -> int:
        """The lanes that a vector uses."""
        return min(self.count, self.lanes)

    @property
    def offsets(self) -> list[int]:
        """Where each vector starts within a block."""
        return [min(start, self.size - self.width) for start in range(0, self.size, self.lanes)]

    def start(self, block: Index) -> Index:
        """Give a block's first channel."""
        return least(block * self.size, self.count - self.size) if self.count % self.size else block * self.size

    def load(self, pixel: Pointer, block: Index) -> list[Value]:
        """Load a block of a pixel."""
        first = pixel + self.start(block)
        return [(first + offset).load(self.width) for offset in self.offsets]

    def store(self, pixel: Pointer, block: Index, vectors: Sequence[Value]) -> None:
        """Store a block of a pixel."""
        first = pixel + self.start(block)
        for offset, vector in zip(self.offsets, vectors, strict=True):
            (first + offset).store(vector, self.width)


class Sums(NamedTuple):
    """`rows` sums for each channel, over `pixels` pixels. Each part of the pixels has its own, in shared scratch.

    The parts depend on the shapes alone and are added in order, so the bits do not depend on the threads.
    """

    channels: Channels
    rows: int
    pixels: int
    element: str = "float"

    @property
    def part_pixels(self) -> int:
        """The pixels in a part: enough that its sums are small beside it, and few enough to add accurately."""
        floats = self.rows * self._floats_each
        large = max(min(64 * floats, self.pixels // 8), 8 * floats, ITEM_FLOATS // 4 // self.channels.count)
        return max(large, min(self.pixels // 64, 512))

    @property
    def parts(self) -> int:
        """The number of parts."""
        return blocks(self.pixels, self.part_pixels)

    @property
    def floats(self) -> int:
        """The size of the scratch."""
        return self.parts * self._stride * self._floats_each

    def begin(self, shared: Pointer, part: Index) -> Span:
        """Clear a part's sums, and give its pixels."""
        code, first = shared.address.code, self._at(shared, part, 0, 0)
        for vector in code.range(self._stride // code.lanes):
            (first + vector * code.lanes).store(code.zeros(self.element))
        return Span.of(part, self.part_pixels, self.pixels)

    def add(self, shared: Pointer, part: Index, row: Index, block: Index, vectors: Sequence[Value]) -> None:
        """Add to a part's sums for a block of channels."""
        first = self._at(shared, part, row, block)
        for number, vector in enumerate(vectors):
            place = first + number * self.channels.lanes
            place.store(place.load() + vector)

    def total(self, shared: Pointer, row: Index, block: Index) -> list[Value]:
        """Add up all the parts, in float64."""
        code = shared.address.code
        totals = [Variable(code.zeros("double")) for _ in self.channels.offsets]
        for part in code.range(self.parts):
            for number, total in enumerate(totals):
                total.add((self._at(shared, part, row, block) + number * code.lanes).load().astype("double"))
        return [total.get() for total in totals]

    @property
    def _floats_each(self) -> int:
        return 2 if self.element == "double" else 1

    @property
    def _block_stride(self) -> int:
        return len(self.channels.offsets) * self.channels.lanes

    @property
    def _stride(self) -> int:
        # The gap keeps threads off each other's cache lines.
        return round_up(self.rows * self.channels.blocks * self._block_stride, 32) + 32

    def _at(self, shared: Pointer, part: Index, row: Index, block: Index) -> Pointer:
        return shared.of(self.element) + part * self._stride + (row * self.channels.blocks + block) * self._block_stride


def item_pixels(channels: int) -> int:
    """Give the pixels in an item of a kernel that sums nothing."""
    return max(ITEM_FLOATS // channels, 1)


class Tap(NamedTuple):
    """A link between a pixel and a window: its place in the window, and the other end, by flat index and position."""

    number: Index
    pixel: Index
    row: Index
    col: Index


def taps(code: Code, windows: Windows, batch: int, output: Index) -> Iterator[Tap]:
    """Loop over the input pixels that an output pixel's window has on the image, from the last to the first."""
    (rows, cols), (image, out_row, out_col) = windows, unravel(output, batch, *windows.out)
    for i, row in under(code, rows, out_row):
        for j, col in under(code, cols, out_col):
            yield Tap(i * cols.window + j, (image * rows.size + row) * cols.size + col, row, col)


def reading_taps(code: Code, windows: Windows, batch: int, pixel: Index) -> Iterator[Tap]:
    """Loop over the output pixels whose windows hold an input pixel."""
    (rows, cols), (image, row, col) = windows, unravel(pixel, batch, *windows.size)
    for i, out_row in over(code, rows, row):
        for j, out_col in over(code, cols, col):
            yield Tap(i * cols.window + j, (image * rows.count + out_row) * cols.count + out_col, out_row, out_col)


def under(code: Code, slide: Slide, window: Index) -> Iterator[tuple[Index, Index]]:
    """Loop over a window's (tap, pixel) along one axis, from the last on the image to the first."""
    start, spare = window * slide.stride - slide.before, slide.dilation - 1
    if slide.window <= 3:
        for tap in reversed(range(slide.window)):
            position = code.index(start + tap * slide.dilation)
            with contextlib.nullcontext() if slide.inside[tap].all() else code.when(position.within(slide.size)):
                yield tap, position
        return
    first = (most(0 - start, 0) + spare) // slide.dilation
    stop = least((most(slide.size - start, 0) + spare) // slide.dilation, slide.window)
    for back in code.range(stop - first):
        yield stop - 1 - back, start + (stop - 1 - back) * slide.dilation


def over(code: Code, slide: Slide, pixel: Index) -> Iterator[tuple[Index, Index]]:
    """Loop over the (tap, window) that read a pixel along one axis."""
    place = code.index(pixel + slide.before)
    if slide.dilation > 1:
        for tap in code.range(slide.window):
            start = place - tap * slide.dilation
            with code.when(start.within(slide.count * slide.stride) & (start % slide.stride).equals(0)):
                yield tap, start // slide.stride
        return
    last, phase, depth = place // slide.stride, place % slide.stride, blocks(slide.window, slide.stride)
    for back in code.range(depth, unroll=3):
        with code.when((last - back).within(slide.count) & (phase + back * slide.stride < slide.window)):
            yield phase + back * slide.stride, last - back

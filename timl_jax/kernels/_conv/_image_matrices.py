"""NHWC images as matrices of (tile, channel): one for each point of a tile, and each group."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from timl_jax.kernels._conv._slots import Block, Slots, by_run
from timl_jax.kernels._conv._tiling import Reach
from timl_jax.kernels._conv._toom_cook import multiply_by
from timl_jax.kernels._kernel import Span, vector_start
from timl_jax.kernels._language import Code, Index, Pointer, Type, Value, unravel

_PIXELS_AHEAD = 6


class Tile(NamedTuple):
    """A vector of channels of a tile.

    Attributes:
        top: the row of its first pixel, which may be off the image. `left` is the column.
        start: its first channel within the group.
        corner: the floats from the start of the array to that channel of that pixel.
        point: from a point's row and column to its address in the block.
    """

    image: Index
    top: Value
    left: Value
    start: Index
    corner: Index
    point: Callable[[Index, Index], Pointer]

    def write_point(self, p: Index, q: Index, value: Value) -> None:
        """Store one of its points."""
        self.point(p, q).store(value)


@dataclasses.dataclass(frozen=True)
class ImageMatrices:
    """A batch of images, cut into tiles.

    Attributes:
        channels: those of one group.
        down: the matrix from a tile's rows to its points. `across` is that for its columns.
        gapless: whether a block's columns count values, as on the left of a product, or else vectors.
    """

    batch: int
    groups: int
    channels: int
    rows: Reach
    cols: Reach
    down: np.ndarray
    across: np.ndarray
    lanes: int
    gapless: bool

    @property
    def tiles(self) -> Slots:
        """The matrices' rows."""
        return Slots(self.batch * self.rows.count * self.cols.count, 1, self.lanes)

    @functools.cached_property
    def slots(self) -> Slots:
        """The matrices' columns: a run of channels for each entry. Neighbours share a run if that saves vectors."""
        down, across = len(self.rows.starts), len(self.cols.starts)
        apart = Slots(down * across, self.channels, self.lanes)
        joined = Slots(down, across * self.channels, self.lanes)
        adjacent = self.gapless and self.groups == 1 and set(np.diff(self.cols.starts)) == {1}
        return joined if adjacent and joined.vectors < apart.vectors else apart

    def encode(self, code: Code, array: Pointer, group: Index, rows: Span, cols: Span, block: Block) -> None:
        """Transform some tiles into a block. Pixels off the image are zero."""
        (zeros := code.local(Type("float", self.lanes))).store(code.zeros())
        for tile in self.each_tile(code, group, rows, cols, block):
            if self.slots.length == self.channels:
                read: Callable[[Index, int], Value] = functools.partial(self.read, array, tile, zeros)
            else:
                read = self._joined_pixels(array + tile.corner, tile.top, tile.left * self.channels + tile.start, zeros)
            if self.down.size == self.across.size == 1:  # a block takes a piece of each pixel, which hardware misses
                (array + tile.corner + _PIXELS_AHEAD * self.groups * self.channels).prefetch()
            multiply_by(code, self.down, self.across, read, tile.write_point)

    def decode(self, code: Code, array: Pointer, group: Index, rows: Span, cols: Span, block: Block) -> None:
        """Transform a block back into tiles, by the adjoint of `encode`. Pixels off the image are dropped."""
        spare = code.local(Type("float", self.lanes))
        for tile in self.each_tile(code, group, rows, cols, block):
            self.decode_tile(tile, functools.partial(self.write, array, tile, spare))

    def decode_tile(self, tile: Tile, write: Callable[[int, Index, Value], None]) -> None:
        """Give `write` each pixel of a tile, with its row and its column there."""
        multiply_by(tile.top.code, self.down.T, self.across.T, lambda p, q: tile.point(p, q).load(), write)

    def read(self, array: Pointer, tile: Tile, elsewhere: Pointer, i: Index, j: Index) -> Value:
        """Load a pixel of a tile, or from `elsewhere` if it is off the image."""
        return self._pixel(array, tile, elsewhere, i, j).load(self.slots.width)

    def write(self, array: Pointer, tile: Tile, elsewhere: Pointer, i: Index, j: Index, value: Value) -> None:
        """Store a pixel of a tile, or `elsewhere` if it is off the image."""
        self._pixel(array, tile, elsewhere, i, j).store(value, self.slots.width)

    def each_tile(self, code: Code, group: Index, tiles: Span, span: Span, block: Block) -> Iterator[Tile]:
        """Loop over each vector of channels of each tile in a block."""
        rows, cols, slots, pixel = self.rows, self.cols, self.slots, self.groups * self.channels
        first_value, unroll = slots.values(span).start, 4 if self.down.size == self.across.size == 1 else 1

        def point(first: Pointer, p: Index, q: Index) -> Pointer:
            return first + q * block.stride + p * (len(self.across) * block.stride)

        for tile in code.range(*tiles):
            image, tile_row, tile_col = unravel(tile, self.batch, rows.count, cols.count)
            origin = image * (rows.size * cols.size * pixel) + group * self.channels
            for run, vector in by_run(code, span, slots.runs, slots.per_run, unroll):
                row_entry, col_entry = unravel(run, len(rows.starts), slots.runs // len(rows.starts))
                top = code.index(rows.origin(tile_row) + code.lookup(rows.starts, row_entry))
                left = code.index(cols.origin(tile_col) + code.lookup(cols.starts, col_entry))
                start = vector_start(vector, slots.length, self.lanes)
                if self.gapless:  # a vector may stick out into the block's margin, or where the next run will be
                    column = run * slots.length + start - first_value
                else:
                    column = run * slots.per_run + vector - span.start
                first = block.at(tile - tiles.start, column)
                corner = origin + (top * cols.size + left) * pixel + start
                yield Tile(image, top, left, start, corner, functools.partial(point, first))

    def _pixel(self, array: Pointer, tile: Tile, elsewhere: Pointer, i: Index, j: Index) -> Pointer:
        row, col = i * self.rows.spacing, j * self.cols.spacing
        down = self._inside(self.rows, self.down, tile.top + row)
        across = self._inside(self.cols, self.across, tile.left + col)
        return self._moved(array + tile.corner, row, col).where(down & across, elsewhere)

    def _joined_pixels(self, corner: Pointer, top: Value, first: Value, zeros: Pointer) -> Callable[..., Value]:
        """Read vectors that span several pixels, of which only some may be on the image."""
        step, size = self.cols.spacing * self.channels, self.cols.size * self.channels
        masks = [top.code.lanes_within(first + j * step, size) for j in range(self.across.shape[1])]

        def read(i: Index, j: int) -> Value:
            row = i * self.rows.spacing
            inside = self._inside(self.rows, self.down, top + row)
            return self._moved(corner, row, j * self.cols.spacing).where(inside, zeros).load_where(masks[j])

        return read

    def _moved(self, corner: Pointer, row: Index, col: Index) -> Pointer:
        pixel = self.groups * self.channels
        return corner + row * (self.cols.size * pixel) + col * pixel

    @staticmethod
    def _inside(reach: Reach, matrix: np.ndarray, position: Value) -> Value:
        last = max(reach.starts) + reach.origin(reach.count - 1) + (matrix.shape[1] - 1) * reach.spacing
        if min(reach.starts) >= 0 and last < reach.size:
            return position.code.constant(1, Type("i1"))
        return position.within(reach.size)

"""A chain by plain sums, which read the image where it lies and stay in registers until they are finished.

A tile is a few pixels by a panel of filters. An item is a band of tiles, and some panels. It copies its part of the
image only to pad it. A gate multiplies the weights as they are loaded, and so goes only with windows of one pixel.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from timl_jax._windows import Slide
from timl_jax.kernels._conv import _planning
from timl_jax.kernels._conv._chain import ConvChain, Operands, PackedKernel
from timl_jax.kernels._conv._product import ask_ahead
from timl_jax.kernels._kernel import Span, Stage, Target, blocks
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, least

# In floats: what a band may read and write, the most that it may copy, and the weights that are worth asking for.
_BAND, _MOST_COPIED, _MANY_WEIGHTS = 2**16, 2**18, 2**14
# Rows that lie a multiple of this many floats apart compete for one set of the cache, which has room for so many.
_PAGE, _WAYS = 1024, 8
# The most pixels and vectors in a tile, the items that let threads share well, and the most taps that are written out.
_TALLEST, _WIDEST, _ITEMS, _UNROLLED = 14, 8, 8, 7


class _Side(NamedTuple):
    """The windows along an axis, in tiles of `tile` and bands of `band` tiles. The last of each overlaps to fit."""

    slide: Slide
    tile: int
    band: int

    @property
    def tiles(self) -> int:
        return blocks(self.slide.count, self.tile)

    @property
    def bands(self) -> int:
        return blocks(self.tiles, self.band)

    @property
    def windows(self) -> int:
        """Those in a band."""
        return min(self.band * self.tile, self.slide.count)

    @property
    def reach(self) -> int:
        """The pixels that a band reads."""
        return (self.windows - 1) * self.slide.stride + self.slide.span

    def origin(self, band: Index) -> Index:
        """Give a band's first window."""
        return least(band * self.windows, self.slide.count - self.windows)

    def each(self, code: Code, band: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over a band's tiles: the number of each there, and its first window."""
        span = Span.of(band, self.band, self.tiles)
        for tile in code.range(*span):
            yield tile - span.start, least(tile * self.tile, self.slide.count - self.tile)


@dataclasses.dataclass(frozen=True)
class _Blocking:
    """A chain's `images`, cut along the rows and the columns. A panel is `wide` vectors of filters."""

    chain: ConvChain
    images: int
    rows: _Side
    cols: _Side
    wide: int
    lanes: int

    @property
    def channels(self) -> int:
        return self.chain.convolution.channels

    @property
    def filters(self) -> int:
        return self.chain.convolution.filters

    @functools.cached_property
    def depth(self) -> int:
        return self.channels * self.rows.slide.window * self.cols.slide.window

    @functools.cached_property
    def panels(self) -> int:
        return blocks(self.filters, self.wide * self.lanes)

    @functools.cached_property
    def weights(self) -> int:
        """The packed floats."""
        return self.panels * self.depth * self.wide * self.lanes

    @functools.cached_property
    def copied(self) -> int:
        """The floats that an item copies."""
        pads = any(max(side.slide.before, side.slide.overhang) > 0 for side in (self.rows, self.cols))
        return self.rows.reach * self.cols.reach * self.channels if pads else 0

    @functools.cached_property
    def bands(self) -> int:
        return self.images * self.rows.bands * self.cols.bands

    @property
    def item_panels(self) -> int:
        """The panels of an item: all, unless the bands alone are too few to share out."""
        return blocks(self.panels, blocks(_ITEMS, self.bands) if self.bands < _ITEMS // 2 or self.bands % 2 else 1)

    @functools.cached_property
    def grid(self) -> tuple[int, int, int, int]:
        return self.images, self.rows.bands, self.cols.bands, blocks(self.panels, self.item_panels)

    def strides(self, height: int, width: int) -> tuple[int, int, int]:
        """Give the floats from row to row, column to column and channel to channel, in an image of this size."""
        return (width, 1, height * width) if self.chain.planar else (width * self.channels, self.channels, 1)

    def cycles(self) -> float:
        """Estimate the time on one core, with the weights of `_planning`."""
        cost, tall, items = _planning.CYCLES, self.rows.tile * self.cols.tile, math.prod(self.grid)
        tiles = self.images * self.rows.tiles * self.cols.tiles * self.panels
        slots = _planning.issue_slots(tall + self.chain.gated, self.wide) * (
            2 if tall >= _WAYS and self.channels % _PAGE == 0 else 1
        )
        panel = self.depth * self.wide * self.lanes
        products = tiles * (self.depth * slots * cost["multiply-adds"] + 4 * cost["register blocks"] + tall * self.wide)
        rereads = tiles * panel * _planning.overflow(panel, _planning.NEAR)
        rereads += (self.bands - 1) * self.weights * _planning.overflow(self.weights, _planning.NEAR)
        copies = items * self.copied / self.lanes * cost["pixels copied"] / 2
        idle = products * (1 if items % 2 else 0.5) / items * cost["idle"] / 2
        return float(products + idle + copies + self.weights * cost["packed reads"] + rereads * cost["shared reads"])


def packed_direct(chain: ConvChain, target: Target) -> PackedKernel | None:
    """Give the kernel for a chain that has one group and a `patch`, unless its windows are too large to copy."""
    plans = [plan for plan in _plans(chain, target) if plan.copied <= _MOST_COPIED]
    if not plans:
        return None
    plan = min(plans, key=_Blocking.cycles)
    stages = [Stage(plan.grid, functools.partial(_item, plan))]
    kernel = chain.kernel("direct", stages, plan.cycles(), private=plan.copied + target.lanes)
    return PackedKernel(chain, kernel, plan.weights, functools.partial(_arranged, plan))


def _plans(chain: ConvChain, target: Target) -> Iterator[_Blocking]:
    convolution, patch = chain.convolution, chain.patch
    assert patch
    images, (rows, cols) = convolution.batch, convolution.windows
    if chain.pool:
        rows, cols = (
            dataclasses.replace(s, count=n * k) for s, n, k in zip((rows, cols), chain.out, patch, strict=True)
        )
    elif rows == Slide.over_each(rows.size) and cols == Slide.over_each(cols.size):
        # Single pixels are all alike, so they make one long row: of each image, or of the batch.
        joined = 1 if chain.gated or chain.planar else images
        images, rows, cols = images // joined, Slide.over_each(1), Slide.over_each(joined * rows.size * cols.size)
    floats = convolution.channels * rows.stride * cols.stride + min(convolution.filters, 4 * target.lanes)
    vectors = blocks(convolution.filters, target.lanes)
    for across in range(patch[1], min(cols.count, _TALLEST // patch[0]) + 1, patch[1]):
        widest = min((target.registers - 1) // (patch[0] * across + 1), _WIDEST, vectors)
        sides = set()
        for pixels in (_BAND // floats // share for share in (1, 2, 4, 16)):
            side = _evened(cols, across, pixels // patch[0])
            if (pair := (_evened(rows, patch[0], pixels // side.windows), side)) not in sides:
                sides.add(pair)
                yield from (
                    _Blocking(chain, images, *pair, wide, target.lanes) for wide in range(widest, widest // 2, -1)
                )


def _evened(slide: Slide, tile: int, windows: int) -> _Side:
    """Cut an axis into equal bands of at most about so many windows."""
    tiles = blocks(slide.count, tile)
    return _Side(slide, tile, blocks(tiles, blocks(tiles, max(windows // tile, 1))))


def _arranged(plan: _Blocking, weights: np.ndarray) -> np.ndarray:
    """Lay weights out as (panel, depth, filter of the panel), with the depth in the order of the image's memory."""
    starts = np.minimum(np.arange(plan.panels * plan.wide) * plan.lanes, max(plan.filters - plan.lanes, 0))
    filters = np.minimum(starts[:, None] + np.arange(plan.lanes), plan.filters - 1).reshape(plan.panels, -1)
    return weights[filters].transpose((0, 2, 3, 4, 1) if plan.chain.planar else (0, 3, 4, 2, 1)).ravel()


def _item(
    plan: _Blocking,
    code: Code,
    image: Index,
    down: Index,
    across: Index,
    part: Index,
    scratch: Pointer,
    arrays: Operands,
) -> None:
    rows, cols = plan.rows, plan.cols
    source = arrays.x + image * (rows.slide.size * cols.slide.size * plan.channels)
    corner = (rows.origin(down), cols.origin(across)) if plan.copied else (0, 0)
    strides = plan.strides(rows.slide.size, cols.slide.size)
    if plan.copied:
        _copy(plan, source, *corner, scratch)
        source, strides = scratch, plan.strides(rows.reach, cols.reach)
    steps = strides[0] * rows.slide.stride, strides[1] * cols.slide.stride
    places = list(itertools.product(range(rows.tile), range(cols.tile)))
    gate = arrays.gate and arrays.gate + image * plan.channels
    for panel in code.range(*Span.of(part, plan.item_panels, plan.panels)):
        weights = arrays.weights + panel * (plan.weights // plan.panels)
        for i, top in rows.each(code, down):
            for j, left in cols.each(code, across):
                first = source + ((top - corner[0]) * steps[0] + (left - corner[1]) * steps[1])
                offsets = [row * steps[0] + col * steps[1] for row, col in places]
                sums = _multiply(plan, first, offsets, strides, weights, gate, i * cols.band + j)
                _finish(plan, dict(zip(places, sums, strict=True)), arrays, (image, top, left), panel)


def _copy(plan: _Blocking, image: Pointer, top: Index, left: Index, to: Pointer) -> None:
    """Copy what the band at a window reads, with zeros off the image."""
    code, (rows, cols), lanes = to.address.code, (plan.rows.slide, plan.cols.slide), plan.lanes
    planes, pixel = (plan.channels, 1) if plan.chain.planar else (1, plan.channels)
    length, start = plan.cols.reach * pixel, (left * cols.stride - cols.before) * pixel
    for plane in code.range(planes):
        for line in code.range(plan.rows.reach):
            row = code.index(top * rows.stride - rows.before + line)
            size = row.within(rows.size).pick(cols.size * pixel, 0).astype("i32").splat()
            source = image + ((plane * rows.size + row) * (cols.size * pixel) + start)
            places = Variable(code.index(start).astype("i32").splat() + code.integers(range(lanes)))
            for vector in code.range(blocks(length, lanes)):  # the last sticks out, to where the next line will be
                value = (source + vector * lanes).load_where(places.get().within(size))
                (to + ((plane * plan.rows.reach + line) * length + vector * lanes)).store(value)
                places.add(lanes)


def _multiply(
    plan: _Blocking,
    first: Pointer,
    pixels: Sequence[int],
    strides: Sequence[int],
    weights: Pointer,
    gate: Pointer | None,
    turn: Index,
) -> list[list[Value]]:
    """Give the sums of some pixels' windows for a panel. This tile has a `turn` among those of its band."""
    code, panel = first.address.code, plan.wide * plan.lanes
    slides = plan.rows.slide, plan.cols.slide
    axes = [(slide.window, stride * slide.dilation) for slide, stride in zip(slides, strides, strict=False)]
    axes.insert(0 if plan.chain.planar else 2, (plan.channels, strides[2]))
    totals = [[Variable(code.zeros()) for _ in range(plan.wide)] for _ in pixels]
    for step, offset in _taps(code, axes):
        if plan.weights >= _MANY_WEIGHTS:
            ask_ahead(weights + plan.depth * panel, turn * plan.depth + step, panel, plan.rows.band * plan.cols.band)
        vectors = [(weights + step * panel + n * plan.lanes).load() for n in range(plan.wide)]
        if gate:
            vectors = [vector * (gate + step).scalar().splat() for vector in vectors]
        for pixel, own in zip(pixels, totals, strict=True):
            factor = (first + offset + pixel).scalar().splat()
            for total, vector in zip(own, vectors, strict=True):
                total.add(factor * vector)
    return [[total.get() for total in own] for own in totals]


def _taps(code: Code, axes: Sequence[tuple[int, int]]) -> Iterator[tuple[Index, Index]]:
    """Loop over nested (count, stride) axes: the number of the round, and its offset."""
    *outer, (count, stride) = axes
    while outer and (outer[-1][0] == 1 or outer[-1][1] == count * stride):
        count *= outer.pop()[0]
    for number, offset in _taps(code, outer) if outer else [(0, 0)]:
        for n in code.range(count, unroll=_UNROLLED):
            yield number * count + n, offset + n * stride


def _finish(
    plan: _Blocking, sums: dict[tuple[int, int], list[Value]], arrays: Operands, corner: Sequence[Index], panel: Index
) -> None:
    """Take a tile's sums, by their row and column in it, through the rest of the chain."""
    chain, filters, width, (image, top, left) = plan.chain, plan.filters, min(plan.filters, plan.lanes), corner
    (down, across), rows, cols = chain.patch or (1, 1), plan.rows.slide.count, plan.cols.slide.count
    height, length = chain.convolution.windows.out if chain.pool else (rows, cols)
    whole = ((image * height + top) * length + left) * filters
    pooled = ((image * (rows // down) + top // down) * (cols // across) + left // across) * filters
    for n in range(plan.wide):
        start = (panel * plan.wide + n) * plan.lanes
        start = least(start, filters - width) if filters % (plan.wide * plan.lanes) else start
        offset = (arrays.offset + start).load(width)
        for col in range(0, plan.cols.tile, across):
            values = []
            for i, j in itertools.product(range(down), range(col, col + across)):
                place = whole + start + (i * length + j) * filters
                residual = (arrays.residual + place).load(width) if arrays.residual else None
                values.append(chain.finished(sums[i, j][n], offset, residual))
            (arrays.y + pooled + start + col // across * filters).store(chain.pooled(values), width)

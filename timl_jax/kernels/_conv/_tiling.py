"""A convolution along one axis, forward or backward, as dense filters of stride one over tiles.

A tile reads a few evenly spaced pixels from each of several starts, which then count as more input channels. It
writes in the same way, to what count as more output channels. So a stride or a long window becomes
channels, and what is left suits Winograd's method. Tiles of one pixel, with a start for each tap, are im2col.
"""

import dataclasses

import numpy as np

from timl_jax._windows import Slide
from timl_jax.kernels._conv import _toom_cook
from timl_jax.kernels._kernel import blocks
from timl_jax.kernels._language import Index, unravel


@dataclasses.dataclass(frozen=True)
class Reach:
    """The pixels of `count` tiles on an axis of `size`: `origin(tile) + starts[entry] + pixel · spacing`.

    Under a dilation, `woven` tiles in a row lie in each other's gaps.
    """

    size: int
    count: int
    starts: tuple[int, ...]
    step: int
    spacing: int
    woven: int

    def origin(self, tile: Index) -> Index:
        """Give the pixel that a tile's entries are counted from."""
        group, place = unravel(tile, self.count // self.woven, self.woven)
        return group * (self.step * self.spacing) + place


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """The tiles that are read and written, and for each (input entry, output entry, place) a tap or -1."""

    inputs: Reach
    outputs: Reach
    taps: np.ndarray

    @property
    def matrices(self) -> _toom_cook.Matrices:
        """The transforms of a tile."""
        return _toom_cook.matrices(self.inputs.step, self.taps.shape[2])

    @property
    def leaves_gaps(self) -> bool:
        """Whether some of the output's pixels are in no tile, because no window reads them."""
        return len(self.outputs.starts) * self.outputs.woven < self.outputs.spacing

    @property
    def products(self) -> int:
        """The multiplications along this axis, for one pair of channels."""
        return len(self.matrices.x) * self.inputs.count * len(self.inputs.starts) * len(self.outputs.starts)


def forward(slide: Slide, step: int, window: int) -> Tiling:
    """Tile `y[q] = Σ w[t] · x[q·stride + t·dilation - before]` with filters of `window` taps."""
    links = {(tap * slide.dilation - slide.before, 0): tap for tap in range(slide.window)}
    return _tiling(links, *_reaches(slide, slide.count, step), window)


def backward(slide: Slide, step: int, window: int) -> Tiling:
    """Tile the adjoint of `forward`. Each pixel of a stride has a filter of its own, or none."""

    def shifted(shift: int) -> Tiling:
        links = {}
        for tap in range(slide.window):
            ahead, phase = divmod(tap * slide.dilation - slide.before + shift, slide.stride)
            links[-ahead, phase - shift] = tap
        x, y = _reaches(slide, blocks(slide.size + shift, slide.stride), step)
        return _tiling(links, y, x, window)

    return min(map(shifted, (0, slide.before % slide.stride)), key=lambda each: each.products)


def _reaches(slide: Slide, windows: int, step: int) -> tuple[Reach, Reach]:
    """Give the tiles of x and of y that cover so many windows, still without their starts."""
    woven = slide.dilation if slide.stride == 1 < step else 1
    count = blocks(windows, step * woven) * woven
    x = Reach(slide.size, count, (), step, slide.stride * woven, woven)
    return x, dataclasses.replace(x, size=slide.count, spacing=woven)


def _tiling(links: dict[tuple[int, int], int], inputs: Reach, outputs: Reach, window: int) -> Tiling:
    """Gather the taps, given by (input offset, output offset), into filters."""
    starts: list[int] = []
    places: dict[int, tuple[int, int]] = {}
    for offset in sorted({offset for offset, _ in links}):
        if offset not in places:
            places |= {offset + n * inputs.spacing: (len(starts), n) for n in range(window)}
            starts.append(offset)
    phases = {phase: entry for entry, phase in enumerate(sorted({phase for _, phase in links}))}
    taps = np.full((len(starts), len(phases), window), -1)
    for (offset, phase), tap in links.items():
        taps[places[offset][0], phases[phase], places[offset][1]] = tap
    return Tiling(
        dataclasses.replace(inputs, starts=tuple(starts)), dataclasses.replace(outputs, starts=tuple(phases)), taps
    )


def choices(slide: Slide, reverse: bool, largest: int) -> list[Tiling]:
    """List plain windows, and then for each size of tile up to `largest` the tiling with the fewest products."""
    tile = backward if reverse else forward
    found = [tile(slide, 1, 1)]
    for size in range(3, largest + 1):
        windows = range(max(2, size + 1 - _toom_cook.LONGEST_STEP), min(size - 1, slide.window) + 1)
        tilings = [tile(slide, size + 1 - window, window) for window in windows]
        best = min(tilings, key=lambda each: (each.products, len(each.inputs.starts)), default=found[0])
        if best.products < min(each.products for each in found):
            found.append(best)
    return found

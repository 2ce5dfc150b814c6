"""Local response normalisation with the usual power, and its gradient.

With `s = (k + alpha · mean(x²))^-¼`, the output is `x · s³` and the gradient
`g · s³ - 1.5 · alpha · x · mean(g · x · s⁷)`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

from timl_jax.kernels._kernel import Buffer, Kernel, Stage, Target, blocks, round_up, vector_start
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, least

_TILE_FLOATS, _TILE_WIDTH = 2**12, 2**10


@dataclasses.dataclass(frozen=True)
class LrnKernels:
    """A window of `size` along one axis of an array, or along two that are neighbours."""

    shape: tuple[int, ...]
    size: int
    axes: tuple[int, ...]
    alpha: float
    k: float

    @property
    def view(self) -> tuple[tuple[int, int, int], tuple[int, int], int]:
        """The array as (plane, row, float), the window down and across that, and the floats between its columns."""
        shape, axis = self.shape, self.axes[0]
        if axis == len(shape) - 1:
            return (1, math.prod(shape[:-1]), shape[-1]), (1, self.size), 1
        planes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        return planes, (self.size, self.size if self.axes[1:] else 1), math.prod(shape[axis + 2 :])

    @property
    def fits(self) -> bool:
        """Whether a tile with its borders is small enough for a thread's scratch."""
        return self.size <= 15 and _Tiles(self, 16).floats <= 2**17

    def forward(self, with_s: bool, target: Target) -> Kernel:
        """Give the kernel from `x` to `y`, and to `s` if that is wanted."""
        tiles = _Tiles(self, target.lanes)

        def body(code: Code, plane: Index, down: Index, across: Index, scratch: Pointer, *buffers: Pointer) -> None:
            x, y, *kept = buffers
            tile = plane, down, across, (self.size - 1) // 2
            for place, load in tiles.with_borders(code, *tile):
                (scratch + place).store((value := load(x)) * value)
            for index, _, mean in tiles.means(code, scratch, *tile):
                tiles.prefetch(index, *buffers)
                s = 1 / (mean * self.alpha + self.k).apply("sqrt").apply("sqrt")
                (y + index).store((x + index).load(tiles.width) * (s * s * s), tiles.width)
                if with_s:
                    (kept[0] + index).store(s, tiles.width)

        return tiles.kernel("lrn", 1, 1 + with_s, body, 1)

    def backward(self, target: Target) -> Kernel:
        """Give the kernel from `x`, `s` and the cotangent `g` to the gradient."""
        tiles = _Tiles(self, target.lanes)

        def body(code: Code, plane: Index, down: Index, across: Index, scratch: Pointer, *buffers: Pointer) -> None:
            (x, roots, g, d_x), direct = buffers, scratch + tiles.floats
            tile = plane, down, across, self.size // 2
            for place, load in tiles.with_borders(code, *tile):
                cube = (s := load(roots)) * s * s
                (direct + place).store(share := load(g) * cube)
                (scratch + place).store(share * load(x) * (cube * s))
            for index, centre, mean in tiles.means(code, scratch, *tile):
                tiles.prefetch(index, *buffers)
                through_d = (x + index).load(tiles.width) * mean * (1.5 * self.alpha)
                (d_x + index).store((direct + centre).load() - through_d, tiles.width)

        return tiles.kernel("lrn_backward", 3, 1, body, 2)


class _Tiles:
    """Equal tiles, which overlap to fit. Each is copied to scratch with the borders that its windows reach."""

    def __init__(self, of: LrnKernels, lanes: int) -> None:
        self.shape, self.lanes, ((self.planes, self.rows, self.length), self.window, self.step) = (
            of.shape,
            lanes,
            of.view,
        )
        border = (self.window[1] - 1) * self.step
        self.span = blocks(self.length, blocks(self.length, max(_TILE_WIDTH, 8 * border)))
        self.height = blocks(self.rows, blocks(self.rows, max(_TILE_FLOATS // self.span, 8 * (self.window[0] - 1), 1)))
        self.width, self.line = min(self.span, lanes), round_up(max(self.span, lanes) + border, lanes)
        self.floats = (self.height + self.window[0] - 1) * self.line

    def kernel(self, name: str, inputs: int, outputs: int, body: Callable[..., None], copies: int) -> Kernel:
        grid = self.planes, blocks(self.rows, self.height), blocks(self.length, self.span)
        buffers = [Buffer(self.shape)] * inputs, [Buffer(self.shape)] * outputs
        return Kernel(name, *buffers, [Stage(grid, body)], 3 * math.prod(self.shape), private=copies * self.floats)

    def with_borders(
        self, code: Code, plane: Index, down: Index, across: Index, before: int
    ) -> Iterator[tuple[Index, Callable[[Pointer], Value]]]:
        """Loop over the scratch's vectors: the place of each, and its loader, which gives zeros off the plane."""
        (top, left), (above, beside) = self._corner(down, across), self._borders(before)
        for i in code.range(self.height + self.window[0] - 1):
            row = code.index(top - above + i)
            for vector in code.range(self.line // self.lanes):
                first = left - beside + vector * self.lanes
                inside = code.lanes_within(first, row.within(self.rows).pick(self.length, 0))
                index = (plane * self.rows + row) * self.length + first
                yield i * self.line + vector * self.lanes, _loader(index, inside)

    def means(
        self, code: Code, scratch: Pointer, plane: Index, down: Index, across: Index, before: int
    ) -> Iterator[tuple[Index, Index, Value]]:
        """Loop over the tile's vectors: the index of each in the array and in the scratch, and its windows' means."""
        (top, left), (above, beside) = self._corner(down, across), self._borders(before)
        for i in code.range(self.height):
            for vector in code.range(blocks(self.span, self.lanes)):
                start, total = vector_start(vector, self.span, self.lanes), Variable(code.zeros())
                for row in code.range(self.window[0], unroll=5):
                    first = scratch + (i + row) * self.line + start
                    terms = [(first + col * self.step).load() for col in range(self.window[1])]
                    total.add(sum(terms[1:], terms[0]))
                index = (plane * self.rows + top + i) * self.length + left + start
                yield index, (i + above) * self.line + beside + start, total.get() * (1 / math.prod(self.window))

    def prefetch(self, index: Index, *arrays: Pointer) -> None:
        """Fetch the same place in the next tile, since the loads of a tile come in one burst."""
        for array in arrays:
            (array + index + (self.span if self.span < self.length else self.height * self.length)).prefetch()

    def _corner(self, down: Index, across: Index) -> tuple[Index, Index]:
        return least(down * self.height, self.rows - self.height), least(across * self.span, self.length - self.span)

    def _borders(self, before: int) -> tuple[int, int]:
        return min(before, self.window[0] - 1), min(before, self.window[1] - 1) * self.step


def _loader(index: Index, inside: Value) -> Callable[[Pointer], Value]:
    return lambda array: (array + index).load_where(inside)

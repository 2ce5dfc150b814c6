"""Pooling of NCHW images and its gradient, with each vector along a row of one plane."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from timl_jax._windows import Slide
from timl_jax.kernels._kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks, pieces
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, unravel
from timl_jax.kernels._pixels import over, under
from timl_jax.kernels._pool import Largest, Pool

_AHEAD = ITEM_FLOATS // 2


@dataclasses.dataclass(frozen=True)
class Planes:
    """A pooling of the last two axes of `shape`.

    Beside the images, a mean takes the `areas` that it divides by, and a maximum has each window's `winner`.
    """

    shape: tuple[int, ...]
    pool: Pool

    @property
    def fits(self) -> bool:
        """Whether the windows are short and near enough for shuffles to sort out their columns."""
        return self.pool.windows.cols.stride <= 4 and self.pool.windows.cols.window <= 16

    def forward(self, with_winner: bool, target: Target) -> Kernel:
        """Give the kernel from `x` and any areas, to `y` and any winners."""
        (rows, cols), is_max = self.pool.windows, self.pool.kind == "max"

        def body(code: Code, lines: Span, *buffers: Pointer) -> None:
            for first, count in pieces(code, cols.count, code.lanes):
                start, reach = code.index(first * cols.stride - cols.before), cols.window - 1 + cols.stride * code.lanes
                with code.when(clear := start.within(max(cols.size - reach + 1, 0))):
                    self._pool_piece(code, lines, first, count, False, *buffers)
                with code.when(~clear):
                    self._pool_piece(code, lines, first, count, True, *buffers)

        inputs, outputs = (
            [Buffer(self.shape), *[self._beside] * (not is_max)],
            [self._pooled, *[self._beside] * with_winner],
        )
        return self._kernel("pool", inputs, outputs, body, rows.count)

    def _pool_piece(
        self, code: Code, lines: Span, first: Index, count: int, at_edge: bool, x: Pointer, *rest: Pointer
    ) -> None:
        """Pool `count` windows from the column `first` on, in each of some rows of the output."""
        rows, cols = self.pool.windows
        columns = [_column(code, cols, first, tap, at_edge) for tap in range(cols.window)]
        for line in code.range(*lines):
            (plane, out_row), largest, total = (
                unravel(line, self._planes, rows.count),
                Largest(code),
                Variable(code.zeros()),
            )
            for i, row in under(code, rows, out_row):
                pixels = x + (plane * rows.size + row) * cols.size
                # The hardware does not foresee a walk down the columns.
                (pixels + first * cols.stride + _AHEAD).prefetch()
                for j, (load, inside) in reversed(list(enumerate(columns))):
                    largest.offer(value := load(pixels), i * cols.window + j, inside)
                    total.add(value)
            if self.pool.kind == "max":
                results = dict(zip(rest, (largest.value.get(), largest.tap.get()), strict=False))
            else:
                results = {rest[1]: total.get() / (rest[0] + out_row * cols.count + first).load(count)}
            for output, vector in results.items():
                (output + line * cols.count + first).store(vector, count)

    def backward(self, target: Target) -> Kernel:
        """Give the kernel from the winners or the areas, and the cotangent, to the gradient."""
        (rows, cols), is_max = self.pool.windows, self.pool.kind == "max"

        def body(code: Code, lines: Span, beside: Pointer, cotangent: Pointer, output: Pointer) -> None:
            # Vectors start at whole strides, so that each lane has the same taps in all of them.
            last, phases = np.divmod(np.arange(code.lanes) + cols.before, cols.stride)
            order = (last - last[0]).tolist()
            for first, count in pieces(code, cols.size, code.lanes // cols.stride * cols.stride):
                starts = [
                    first // cols.stride + int(last[0]) - back for back in range(blocks(cols.window, cols.stride))
                ]
                masks = [code.lanes_within(start, cols.count) for start in starts]
                for line in code.range(*lines):
                    (plane, row), total = unravel(line, self._planes, rows.size), Variable(code.zeros())
                    for i, out_row in over(code, rows, row):
                        for back, (start, mask) in enumerate(zip(starts, masks, strict=True)):
                            place, taps = (
                                (plane * rows.count + out_row) * cols.count + start,
                                phases + back * cols.stride,
                            )
                            share, reads = (cotangent + place).load_where(mask), code.integers(taps) < cols.window
                            if is_max:
                                winners = (beside + place).load_where(mask).shuffle(order)
                                reads &= winners.equals(
                                    code.integers(taps) + code.index(i * cols.window).astype("i32").splat()
                                )
                            else:
                                share = mask.pick(share / (beside + out_row * cols.count + start).load_where(mask), 0)
                            total.add(reads.pick(share.shuffle(order), 0))
                    (output + line * cols.size + first + _AHEAD).prefetch()
                    (output + line * cols.size + first).store(total.get(), count)

        return self._kernel("pool_backward", [self._beside, self._pooled], [Buffer(self.shape)], body, rows.size)

    @property
    def _planes(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def _pooled(self) -> Buffer:
        return Buffer((*self.shape[:-2], *self.pool.windows.out))

    @property
    def _beside(self) -> Buffer:
        # x86 has no masked load of bytes before AVX-512, so the winners are 32 bits each.
        return self._pooled._replace(dtype="int32") if self.pool.kind == "max" else Buffer(self.pool.windows.out)

    def _kernel(
        self, name: str, inputs: list[Buffer], outputs: list[Buffer], body: Callable[..., None], height: int
    ) -> Kernel:
        lines = self._planes * height
        step = max(_AHEAD * lines // math.prod(self.shape), 4)

        def item(code: Code, number: Index, scratch: Pointer, *buffers: Pointer) -> None:
            body(code, Span.of(number, step, lines), *buffers)

        return Kernel(name, inputs, outputs, [Stage((blocks(lines, step),), item)], 2 * math.prod(self.shape))


def _column(
    code: Code, cols: Slide, first: Index, tap: int, at_edge: bool
) -> tuple[Callable[[Pointer], Value], Value | None]:
    """For one tap of a vector of windows, give its loader from a row, and the lanes in which it is on the image."""
    start, lanes, places = first * cols.stride + (tap - cols.before), code.lanes, np.arange(code.lanes) * cols.stride
    masks = [code.lanes_within(start + piece * lanes, cols.size) for piece in range(cols.stride)]

    def strided(parts: list[Value]) -> Value:
        found = parts[0].shuffle((places % lanes).tolist())
        for number, piece in enumerate(parts[1:], 1):
            found = found.shuffle(
                np.where(places // lanes == number, lanes + places % lanes, np.arange(lanes)).tolist(), piece
            )
        return found

    def load(row: Pointer) -> Value:
        return strided([(row + start + piece * lanes).load_where(mask) for piece, mask in enumerate(masks)])

    def load_freely(row: Pointer) -> Value:
        return strided([(row + start + piece * lanes).load() for piece in range(cols.stride)])

    return (load, strided(masks)) if at_edge else (load_freely, None)

"""im2col and col2im of NCHW images. Each plane passes through a padded copy in the cache."""

import dataclasses
import math
from collections.abc import Iterator

from timl_jax._windows import Windows
from timl_jax.kernels._kernel import Buffer, Kernel, Span, Stage, Target, blocks, pieces, round_up
from timl_jax.kernels._language import Code, Index, Pointer
from timl_jax.kernels._pixels import item_pixels

_LARGEST_PLANE = 2**19


@dataclasses.dataclass(frozen=True)
class Columns:
    """The windows of images whose leading axes are `planes`: any batch, and the channels."""

    planes: tuple[int, ...]
    windows: Windows
    flip: bool

    @property
    def fits(self) -> bool:
        """Whether a thread has room for a padded plane."""
        return math.prod(self._padded) <= _LARGEST_PLANE

    def kernel(self, target: Target, *, fold: bool) -> Kernel:
        """Give the kernel from images to columns or, to `fold`, its adjoint."""
        windows, count = self.windows, math.prod(self.planes)
        size, length = math.prod(windows.size), math.prod(windows.window + windows.out)
        step, room = item_pixels(length), round_up(math.prod(self._padded), target.lanes)

        def body(code: Code, item: Index, scratch: Pointer, first: Pointer, second: Pointer) -> None:
            for plane in code.range(*Span.of(item, step, count)):
                image, columns = (second, first) if fold else (first, second)
                for vector in code.range(room // code.lanes if fold or self._padded != windows.size else 0):
                    (scratch + vector * code.lanes).store(code.zeros())
                (self._fold if fold else self._unfold)(image + plane * size, columns + plane * length, scratch)

        images = Buffer((*self.planes, *windows.size))
        columns = Buffer((*self.planes[:-1], self.planes[-1] * math.prod(windows.window), math.prod(windows.out)))
        inputs, outputs = ([columns], [images]) if fold else ([images], [columns])
        stages = [Stage((blocks(count, step),), body)]
        return Kernel("col2im" if fold else "im2col", inputs, outputs, stages, count * length / 2, 0, room)

    @property
    def _padded(self) -> tuple[int, ...]:
        return tuple(slide.before + slide.size + max(slide.overhang, 0) for slide in self.windows)

    def _unfold(self, image: Pointer, columns: Pointer, padded: Pointer) -> None:
        for own, copy, count in self._pixels(image, padded):
            copy.store(own.load(count), count)
        for own, copy, count in self._taps(columns, padded):
            own.store(copy.gather(self.windows.cols.stride, count), count)

    def _fold(self, image: Pointer, columns: Pointer, padded: Pointer) -> None:
        stride = self.windows.cols.stride
        for own, copy, count in self._taps(columns, padded):
            copy.scatter(copy.gather(stride, count) + own.load(count), stride, count)
        for own, copy, count in self._pixels(image, padded):
            own.store(copy.load(count), count)

    def _pixels(self, image: Pointer, padded: Pointer) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Loop over the vectors of an image: each one's address there and in the copy, and its lanes."""
        code, (rows, cols) = image.address.code, self.windows
        for row in code.range(rows.size):
            first = padded + ((row + rows.before) * self._padded[1] + cols.before)
            for col, count in pieces(code, cols.size, code.lanes):
                yield image + (row * cols.size + col), first + col, count

    def _taps(self, columns: Pointer, padded: Pointer) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Loop over the vectors of the columns, likewise."""
        code, (rows, cols) = columns.address.code, self.windows
        taps = rows.window * cols.window
        for number in code.range(taps):
            tap = taps - 1 - number if self.flip else number
            corner = padded + (tap // cols.window * rows.dilation * self._padded[1] + tap % cols.window * cols.dilation)
            for row in code.range(rows.count):
                for col, count in pieces(code, cols.count, code.lanes):
                    own = columns + ((number * rows.count + row) * cols.count + col)
                    yield own, corner + (row * (rows.stride * self._padded[1]) + col * cols.stride), count

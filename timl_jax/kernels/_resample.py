"""Each output pixel as a weighted sum of some rows and columns of an NHWC image: resizing, and its gradient.

`y[i, j] = Σ rows.weights[a, i] · cols.weights[b, j] · x[rows.pixels[a, i], cols.pixels[b, j]]`
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from timl_jax.kernels._kernel import Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, unravel
from timl_jax.kernels._pixels import Channels, item_pixels


class Taps(NamedTuple):
    """Two (tap, output) tables for one axis. A tap of weight 0 is not read."""

    pixels: np.ndarray
    weights: np.ndarray

    def of(self, code: Code, output: Index) -> Iterator[tuple[Index, Value]]:
        """Loop over one output's pixels and weights."""
        used = self.weights.T != 0
        starts, bits = [0, *used.sum(1).cumsum().tolist()], self.weights.T[used].astype(np.float32).view(np.int32)
        for tap in code.range(code.lookup(starts, output), code.lookup(starts, output + 1)):
            weight = code.index(code.lookup(bits.tolist(), tap)).astype("i32").view("float")
            yield code.lookup(self.pixels.T[used].tolist(), tap), weight


def resample_kernel(shape: tuple[int, ...], rows: Taps, cols: Taps, target: Target) -> Kernel:
    """Give the kernel for an `x` of some shape."""
    (batch, height, width, count), out = shape, (rows.pixels.shape[1], cols.pixels.shape[1])
    channels, pixels, step = Channels(count, target.lanes, 8), batch * math.prod(out), item_pixels(count)

    def body(code: Code, item: Index, scratch: Pointer, x: Pointer, y: Pointer) -> None:
        for pixel in code.range(*Span.of(item, step, pixels)):
            image, out_row, out_col = unravel(pixel, batch, *out)
            for block in code.range(channels.blocks):
                totals = [Variable(code.zeros()) for _ in channels.offsets]
                for row, down in rows.of(code, out_row):
                    for col, across in cols.of(code, out_col):
                        weight, source = (down * across).splat(), x + ((image * height + row) * width + col) * count
                        for total, value in zip(totals, channels.load(source, block), strict=True):
                            total.add(weight * value)
                channels.store(y + pixel * count, block, [total.get() for total in totals])

    stages = [Stage((blocks(pixels, step),), body)]
    return Kernel("resample", [Buffer(shape)], [Buffer((batch, *out, count))], stages, pixels * count)

"""Convolution in which each filter reads one channel of its own, and its gradients.

`y[p, c] = Σ w[c, tap] · x[pixel under that tap of p, c]`
"""

import math

from timl_jax.kernels.conv.convolution import Convolution
from timl_jax.kernels.kernel import Kernel, Span, Stage, Target, blocks
from timl_jax.kernels.language import Code, Index, Pointer, Variable
from timl_jax.kernels.pixels import Channels, Sums, item_pixels, readers, taps


def kernel(convolution: Convolution, target: Target) -> Kernel:
    """Give the kernel for a convolution that has as many groups as channels and filters."""
    count, area = convolution.channels, math.prod(convolution.windows.window)
    channels = Channels(count, target.lanes, 8)
    stages, shared = (_weight_gradient if convolution.result == "w" else _weighted_sum)(convolution, channels, area)
    cycles = 2 * math.prod(convolution.shapes["y"]) * area / channels.width
    return Kernel(f"depthwise_{convolution.result}", *convolution.buffers, stages, cycles, shared)


def _weighted_sum(convolution: Convolution, channels: Channels, area: int) -> tuple[list[Stage], int]:
    forward, count = convolution.result == "y", channels.count
    pixels, step = math.prod(convolution.shapes[convolution.result][:3]), item_pixels(count * area // 4 + 1)

    def pack(code: Code, block: Index, scratch: Pointer, *buffers: Pointer) -> None:
        first = buffers[1 if forward else 0] + channels.start(block) * area
        for tap in code.range(area):
            vectors = [(first + tap + offset * area).gather(area, channels.width) for offset in channels.offsets]
            channels.store(buffers[3] + tap * count, block, vectors)

    def convolve(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        images, output, weights = buffers[0 if forward else 1], *buffers[2:]
        for pixel in code.range(*Span.of(item, step, pixels)):
            for block in code.range(channels.blocks):
                totals = [Variable(code.zeros()) for _ in channels.offsets]
                for tap in (taps if forward else readers)(code, convolution.windows, convolution.batch, pixel):
                    values = channels.load(images + tap.pixel * count, block)
                    for total, x, w in zip(
                        totals, values, channels.load(weights + tap.number * count, block), strict=True
                    ):
                        total.add(x * w)
                channels.store(output + pixel * count, block, [total.get() for total in totals])

    return [Stage((channels.blocks,), pack), Stage((blocks(pixels, step),), convolve)], area * count


def _weight_gradient(convolution: Convolution, channels: Channels, area: int) -> tuple[list[Stage], int]:
    sums, count = Sums(channels, area, math.prod(convolution.shapes["y"][:3])), channels.count

    def accumulate(
        code: Code, part: Index, scratch: Pointer, x: Pointer, y: Pointer, w: Pointer, shared: Pointer
    ) -> None:
        for pixel in code.range(*sums.begin(shared, part)):
            for block in code.range(channels.blocks):
                cotangents = channels.load(y + pixel * count, block)
                for tap in taps(code, convolution.windows, convolution.batch, pixel):
                    pairs = zip(channels.load(x + tap.pixel * count, block), cotangents, strict=True)
                    sums.add(shared, part, tap.number, block, [a * b for a, b in pairs])

    def total(code: Code, block: Index, scratch: Pointer, x: Pointer, y: Pointer, w: Pointer, shared: Pointer) -> None:
        for tap in code.range(area):
            for offset, vector in zip(channels.offsets, sums.total(shared, tap, block), strict=True):
                (w + (channels.start(block) + offset) * area + tap).scatter(
                    vector.astype("float"), area, channels.width
                )

    return [Stage((sums.parts,), accumulate), Stage((channels.blocks,), total)], sums.floats

"""The first and the last pass of many nets: raw pixels to a net's input, and each channel's mean over an image."""

import math

from timl_jax.kernels._kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks, vector_start
from timl_jax.kernels._language import Code, Index, Pointer, Variable
from timl_jax.kernels._pixels import Channels, Sums


def standardize_kernel(images: Buffer, target: Target) -> Kernel:
    """Give the kernel for `(x - mean) · scale`, from NCHW images of uint8 or float32 and a number a channel of each."""
    (batch, channels, *size), lanes = images.shape, target.lanes
    area, step = math.prod(size), ITEM_FLOATS // lanes

    def body(code: Code, image: Index, channel: Index, part: Index, scratch: Pointer, *buffers: Pointer) -> None:
        x, y = (buffers[place] + (image * channels + channel) * area for place in (0, 3))
        mean, scale = ((buffers[place] + channel).scalar().splat() for place in (1, 2))
        for vector in code.range(*Span.of(part, step, blocks(area, lanes))):
            value = (x + (start := vector_start(vector, area, lanes))).load(min(area, lanes))
            value = (value.astype("i32") & 255).astype("float") if images.dtype == "uint8" else value
            (y + start).store((value - mean) * scale, min(area, lanes))

    stages, each = [Stage((batch, channels, blocks(area, ITEM_FLOATS)), body)], Buffer((channels,))
    return Kernel("standardize", [images, each, each], [Buffer(images.shape)], stages, math.prod(images.shape) / 4)


def image_means_kernel(shape: tuple[int, ...], target: Target) -> Kernel:
    """Give the kernel from NHWC images to (image, channel)."""
    channels, area = Channels(shape[-1], target.lanes), math.prod(shape[-3:-1])
    sums = Sums(channels, 1, area)

    def add(code: Code, part: Index, scratch: Pointer, x: Pointer, y: Pointer, shared: Pointer) -> None:
        pixels = sums.begin(shared, part)
        for block in code.range(channels.blocks):
            totals = [Variable(code.zeros()) for _ in channels.offsets]
            for pixel in code.range(*pixels):
                for total, value in zip(totals, channels.load(x + pixel * channels.count, block), strict=True):
                    total.add(value)
            sums.add(shared, part, 0, block, [total.get() for total in totals])

    def divide(code: Code, block: Index, scratch: Pointer, x: Pointer, y: Pointer, shared: Pointer) -> None:
        channels.store(y, block, [(total / area).astype("float") for total in sums.total(shared, 0, block)])

    stages, cycles = [Stage((sums.parts,), add), Stage((channels.blocks,), divide)], area * channels.count / 2
    return Kernel("means", [Buffer(shape[-3:])], [Buffer(shape[-1:])], stages, cycles, sums.floats).stacked(shape[:-3])

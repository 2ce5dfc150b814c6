"""Pooled values put back at their indices, `c·H·W + h·W + w`, in images of zeros. A bad index makes its image NaN."""

import math

from timl_jax.kernels._kernel import Buffer, Kernel, Stage, Target, blocks, vector_start
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable


def scatter_kernel(
    shape: tuple[int, ...], image: tuple[int, ...], channels_last: bool, add: bool, target: Target
) -> Kernel:
    """Give the kernel from values and indices of one `shape`, for an `image` that is (channels, height, width)."""
    channels, area, count, lanes = image[0], math.prod(image[1:]), math.prod(shape[-3:]), target.lanes
    size = channels * area

    def fill(y: Pointer, value: Value) -> None:
        for vector in value.code.range(blocks(size, lanes)):
            (y + vector_start(vector, size, lanes)).store(value, min(size, lanes))

    def body(code: Code, item: Index, scratch: Pointer, values: Pointer, indices: Pointer, y: Pointer) -> None:
        fill(y, code.zeros())
        placed = Variable(code.index(0))
        for n in code.range(count):
            with code.when((index := (indices + n).scalar().astype("i64")).within(size)):
                to, value = (
                    y + (index % area * channels + index // area if channels_last else index),
                    (values + n).scalar(),
                )
                to.store(to.scalar() + value if add else value)
                placed.add(1)
        with code.when(placed.get() < count):
            fill(y, code.zeros() + math.nan)

    inputs, output = (
        [Buffer(shape[-3:]), Buffer(shape[-3:], "int32")],
        (*image[1:], channels) if channels_last else image,
    )
    return Kernel("scatter", inputs, [Buffer(output)], [Stage((1,), body)], 4 * count + size / 4).stacked(shape[:-3])

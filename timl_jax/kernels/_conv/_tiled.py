"""A chain by the blocked product, with its weights transformed ahead and its last steps taken as tiles are decoded."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from timl_jax.kernels._conv import _planning, _product
from timl_jax.kernels._conv._chain import ConvChain, Operands, PackedKernel
from timl_jax.kernels._conv._convolution import Option
from timl_jax.kernels._conv._image_matrices import ImageMatrices, Tile
from timl_jax.kernels._conv._product import ProductPlan, packing_stage
from timl_jax.kernels._conv._slots import Block
from timl_jax.kernels._kernel import Buffer, Kernel, Span, Stage
from timl_jax.kernels._language import Code, Index, Type, Value


def can_pool(chain: ConvChain, option: Option) -> bool:
    """Tell whether each of an option's tiles is made of whole patches."""
    reaches = option.sink.rows, option.sink.cols
    return chain.patch is not None and all(
        reach.spacing == 1 and reach.step % side == 0 for reach, side in zip(reaches, chain.patch, strict=True)
    )


def packed_tiled(chain: ConvChain, option: Option, index: int) -> PackedKernel:
    """Follow one of a packed option's plans, for a chain with no gate."""
    plan: ProductPlan[int] = _planning.select(option.plans, index)
    plan = dataclasses.replace(
        plan, product=plan.product._replace(result=functools.partial(_decode, chain, option.sink))
    )

    def body(stage: Stage, code: Code, *arguments: Any) -> None:
        # The product hands its third buffer to `_decode`, and does nothing else with it.
        *item, arrays = arguments
        stage.body(code, *item, arrays.x, arrays.weights, arrays, arrays.shared)

    stages = [Stage(stage.grid, functools.partial(body, stage)) for stage in _product.stages(plan)]
    floats, cycles = plan.encoded[1], _planning.cycles(option.work)[index]
    kernel = chain.kernel("tiled", stages, cycles, sum(plan.shared), sum(plan.private))
    weights = Buffer((math.prod(chain.convolution.shapes["w"]),))
    transform = Kernel("pack", [weights], [Buffer((floats,))], [packing_stage(plan)], floats)
    return PackedKernel(chain, kernel, floats, np.ravel, transform)


def _decode(
    chain: ConvChain, sink: ImageMatrices, code: Code, arrays: Any, group: Index, rows: Span, cols: Span, block: Block
) -> None:
    for tile in sink.each_tile(code, group, rows, cols, block):
        _finish(chain, sink, arrays, tile, group * sink.channels + tile.start)


def _finish(chain: ConvChain, sink: ImageMatrices, arrays: Operands, tile: Tile, channel: Index) -> None:
    code, (height, width), vector = tile.top.code, (sink.rows.step, sink.cols.step), Type("float", sink.lanes)
    spare, kept = code.local(vector), code.local(vector, height * width)
    offset = (arrays.offset + channel).load(sink.slots.width)

    def write(i: int, j: Index, total: Value) -> None:
        residual = sink.read(arrays.residual, tile, spare, i, j) if arrays.residual else None
        value = chain.finished(total, offset, residual)
        if chain.pool:
            (kept + (i * width + j) * sink.lanes).store(value)
        else:
            sink.write(arrays.y, tile, spare, i, j, value)

    sink.decode_tile(tile, write)
    if chain.pool is None:
        return
    (down, across), (rows, cols) = chain.pool.windows.window, chain.out
    for i, j in itertools.product(range(0, height, down), range(0, width, across)):
        patch = itertools.product(range(i, i + down), range(j, j + across))
        value = chain.pooled([(kept + (p * width + q) * sink.lanes).load() for p, q in patch])
        row, col = (tile.top + i) // down, (tile.left + j) // across
        pixel = arrays.y + (((tile.image * rows + row) * cols + col) * chain.convolution.filters + channel)
        pixel.where(row.within(rows) & col.within(cols), spare).store(value, sink.slots.width)

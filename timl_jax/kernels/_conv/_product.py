"""`result = decode(encode(left) @ encode(right))` for each point and group, a block at a time.

An item computes one block of the result, over one part of the depth. It encodes the blocks of an operand as it needs
them, into its own scratch, unless the plan has an earlier stage encode that operand once for all to share.
A right operand that many calls use can be `packed`: encoded ahead, by a kernel of its own.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from timl_jax.kernels._conv._slots import Block, Move, Slots
from timl_jax.kernels._kernel import ITEM_FLOATS, LINE, Span, Stage, blocks, round_up, vector_start
from timl_jax.kernels._language import Code, Index, Pointer, Variable

_STEPS_AHEAD = 8


class Product(NamedTuple):
    """`groups · points` products of (rows, depth) by (depth, cols), and how their operands are moved.

    Attributes:
        transposed: whether the left operand is encoded as (depth, rows).
        size: the floats in the result's array.
        packed: whether the right operand comes encoded.
    """

    groups: int
    points: int
    rows: Slots
    depth: Slots
    cols: Slots
    left: Move
    right: Move
    result: Move
    transposed: bool
    size: int
    packed: bool = False


@dataclasses.dataclass(frozen=True)
class ProductPlan[Count: (int, np.ndarray)]:
    """How a product is cut up. With arrays for fields, it stands for many plans at once.

    Attributes:
        tall: the rows whose sums stay in registers, with `wide` vectors for each.
        rows: the vectors of that side in a block, as are `depth` and `cols`.
        parts: how many items share the depth of one block. Their results are then added in order.
    """

    product: Product
    tall: Count
    wide: Count
    rows: Count
    depth: Count
    cols: Count
    parts: Count
    shares_left: Count
    shares_right: Count

    @functools.cached_property
    def counts(self) -> tuple[Count, Count, Count]:
        """The blocks along the rows, the depth and the columns."""
        rows, depth, cols = (side.vectors - 1 for side in self.product[2:5])
        return rows // self.rows + 1, depth // self.depth + 1, cols // self.cols + 1

    @functools.cached_property
    def extents(self) -> tuple[Count, Count, Count]:
        """The floats that a block has room for along the rows, the depth and the columns."""
        rows, depth, cols = self.product[2:5]
        height = round_up(rows.most_values(self.rows), self.tall)
        return height, depth.most_values(self.depth), round_up(self.cols, self.wide) * cols.lanes

    @functools.cached_property
    def left_line(self) -> Count:
        """The floats from one tile of a left block to the next, with a vector's margin."""
        lanes = self.product.cols.lanes
        return round_up(self.extents[0 if self.product.transposed else 1], lanes) + lanes

    @functools.cached_property
    def strides(self) -> tuple[Count, Count, Count]:
        """The floats from point to point in a left, a right and a result block.

        An odd number of cache lines keeps a tile's points from competing for one set of the cache.
        """
        height, depth, width = self.extents
        left = self.left_line * (depth if self.product.transposed else height) + self.product.cols.lanes
        left, right, result = ((blocks(size, LINE) | 1) * LINE for size in (left, depth * width, height * width))
        return left, right, result

    @functools.cached_property
    def private(self) -> tuple[Count, Count, Count]:
        """The floats of each thread's scratch for the left, the right and the result."""
        left, right, result = (stride * self.product.points for stride in self.strides)
        return left * (1 - self.shares_left), right * (1 - self.shares_right), result

    @functools.cached_property
    def encoded(self) -> tuple[Count, Count]:
        """The floats in the whole of the left and of the right operand, if all threads share it."""
        (rows, depth, cols), stack = self.counts, self.product.groups * self.product.points
        left = self.shares_left * rows * depth * stack * self.strides[0]
        return left, self.shares_right * cols * depth * stack * self.strides[1]

    @functools.cached_property
    def shared(self) -> tuple[Count, Count, Count]:
        """The floats of shared scratch for the left, the right and the parts of the result."""
        left, right = self.encoded
        return left, right * (not self.product.packed), (self.parts > 1) * self.parts * self.product.size


def stages(plan: ProductPlan[int]) -> list[Stage]:
    """Give the stages, whose buffers are the left, the right, the result and any shared scratch."""
    rows, depth, cols = plan.counts
    groups = plan.product.groups

    def share(
        side: int, code: Code, group: Index, outer: Index, step: Index, scratch: Pointer, *buffers: Pointer
    ) -> None:
        _encode(plan, side, buffers[side], group, outer, step, _place(plan, side, group, outer, step, scratch, buffers))

    found = [
        Stage((groups, count, depth), functools.partial(share, side))
        for side, count in enumerate((rows, cols))
        if plan.shared[side]
    ]
    found.append(Stage((groups, plan.parts, rows, cols), functools.partial(_result_block, plan)))
    if plan.parts > 1:
        found.append(Stage((blocks(plan.product.size, ITEM_FLOATS),), functools.partial(_add_parts, plan)))
    return found


def packing_stage(plan: ProductPlan[int]) -> Stage:
    """Give the stage that packs the right operand. Its buffers are that and the result, whose gaps stay unwritten."""

    def pack(code: Code, group: Index, col: Index, step: Index, scratch: Pointer, right: Pointer, to: Pointer) -> None:
        _encode(plan, 1, right, group, col, step, _place(plan, 1, group, col, step, scratch, (right, to)))

    return Stage((plan.product.groups, plan.counts[2], plan.counts[1]), pack)


def _result_block(
    plan: ProductPlan[int],
    code: Code,
    group: Index,
    part: Index,
    row: Index,
    col: Index,
    scratch: Pointer,
    *buffers: Pointer,
) -> None:
    product, steps = plan.product, plan.counts[1]
    rows, cols = Span.of(row, plan.rows, product.rows.vectors), Span.of(col, plan.cols, product.cols.vectors)
    sums, first = scratch + sum(plan.private[:2]), part * steps // plan.parts
    for step in code.range(first, (part + 1) * steps // plan.parts):
        left, right = (
            _place(plan, side, group, outer, step, scratch, buffers) for side, outer in enumerate((row, col))
        )
        if not plan.shares_left:
            _encode(plan, 0, buffers[0], group, row, step, left)
        if not plan.shares_right:
            _encode(plan, 1, buffers[1], group, col, step, right)
        depth = product.depth.values(Span.of(step, plan.depth, product.depth.vectors))
        sizes = [stop - start for start, stop in (product.rows.values(rows), depth, cols)]
        _multiply(plan, left, right, sums, sizes, step - first)
    output = buffers[2] if plan.parts == 1 else buffers[3] + sum(plan.shared[:2]) + part * product.size
    block = Block(lambda i, j: sums + i * plan.extents[2] + j * code.lanes, plan.strides[2])
    product.result(code, output, group, rows, cols, block)


def _place(
    plan: ProductPlan[int],
    side: int,
    group: Index,
    outer: Index,
    step: Index,
    scratch: Pointer,
    buffers: tuple[Pointer, ...],
) -> Pointer:
    """Give the address of a block of the left operand, which is side 0, or of the right."""
    if not plan.encoded[side]:
        return scratch + sum(plan.private[:side])
    first = buffers[1] if side and plan.product.packed else buffers[3] + sum(plan.shared[:side])
    number = (group * plan.counts[2 * side] + outer) * plan.counts[1] + step
    return first + number * (plan.product.points * plan.strides[side])


def _encode(
    plan: ProductPlan[int], side: int, array: Pointer, group: Index, outer: Index, step: Index, to: Pointer
) -> None:
    code, product = to.address.code, plan.product
    depth, panel = Span.of(step, plan.depth, product.depth.vectors), plan.wide * code.lanes
    if side == 0:
        rows = Span.of(outer, plan.rows, product.rows.vectors)
        block = Block(lambda tile, value: to + code.lanes + tile * plan.left_line + value, plan.strides[0])
        return product.left(code, array, group, *((depth, rows) if product.transposed else (rows, depth)), block)

    def at(row: Index, vector: Index) -> Pointer:
        # In panels of `wide` vectors, so that the innermost loop reads one run of memory.
        return to + (vector // plan.wide * (plan.extents[1] * panel) + vector % plan.wide * code.lanes) + row * panel

    cols = Span.of(outer, plan.cols, product.cols.vectors)
    product.right(code, array, group, depth, cols, Block(at, plan.strides[1]))


def _multiply(
    plan: ProductPlan[int], left: Pointer, right: Pointer, sums: Pointer, sizes: list[Index], step: Index
) -> None:
    """`sums[p] = left[p] @ right[p]`, plus what it held unless this is the first step. Spare rows hold anything."""
    code, tall, wide, (_, room, width) = left.address.code, plan.tall, plan.wide, plan.extents
    lanes, (rows, depth, cols) = code.lanes, sizes
    down, along = (1, plan.left_line) if plan.product.transposed else (plan.left_line, 1)
    for point in code.range(plan.product.points):
        for panel in code.range((cols + (wide - 1)) // wide):
            for strip in code.range((rows + (tall - 1)) // tall):
                a = left + (point * plan.strides[0] + strip * (tall * down) + lanes)
                b = right + (point * plan.strides[1] + panel * (room * wide * lanes))
                c = sums + (point * plan.strides[2] + strip * (tall * width) + panel * (wide * lanes))
                totals = {(i, j): Variable(code.zeros()) for i in range(tall) for j in range(wide)}
                for k in code.range(depth):
                    column, vectors = a + k * along, b + k * (wide * lanes)
                    if plan.product.transposed:  # each step reads another cache line
                        (column + _STEPS_AHEAD * along).prefetch()
                    if plan.product.packed:
                        ask_ahead(b + room * wide * lanes, strip * depth + k, wide * lanes, plan.extents[0] // tall)
                    row = [(vectors + j * lanes).load() for j in range(wide)]
                    for i in range(tall):
                        factor = (column + i * down).scalar().splat()
                        for j in range(wide):
                            totals[i, j].add(factor * row[j])
                if not isinstance(step, int):
                    with code.when(step > 0):
                        for (i, j), total in totals.items():
                            total.add((c + (i * width + j * lanes)).load())
                for (i, j), total in totals.items():
                    (c + (i * width + j * lanes)).store(total.get())


def ask_ahead(panel: Pointer, step: Index, floats: int, rounds: int) -> None:
    """Ask for a share of the next panel of weights, in one step of so many `rounds` over this one.

    A step reads `floats` of a panel. Weights come from far memory, and the first round would wait for them all.
    """
    share = blocks(floats, rounds)
    for offset in range(0, share, LINE):
        (panel + step * share + offset).prefetch(2)


def _add_parts(plan: ProductPlan[int], code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
    size, parts = plan.product.size, buffers[3] + sum(plan.shared[:2])
    for vector in code.range(*Span.of(item, ITEM_FLOATS // code.lanes, blocks(size, code.lanes))):
        start, width, total = vector_start(vector, size, code.lanes), min(size, code.lanes), Variable(code.zeros())
        for part in code.range(plan.parts):
            total.add((parts + start + part * size).load(width))
        (buffers[2] + start).store(total.get(), width)

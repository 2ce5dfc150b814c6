"""The kernels for a convolution `y`, its input's gradient `x`, and its weights' gradient `w`."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import numpy as np

from timl_jax._windows import Windows
from timl_jax.kernels._conv import _planning, _product, _tiling
from timl_jax.kernels._conv._image_matrices import ImageMatrices
from timl_jax.kernels._conv._planning import PlanCost, plan_work, possible_plans
from timl_jax.kernels._conv._product import Product, ProductPlan
from timl_jax.kernels._conv._tiling import Tiling
from timl_jax.kernels._conv._toom_cook import LARGEST_TILE
from timl_jax.kernels._conv._weight_matrices import WeightMatrices
from timl_jax.kernels._kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks, vector_start
from timl_jax.kernels._language import Code, Index, Pointer

# The shared scratch may be this many times the three arrays together, or else this many floats.
_SHARED_TIMES, _SHARED_FLOATS = 1.25, 2**18
OIHW: tuple[int, ...] = 0, 1, 2, 3


class Option(NamedTuple):
    """A pair of tilings, the images that they write, the plans for them, and the work of each."""

    tilings: tuple[Tiling, Tiling]
    sink: ImageMatrices
    plans: ProductPlan[np.ndarray]
    work: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The array named `result`, from the other two in the order x, w, y. Images are NHWC.

    The weights are `transpose(OIHW, order)`.
    """

    result: str
    batch: int
    windows: Windows
    channels: int
    filters: int
    groups: int
    order: tuple[int, ...] = OIHW

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the three arrays."""
        return {
            "x": (self.batch, *self.windows.size, self.channels),
            "w": (self.filters, self.channels // self.groups, *self.windows.window),
            "y": (self.batch, *self.windows.out, self.filters),
        }

    @property
    def buffers(self) -> tuple[list[Buffer], list[Buffer]]:
        """A kernel's inputs and its output."""
        shapes = self.shapes | {"w": tuple(self.shapes["w"][axis] for axis in self.order)}
        return [Buffer(shapes[name]) for name in "xwy" if name != self.result], [Buffer(shapes[self.result])]

    def fastest(self, target: Target, tile: int = LARGEST_TILE) -> Kernel:
        """Choose among plain windows and Winograd's tiles up to a size."""
        return self._best(self.tilings(tile), target)

    def winograd(self, target: Target) -> Kernel:
        """Use the tiles of up to 6x6 pixels that take the fewest multiplications."""
        rows, cols = (_tiling.choices(slide, self.result == "x", 6)[-1] for slide in self.windows)
        return self._best([(rows, cols)], target)

    def tilings(self, tile: int = LARGEST_TILE) -> list[tuple[Tiling, Tiling]]:
        """List the pairs of tilings that could win: those with tiles of about the same size along both axes."""
        rows, cols = (_tiling.choices(slide, self.result == "x", tile) for slide in self.windows)

        def largest(choices: list[Tiling], limit: int) -> Tiling:
            return [each for each in choices if len(each.matrices.x) <= limit][-1]

        limits = itertools.product(range(1, tile + 1), repeat=2)
        pairs = ((largest(rows, down), largest(cols, across)) for down, across in limits if abs(down - across) <= 1)
        return list(dict.fromkeys(pairs))

    def option(self, tilings: tuple[Tiling, Tiling], target: Target, *, packed: bool = False) -> Option:
        """List the plans for a pair of tilings. `packed` says that the weights are encoded ahead."""
        (rows, cols), reverse, lanes = tilings, self.result == "x", target.lanes
        widths = self.channels // self.groups, self.filters // self.groups
        reads, writes = reversed(widths) if reverse else widths
        images = functools.partial(ImageMatrices, self.batch, self.groups, lanes=lanes)
        source = images(reads, rows.inputs, cols.inputs, rows.matrices.x, cols.matrices.x, gapless=True)
        sink = images(writes, rows.outputs, cols.outputs, rows.matrices.y, cols.matrices.y, gapless=False)
        later = [self.order[self.order.index(axis) + 1 :] for axis in OIHW]
        steps = [math.prod(self.shapes["w"][axis] for axis in axes) for axes in later]
        weights = WeightMatrices(
            (widths[1], widths[0], *self.windows.window), steps, reverse, rows, cols, source.slots, sink.slots
        )
        points, size = len(source.down) * len(source.across), math.prod(self.shapes[self.result])
        if self.result == "w":
            sides, moves = (source.slots, source.tiles, sink.slots), (source.encode, sink.encode, weights.decode)
            costs = _images(source, "encoded", 0), _images(sink, "encoded", 2), self._weights(weights, "scattered", 0)
        else:
            sides, moves = (source.tiles, source.slots, sink.slots), (source.encode, weights.encode, sink.decode)
            gathering = self._weights(weights, "gathered", 2 if reverse else 1)
            costs = _images(source, "encoded", 1), gathering, _images(sink, "decoded", 2)
        most_shared = max(int(_SHARED_TIMES * sum(map(math.prod, self.shapes.values()))), _SHARED_FLOATS)
        whole = Product(self.groups, points, *sides, *moves, self.result == "w", size, packed)
        plans = possible_plans(whole, target, most_shared)
        return Option(tilings, sink, plans, plan_work(plans, *costs))

    def kernel(self, option: Option, index: int) -> Kernel:
        """Follow one of an option's plans."""
        plan: ProductPlan[int] = _planning.select(option.plans, index)
        stages = _product.stages(plan)
        if self.result == "x":
            # The product takes the images first.
            stages = [stage._replace(body=functools.partial(_swapped, stage)) for stage in stages]
            if any(each.leaves_gaps for each in option.tilings):
                stages.insert(0, _zeros(plan.product.size))
        cycles = _planning.cycles(option.work)[index]
        return Kernel(f"conv_{self.result}", *self.buffers, stages, cycles, sum(plan.shared), sum(plan.private))

    def narrow_groups(self, lanes: int) -> int:
        """Count the narrow groups that should run as one, since the lanes that they fill would otherwise be idle."""
        width = (self.channels if self.result == "x" else self.filters) // self.groups
        return max(n for n in range(1, max(lanes // width, 1) + 1) if self.groups % n == 0)

    def _best(self, tilings: list[tuple[Tiling, Tiling]], target: Target) -> Kernel:
        option = min(
            (self.option(pair, target) for pair in tilings), key=lambda each: _planning.cycles(each.work).min()
        )
        return self.kernel(option, int(_planning.cycles(option.work).argmin()))

    def _weights(self, weights: WeightMatrices, how: str, cut_by: int) -> PlanCost:
        rows, cols = weights.rows.matrices.w, weights.cols.matrices.w
        vectors = self.groups * weights.inputs.runs * weights.inputs.length * weights.outputs.vectors
        lanes = 2 if weights.strides[1] == 1 else weights.outputs.width
        work = {
            f"weights {how}": vectors * rows.shape[1] * cols.shape[1] * lanes * 1.0,
            "weight points": vectors * len(rows) * len(cols) * 1.0,
        }
        if weights.steps[0] < weights.steps[1]:  # a run is then along the filters, and the other side's blocks cut it
            return PlanCost(work, ("runs of weights", self.channels), 1 if self.result == "x" else 2)
        return PlanCost(work, ("runs of weights", self.filters), cut_by)


def _images(images: ImageMatrices, how: str, cut_by: int) -> PlanCost:
    points, tiles = len(images.down) * len(images.across), images.groups * images.tiles.runs
    work = {"pixels copied" if points == 1 else f"points {how}": tiles * images.slots.vectors * points * 1.0}
    work["runs of pixels"] = tiles * (images.slots.runs - 1) * 1.0
    return PlanCost(work, ("runs of pixels", tiles * images.down.shape[1] * images.across.shape[1]), cut_by)


def _swapped(stage: Stage, code: Code, *arguments: Index | Pointer) -> None:
    first = len(stage.grid) + 1
    stage.body(code, *arguments[:first], arguments[first + 1], arguments[first], *arguments[first + 2 :])


def _zeros(size: int) -> Stage:
    """Clear the result, since no window reads some of its pixels."""

    def clear(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
        for vector in code.range(*Span.of(item, ITEM_FLOATS // code.lanes, blocks(size, code.lanes))):
            (buffers[2] + vector_start(vector, size, code.lanes)).store(code.zeros(), min(size, code.lanes))

    return Stage((blocks(size, ITEM_FLOATS),), clear)


def on_the_diagonal[Weights: (np.ndarray, jax.Array)](weights: Weights, groups: int, merged: int) -> Weights:
    """Give the weights, with the filters first, for which each `merged` groups count as one."""
    if merged == 1:
        return weights
    squares = weights.reshape(groups // merged, merged, len(weights) // groups, 1, -1)
    return weights.__array_namespace__().where(np.eye(merged, dtype=bool).reshape(1, merged, 1, merged, 1), squares, 0)

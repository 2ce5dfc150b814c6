"""The choice of a plan for a product, from shapes alone: by counting each plan's work, and weighing the counts.

It does not depend on the number of cores, so neither do the bits of a result.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from timl_jax.kernels._conv._product import Product, ProductPlan
from timl_jax.kernels._conv._slots import Slots
from timl_jax.kernels._kernel import Target, blocks, round_up

# Cycles for each kind of work. `python -m benchmarks.plans` checks the choices, and suggests new values.
CYCLES = {
    "multiply-adds": 0.5,
    "register blocks": 5,
    "sums stored": 0.5,
    "pixels copied": 3.5,
    "points encoded": 2.5,
    "points decoded": 3.2,
    "runs of pixels": 3.7,
    "weights gathered": 0.4,
    "weights scattered": 0.9,
    "weight points": 3.2,
    "runs of weights": 22,
    "packed reads": 0.7,
    "shared writes": 0.5,
    "shared reads": 0.07,
    "spills": 0.15,
    "far reads": 0.4,
    "far writes": 0.35,
    "idle": 1,
}
# In floats: what each thread may hold, about what its cache does hold, and what all threads' last cache holds.
_PRIVATE, NEAR, _FAR = 3 * 2**17, 3 * 2**15, 2**21


class PlanCost(NamedTuple):
    """The work of moving an operand once.

    Attributes:
        work: its counts, by the names in `CYCLES`.
        runs: the name of the work of starting a run of its memory, and how many there are if it is one block.
        cut_by: the side (rows, depth, cols) of the product whose blocks cut those runs.
    """

    work: dict[str, float]
    runs: tuple[str, float]
    cut_by: int


def possible_plans(product: Product, target: Target, most_shared: int) -> ProductPlan[np.ndarray]:
    """List the plans that are worth weighing, and that keep to the limits on memory."""
    rows, depth, cols = product[2:5]
    tall, wide = _register_block(product, target)
    fields = np.meshgrid(
        [tall],
        [wide],
        _sizes(rows, tall if rows.length == 1 else 1, [6, 12, 18, 24, 36, 48, 72, 96, 192, 384, 768]),
        _sizes(depth, 1, [8, 16, 32, 64, 128, 256, 384]),
        _sizes(cols._replace(runs=cols.vectors, length=1), wide, [1, 2, 4, 8, 16, 32, 64]),
        [1, 2, 4, 8, 16, 32, 64] if product.transposed else [1],
        [0, 1],
        [1] if product.packed else [0, 1],
        indexing="ij",
    )
    plans = ProductPlan(product, *(each.ravel() for each in fields))
    fits = (sum(plans.private) <= _PRIVATE) & (sum(plans.shared) <= most_shared)
    return select(plans, fits & (plans.parts <= plans.counts[1]))


def select(plans: ProductPlan[np.ndarray], index: np.ndarray | int) -> ProductPlan:
    """Take some plans, or one."""
    chosen = [getattr(plans, field.name)[index] for field in dataclasses.fields(plans)[1:]]
    return ProductPlan(plans.product, *(each if each.ndim else int(each) for each in chosen))


def plan_work(
    plans: ProductPlan[np.ndarray], left: PlanCost, right: PlanCost, result: PlanCost
) -> dict[str, np.ndarray]:
    """Count what each plan does."""
    product, (rows, steps, cols), (height, _, width) = plans.product, plans.counts, plans.extents
    stack, depth = product.groups * product.points, product.depth.runs * product.depth.length
    last = product.rows.runs * product.rows.length - (rows - 1) * product.rows.most_values(plans.rows)
    strips = (rows - 1) * height // plans.tall + blocks(np.maximum(last, 1), plans.tall)
    calls = stack * strips * blocks(product.cols.vectors, int(plans.wide[0]))
    counts = {name: np.zeros(len(rows)) for name in CYCLES}
    counts["multiply-adds"] += calls * float(depth) * issue_slots(plans.tall[0], plans.wide[0])
    counts["register blocks"] += calls * steps
    counts["sums stored"] += calls * steps * plans.tall * plans.wide

    repeats = np.where(plans.shares_left, 1, cols), np.where(plans.shares_right, 1, rows), plans.parts
    if product.packed:
        counts["packed reads"] += plans.encoded[1]
        repeats = repeats[0], 0 * rows, repeats[2]
    for cost, times in zip((left, right, result), repeats, strict=True):
        for name, count in cost.work.items():
            counts[name] += count * times
        counts[cost.runs[0]] += cost.runs[1] * plans.counts[cost.cut_by] * times

    # Each block of an operand is read once for each block of the result that it serves.
    visits = stack * rows * steps * cols * 1.0
    reads = [plans.shared[0] * cols * 1.0, plans.encoded[1] * (rows - product.packed) * 1.0, plans.shared[2] * 1.0]
    private, shared = sum(plans.private), sum(plans.shared)
    held = private + product.points * (plans.shares_left * plans.strides[0] + plans.shares_right * plans.strides[1])
    own = (1 - plans.shares_left) * plans.strides[0] + (1 - plans.shares_right) * plans.strides[1] + height * width
    counts["shared writes"] += shared
    common = sum(plans.encoded) + plans.shared[2]
    counts["shared reads"] += sum(reads) * overflow(private + common, NEAR)
    counts["spills"] += visits * own * overflow(held, NEAR)
    counts["far reads"] += sum(reads) * overflow(common, _FAR)
    counts["far writes"] += shared * overflow(shared, _FAR)
    # Threads wait for the last item, and few items leave the cores of a large machine with nothing to do.
    items = product.groups * plans.parts * rows * cols
    counts["idle"] += counts["multiply-adds"] * np.where(items % 2, 1, 0.5) / items
    return counts


def cycles(counts: dict[str, np.ndarray]) -> np.ndarray:
    """Weigh counts of work."""
    return np.sum([CYCLES[name] * count for name, count in counts.items()], 0)


def overflow(size: np.ndarray | int, cache: int) -> np.ndarray:
    """Give the share of so many floats that a cache does not hold."""
    return 1 - cache / np.maximum(size, cache)


def issue_slots(tall: int, wide: int) -> float:
    """Give the time of a step of a register block: it is bound by multiplying, by loading, or by latency."""
    return max(tall * wide, 1.15 * (tall + wide), 9) + 0.3 * (tall + wide)


def _register_block(product: Product, target: Target) -> tuple[int, int]:
    rows, vectors = product.rows.runs * product.rows.length, product.cols.vectors
    shapes = [(tall, wide) for wide in range(1, 5) for tall in range(1, 13) if (tall + 1) * wide < target.registers]
    return min(shapes, key=lambda each: blocks(rows, each[0]) * blocks(vectors, each[1]) * issue_slots(*each))


def _sizes(side: Slots, multiple: int, values: list[int]) -> list[int]:
    """Give the vectors in blocks of at most about so many values, evened out. They hold whole runs if they can."""
    sizes = set()
    for most in (max(each // side.width, 1) for each in values):
        if most >= side.per_run:
            size = blocks(side.runs, blocks(side.runs, most // side.per_run)) * side.per_run
        else:
            size = blocks(side.per_run, blocks(side.per_run, most))
        sizes.add(min(round_up(size, multiple), side.vectors))
    return sorted(sizes)

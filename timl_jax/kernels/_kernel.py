"""What a kernel is made of: buffers, and stages of work that is cut into items."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from timl_jax.kernels._language import ADDRESS, INDEX, Code, Index, Pointer, least, unravel

_ELEMENTS = {"float32": "float", "int32": "i32", "int8": "i8", "uint8": "i8", "bool": "i8"}
# The floats that an item of a streaming kernel covers: enough to hide the cost of claiming it.
ITEM_FLOATS = 2**13
# The floats in a cache line.
LINE = 16
# In the shape of an input, a size that the code does not depend on.
ANY_SIZE = -1


class Target(NamedTuple):
    """The floats in a vector register, and the number of registers."""

    lanes: int
    registers: int


class Buffer(NamedTuple):
    """An array in row-major order."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    def takes(self, given: Buffer) -> bool:
        """Tell whether an array fits."""
        return given == self or (self.shape == (ANY_SIZE,) and (len(given.shape), given.dtype) == (1, self.dtype))


class Span(NamedTuple):
    """A range of indices."""

    start: Index
    stop: Index

    @classmethod
    def of(cls, block: Index, size: int, total: int) -> Span:
        """Give one block of `range(total)` when that is cut into blocks of `size`."""
        return cls(0, total) if size >= total else cls(block * size, least(block * size + size, total))


class Stage(NamedTuple):
    """`body(code, *item, scratch, *buffers)` for each item of a grid, on any thread and in any order."""

    grid: tuple[int, ...]
    body: Callable[..., None]

    @property
    def items(self) -> int:
        """The number of items."""
        return math.prod(self.grid)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Stages that run one after another. Their buffers are the inputs, the outputs and the shared scratch.

    No item may depend on which thread runs it, or on what scratch memory held before. Two items may write to one
    place only if they write the same bits.

    Attributes:
        name: what profilers show, before the digest of the code.
        shared: the floats of scratch that pass from one stage to the next.
        private: the floats of scratch that each thread has.
        cycles: about how long it takes on one core, which decides how many threads are worth waking.
        overwrites: the places of an input and of the output that takes its memory. XLA copies it if it is still needed.
    """

    name: str
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    stages: Sequence[Stage]
    cycles: float
    shared: int = 0
    private: int = 0
    overwrites: tuple[int, int] | None = None

    @property
    def buffers(self) -> list[Buffer]:
        """All that the stages are given."""
        return [*self.inputs, *self.outputs, *[Buffer((self.shared,))] * bool(self.shared)]

    @property
    def items(self) -> int:
        """The number of items in all the stages."""
        return sum(stage.items for stage in self.stages)

    def stacked(self, stack: tuple[int, ...]) -> Kernel:
        """Give the kernel that does the same at each index of some more leading axes of every input and output."""
        if not stack:
            return self
        count, shared = math.prod(stack), round_up(self.shared, 16)
        sizes = [math.prod(buffer.shape) for buffer in (*self.inputs, *self.outputs)] + [shared] * bool(shared)

        def body(stage: Stage, code: Code, member: Index, *arguments: Any) -> None:
            buffers = (each + member * size for each, size in zip(arguments[-len(sizes) :], sizes, strict=True))
            stage.body(code, *arguments[: -len(sizes)], *buffers)

        return dataclasses.replace(
            self,
            inputs=[Buffer(stack + shape, dtype) for shape, dtype in self.inputs],
            outputs=[Buffer(stack + shape, dtype) for shape, dtype in self.outputs],
            stages=[Stage((count, *stage.grid), functools.partial(body, stage)) for stage in self.stages],
            cycles=self.cycles * count,
            shared=shared * count,
        )

    def functions(self, lanes: int) -> tuple[Code, Code]:
        """Write `run(item, scratch, buffers)`, and `stop(item)`, which gives the end of that item's stage."""
        run = Code("run", lanes, INDEX, ADDRESS, ADDRESS)
        item, scratch, table = run.arguments
        buffers = [
            Pointer((Pointer(table, "ptr") + place).scalar(), _ELEMENTS[buffer.dtype])
            for place, buffer in enumerate(self.buffers)
        ]
        bounds = list(itertools.accumulate((stage.items for stage in self.stages), initial=0))
        for stage, start in zip(self.stages, bounds, strict=False):
            with run.when((item - start).within(stage.items)):
                stage.body(run, *unravel(item - start, *stage.grid), Pointer(scratch), *buffers)
        run.give()
        return run, _stops(bounds)


def _stops(bounds: Sequence[int]) -> Code:
    code = Code("stop", 1, INDEX, result=INDEX)
    found = code.index(0)
    for start, stop in itertools.pairwise(bounds):
        found = (code.arguments[0] >= start).pick(stop, found)
    code.give(found)
    return code


def blocks[Count: (int, np.ndarray)](total: Count, size: Count | int) -> Count:
    """Count the blocks of `size` that cover `total`."""
    return -(-total // size)


def round_up[Count: (int, np.ndarray)](total: Count, size: Count | int) -> Count:
    """Round up to a multiple of `size`."""
    return blocks(total, size) * size


def pieces(code: Code, size: int, step: int) -> Iterator[tuple[Index, int]]:
    """Loop over `range(size)` in steps that do not overlap, and give the start and the length of each."""
    for piece in code.range(size // step):
        yield piece * step, step
    if size % step:
        yield size - size % step, size % step


def vector_start(vector: Index, size: int, lanes: int) -> Index:
    """Give where one of the vectors that cover `size` values starts.

    The last overlaps the one before it, so that all have `min(size, lanes)` lanes and one piece of code serves.
    """
    return vector * lanes if size % lanes == 0 else least(vector * lanes, max(size - lanes, 0))

"""The sides and the blocks of the matrices that images and weights are turned into."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from timl_jax.kernels._kernel import Span, blocks
from timl_jax.kernels._language import Code, Index, Pointer, least, most


class Slots(NamedTuple):
    """A side of a matrix: `runs` runs of `length` values, each cut into vectors."""

    runs: int
    length: int
    lanes: int

    @property
    def per_run(self) -> int:
        """The vectors in a run."""
        return blocks(self.length, self.lanes)

    @property
    def vectors(self) -> int:
        """The vectors in all."""
        return self.runs * self.per_run

    @property
    def width(self) -> int:
        """The lanes that a vector uses."""
        return min(self.length, self.lanes)

    def values(self, span: Span) -> Span:
        """Give the values that a span of vectors holds, counted with no gaps between the runs."""
        return Span(*(end // self.per_run * self.length + end % self.per_run * self.lanes for end in span))

    def most_values[Count: (int, np.ndarray)](self, vectors: Count) -> Count:
        """Bound the values in a block, when this side is cut into blocks of so many vectors."""
        gaps = (vectors % self.per_run == 0) * (vectors // self.per_run) * (self.per_run * self.width - self.length)
        return vectors * self.width - gaps


class Block(NamedTuple):
    """The same part of one matrix for each point of a tile, in scratch memory.

    Attributes:
        at: from a row and a column of the part to their address in the first matrix.
        stride: the floats from one matrix to the next.
    """

    at: Callable[[Index, Index], Pointer]
    stride: int


class Move(Protocol):
    """A transform between part of one group of an array, and a block."""

    def __call__(self, code: Code, array: Pointer, group: Index, rows: Span, cols: Span, block: Block) -> None:
        """Write the transform, for spans of the vectors of the matrices' two sides."""


def by_run(code: Code, span: Span, runs: int, length: int, unroll: int = 1) -> Iterator[tuple[Index, Index]]:
    """Loop over a span of `range(runs · length)` as (run, place in the run)."""
    start, stop = span
    if runs == 1:
        yield from ((0, place) for place in code.range(start, stop, unroll=unroll))
    elif length == 1:
        yield from ((run, 0) for run in code.range(start, stop))
    else:
        whole = isinstance(start, int) and isinstance(stop, int) and start % length == stop % length == 0
        for run in code.range(start // length, (stop + (length - 1)) // length):
            ends = (0, length) if whole else (most(start - run * length, 0), least(stop - run * length, length))
            yield from ((run, place) for place in code.range(*ends, unroll=unroll))

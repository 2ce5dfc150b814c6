"""Weights as matrices of (input channel, output channel): one for each point of a tile, and each group."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from timl_jax.kernels._conv._slots import Block, Slots, by_run
from timl_jax.kernels._conv._tiling import Tiling
from timl_jax.kernels._conv._toom_cook import multiply_by
from timl_jax.kernels._kernel import Span, vector_start
from timl_jax.kernels._language import Code, Index, Pointer, Type, Value, most, unravel


@dataclasses.dataclass(frozen=True)
class WeightMatrices:
    """The weights of a tiled convolution.

    Attributes:
        shape: the (filters, channels, rows, cols) of one group.
        steps: the floats from one index to the next along each of those.
        reverse: whether the convolution runs backward, from filters to channels.
        inputs: the matrices' rows. `outputs` are their columns.
    """

    shape: tuple[int, int, int, int]
    steps: Sequence[int]
    reverse: bool
    rows: Tiling
    cols: Tiling
    inputs: Slots
    outputs: Slots

    @property
    def strides(self) -> tuple[int, int]:
        """The floats from one input channel to the next, and from one output channel to the next."""
        filters, channels = self.steps[:2]
        return (filters, channels) if self.reverse else (channels, filters)

    def encode(self, code: Code, array: Pointer, group: Index, rows: Span, cols: Span, block: Block) -> None:
        """Transform some filters into a block."""
        for each in self._filters(code, array, group, rows, cols, block):
            multiply_by(code, self.rows.matrices.w, self.cols.matrices.w, each.read_tap, each.write_point)

    def decode(self, code: Code, array: Pointer, group: Index, rows: Span, cols: Span, block: Block) -> None:
        """Transform a block back into filters, by the adjoint of `encode`."""
        for each in self._filters(code, array, group, rows, cols, block):
            multiply_by(code, self.rows.matrices.w.T, self.cols.matrices.w.T, each.read_point, each.write_tap)

    def _filters(
        self, code: Code, array: Pointer, group: Index, rows: Span, cols: Span, block: Block
    ) -> Iterator[_Filters]:
        """Loop over input channels and vectors of output channels."""
        entries, phases = zip(self.rows.taps.shape[:2], self.cols.taps.shape[:2], strict=True)
        values, length = self.inputs.values(rows), self.shape[0 if self.reverse else 1]
        inputs = functools.partial(by_run, code, values, math.prod(entries), length)
        outputs = functools.partial(by_run, code, cols, self.outputs.runs, self.outputs.per_run)
        # The inner loop is the one that moves through memory in small steps.
        if self.strides[1] < self.strides[0]:
            pairs = ((each, other) for each in inputs() for other in outputs())
        else:
            pairs = ((each, other) for other in outputs() for each in inputs())
        for (entry, channel), (phase, vector) in pairs:
            start = vector_start(vector, self.outputs.length, self.outputs.lanes)
            first = (
                array + group * (self.shape[0] * self.steps[0]) + channel * self.strides[0] + start * self.strides[1]
            )
            point = block.at(
                entry * length + channel - values.start, phase * self.outputs.per_run + vector - cols.start
            )
            yield _Filters(self, first, unravel(entry, *entries), unravel(phase, *phases), point, block.stride)


class _Filters(NamedTuple):
    """A vector of filters: their first tap, their entries along each axis, and their first point."""

    weights: WeightMatrices
    first_tap: Pointer
    entries: Sequence[Index]
    phases: Sequence[Index]
    first_point: Pointer
    stride: int

    def read_tap(self, i: Index, j: Index) -> Value:
        address, exists = self._tap(i, j)
        return exists.pick(address.gather(self.weights.strides[1], self.weights.outputs.width), 0)

    def write_tap(self, i: Index, j: Index, value: Value) -> None:
        address, exists = self._tap(i, j)
        with value.code.when(exists):
            address.scatter(value, self.weights.strides[1], self.weights.outputs.width)

    def read_point(self, p: Index, q: Index) -> Value:
        return self._point(p, q).load()

    def write_point(self, p: Index, q: Index, value: Value) -> None:
        self._point(p, q).store(value)

    def _point(self, p: Index, q: Index) -> Pointer:
        return self.first_point + q * self.stride + p * (len(self.weights.cols.matrices.w) * self.stride)

    def _tap(self, i: Index, j: Index) -> tuple[Pointer, Value]:
        """Give the address of a place in the filters, and whether it has a tap or is a zero that fills them up."""
        code, address = self.first_tap.address.code, self.first_tap
        exists = code.constant(1, Type("i1"))
        axes = (self.weights.rows, i, self.weights.steps[2]), (self.weights.cols, j, self.weights.steps[3])
        for (tiling, place, step), entry, phase in zip(axes, self.entries, self.phases, strict=True):
            _, phases, window = tiling.taps.shape
            tap = code.lookup(tiling.taps.ravel().tolist(), (entry * phases + phase) * window + place)
            if tiling.taps.min() < 0:
                tap, exists = most(tap, 0), exists & (code.index(tap) >= 0)
            address += tap * step
        return address, exists

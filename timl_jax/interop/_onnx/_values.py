"""ONNX values as the outputs of layers. A transpose or an expansion becomes a layer only when something needs it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from timl_jax import layers as L
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.interop._onnx._draft import Draft
from timl_jax.net import bounded_shape

MAX_REPEATS = 2**16


def plain_order(rank: int, batch_axis: int | None = 0) -> tuple[int, ...]:
    """Give the order in which a layer's axes follow each other, with the batch anywhere among them."""
    if batch_axis is None:
        return tuple(range(1, rank + 1))
    return (*range(1, batch_axis + 1), 0, *range(batch_axis + 1, rank))


@dataclasses.dataclass(frozen=True)
class OnnxValue:
    """A value that depends on the image.

    Attributes:
        key: the layer that computes it.
        order: for each of its axes, that of the layer's output, whose batch is axis 0. A batch of one may be missing.
        shape: its shape in the file. An axis that is longer than the layer's is a repeat.
        batch: the file's batch size, or 1 if that is free.
    """

    draft: Draft
    key: str
    order: tuple[int, ...]
    shape: Shape
    batch: int

    @property
    def rank(self) -> int:
        """The number of its axes."""
        return len(self.order)

    @property
    def batch_axis(self) -> int | None:
        """Where the batch is."""
        return self.order.index(0) if 0 in self.order else None

    @property
    def example(self) -> Shape:
        """The shape that its layer gives."""
        return self.draft.shapes[self.key]

    def place(self, axis: int) -> int:
        """Give an axis that may count from the end as a place in `shape`."""
        if not -self.rank <= axis < self.rank:
            raise ArgumentError(f"axis {axis} is not an axis of its input {self.shape}")
        return axis % self.rank

    def own_axis(self, axis: int) -> int:
        """Give the axis of one example of its layer that an axis stands for."""
        if self.place(axis) == self.batch_axis:
            raise ArgumentError("it works across the batch, which is not supported")
        return self.order[axis] - 1

    def at(self, key: str, order: Sequence[int] | None = None) -> OnnxValue:
        """Give another layer's output, by default with the axes in the same order."""
        order, sizes = tuple(self.order if order is None else order), (self.batch, *self.draft.shapes[key])
        return OnnxValue(self.draft, key, order, tuple(sizes[axis] for axis in order), self.batch)

    def through(self, layer: L.Layer, *others: OnnxValue, **weights: np.ndarray | None) -> OnnxValue:
        """Apply a layer that keeps the rank. Other inputs must have the same order."""
        return self.at(self.draft.add(layer, *(each.whole().key for each in (self, *others)), **weights))  # type: ignore[arg-type]

    def expanded(self, shape: Sequence[int]) -> OnnxValue:
        """Broadcast with a shape."""
        x = self.with_rank(len(shape))
        wide = bounded_shape(np.broadcast_shapes(x.shape, tuple(shape)))
        if x.batch_axis is not None and wide[x.batch_axis] != x.batch:
            raise ArgumentError("it repeats the batch, which is not supported")
        return dataclasses.replace(x, shape=wide)

    def with_rank(self, rank: int) -> OnnxValue:
        """Put axes of size 1 in front until it has so many."""
        return self.unsqueezed(range(rank - self.rank)) if rank > self.rank else self

    def whole(self) -> OnnxValue:
        """Have its layer hold every repeat."""
        x = self.at(self.key)
        for axis, (own, wanted) in enumerate(zip(x.shape, self.shape, strict=True)):
            if own != wanted:
                x = x.tiled(axis, wanted)
        return x

    def tiled(self, axis: int, times: int) -> OnnxValue:
        """Repeat it whole along an axis."""
        if not 0 < times * self.shape[axis] <= MAX_REPEATS:
            raise ArgumentError(
                f"it repeats an axis to {times * self.shape[axis]:,}, past the limit of {MAX_REPEATS:,}"
            )
        return self.through(L.Gather(tuple(range(self.shape[axis])) * times, axis=self.own_axis(axis)))

    def transposed(self, axes: Sequence[int]) -> OnnxValue:
        """Put its axes in another order."""
        if sorted(axes) != list(range(self.rank)):
            raise ArgumentError(f"{list(axes)} is no order of the axes of its input {self.shape}")
        order, shape = (tuple(each[axis] for axis in axes) for each in (self.order, self.shape))
        return dataclasses.replace(self, order=order, shape=shape)

    def arranged(self, order: Sequence[int] | None = None) -> OnnxValue:
        """Give the same value from a layer whose axes have some order, which by default is the file's."""
        order = plain_order(self.rank) if order is None else tuple(order)
        batch_axis = order.index(0) if 0 in order else None
        x = self if batch_axis == self.batch_axis else self.reshaped(self.shape, batch_axis)
        if x.order == order:
            return x
        axes = tuple(x.order[order.index(axis)] - 1 for axis in sorted(order) if axis)
        return dataclasses.replace(x, key=x.draft.add(L.Transpose(axes), x.key), order=order)

    def as_channels(self, axis: int) -> OnnxValue:
        """Give the same value from a layer whose channels are this axis."""
        first = self.own_axis(axis) + 1
        return self.arranged([1 if each == first else each + (0 < each < first) for each in self.order])

    def reshaped(self, shape: Sequence[int], batch_axis: int | None) -> OnnxValue:
        """Reshape it, with the batch at some axis."""
        x, shape = self.whole().arranged(plain_order(self.rank, self.batch_axis)), tuple(shape)
        moved = batch_axis is None or math.prod(shape[:batch_axis]) != math.prod(x.shape[: x.batch_axis])
        if (moved and x.batch > 1) or (batch_axis is not None and shape[batch_axis] != x.batch):
            raise ArgumentError(f"it mixes the examples of a batch of {x.batch}, as {shape}, which is not supported")
        example, key = tuple(size for axis, size in enumerate(shape) if axis != batch_axis) or (1,), x.key
        if isinstance(earlier := x.draft.layers.get(key), L.Reshape | L.Flatten):
            key = earlier.inputs[0]
        if example != x.draft.shapes[key]:
            # A head of class scores may get another width, and a row of all the pixels another length.
            to = (-1, *example[1:]) if math.prod(example[1:]) == 1 else example
            to = (to[0], -1) if len(to) == 2 and to[0] == x.draft.shapes[key][0] else to
            key = x.draft.add(L.Flatten() if len(to) == 1 else L.Reshape(to), key)
        return x.at(key, plain_order(len(shape), batch_axis))

    def regrouped(self, shape: Sequence[int]) -> OnnxValue:
        """Reshape it, with the batch at the first axis that can hold it."""
        if math.prod(shape) != math.prod(self.shape) or min(shape, default=1) < 1:
            raise ArgumentError(f"its input {self.shape} does not fill the shape {tuple(shape)}")
        if self.batch == 1:
            return self.reshaped(shape, 0 if shape and shape[0] == 1 else None)
        return self.reshaped(shape, list(shape).index(self.batch) if self.batch in shape else None)

    def squeezed(self, axes: Sequence[int]) -> OnnxValue:
        """Drop some axes of size 1."""
        kept = sorted(set(range(self.rank)) - set(map(self.place, axes)))
        shape = [self.shape[axis] for axis in kept]
        if math.prod(shape) != math.prod(self.shape):
            raise ArgumentError(f"the axes {list(axes)} of its input {self.shape} are not all of size 1")
        return self.reshaped(shape, kept.index(self.batch_axis) if self.batch_axis in kept else None)

    def unsqueezed(self, axes: Sequence[int]) -> OnnxValue:
        """Add axes of size 1, at these places of the result."""
        shape = np.expand_dims(np.broadcast_to(False, self.shape), tuple(axes)).shape
        old = sorted(set(range(len(shape))) - {axis % len(shape) for axis in axes})
        return self.reshaped(shape, None if self.batch_axis is None else old[self.batch_axis])

    def taken(self, axis: int, places: Sequence[int]) -> OnnxValue:
        """Choose some places along an axis."""
        if not isinstance(places, range) and len(places) > 0:
            steps = set(np.diff(places).tolist()) or {1}
            places = range(places[0], places[-1] + 1, *steps) if len(steps) == 1 and min(steps) > 0 else tuple(places)
        if not isinstance(places, range):
            return self.through(L.Gather(places, axis=self.own_axis(axis)))
        if places == range(size := self.shape[axis]):
            return self
        # An open end still holds at another input size.
        stop = places.stop if 0 <= places.start + len(places) * places.step < size or not places else None
        return self.through(L.Slice(places.start, stop, places.step, axis=self.own_axis(axis)))

    def aligned(self, constant: np.ndarray) -> np.ndarray:
        """Give a constant of at most its rank, which broadcasts with it, with the axes of one example of its layer."""
        constant = constant.reshape((1,) * (self.rank - constant.ndim) + constant.shape)
        if (axis := self.batch_axis) is not None:
            if constant.shape[axis] > 1 and np.diff(constant, axis=axis).any():
                raise ArgumentError("its constant differs between the examples of a batch, which is not supported")
            constant = constant.take(0, axis)
        return np.atleast_1d(np.transpose(constant, np.argsort([each for each in self.order if each]).tolist()))


class Raveled(OnnxValue):
    """The rows of a fixed batch, which the file has joined into one vector. PyTorch's `as_strided` gathers from it."""

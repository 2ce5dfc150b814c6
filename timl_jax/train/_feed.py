"""An epoch's batches, in blocks of many steps."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import wait
from typing import NamedTuple

import jax
import numpy as np

from timl_jax import _checks
from timl_jax._checks import ArraySource
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._interrupts import in_background
from timl_jax.data import Dataset
from timl_jax.data.internal import RawBatch, as_batches, image_digests, on_disk
from timl_jax.model import Model, Objective, padded
from timl_jax.train._sharding import Placement

_RESIDENT_BYTES, _BLOCK_BYTES, _BLOCK_STEPS = 2**31, 2**23, 128
_RECORDED_EPOCHS = 3
# More than the 19 batches that a running average with the default momentum amounts to.
_SAMPLE_BATCHES, _SAMPLE_BYTES = 32, 2**28


class StepBlock(NamedTuple):
    """The steps in `todo` of some (steps, batch) `rows`, in which -1 marks padding.

    `images` and `labels` are the whole data set, which `rows` indexes, or are themselves (steps, batch, ...).
    """

    images: jax.Array
    labels: jax.Array
    rows: jax.Array
    todo: range


class Source:
    """Training data, before it is matched to a model: a `Dataset`, or any re-iterable of (images, labels).

    Attributes:
        sample: the whole `Dataset`, or the iterable's first batches.
        steps: the number of batches in an epoch.
    """

    def __init__(
        self, data: Dataset | Iterable[RawBatch], batch_size: int | None, usual: Callable[[Dataset], int]
    ) -> None:
        self.data = data
        if isinstance(data, Dataset):
            self.batch_size = usual(data) if batch_size is None else batch_size
            self.batch_size = min(_checks.integer("batch_size", self.batch_size), max(len(data), 1))
            self.sample, self.steps = data, math.ceil(len(data) / self.batch_size)
            return
        if isinstance(data, Iterator):
            raise DTypeError(
                "train must give its batches afresh each time it is iterated, but an iterator gives them once"
            )
        first, batches = [], as_batches("train", data)
        for batch in batches:
            first.append(batch)
            if len(first) == 16 or len(first) * batch.images.size > 2**22:
                break
        if len({(each.image_shape, each.labels.shape[1:]) for each in first}) > 1:
            raise ArgumentError("train must give images of one shape throughout")
        images, labels = zip(*((each.images, each.labels) for each in first), strict=True)
        self.sample = Dataset(np.concatenate(images), np.concatenate(labels))
        self.batch_size = max(map(len, first))
        if batch_size not in (None, self.batch_size):
            raise ArgumentError(f"batch_size is {batch_size}, but train gives its own batches of {self.batch_size}")
        try:
            self.steps = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.steps = len(first) + sum(1 for _ in batches)


class Feed:
    """Puts a source's batches on the devices: once if they fit on one, and otherwise a block ahead."""

    def __init__(self, source: Source, model: Model, objective: Objective, placement: Placement, seed: int) -> None:
        self.source, self.placement = source, placement
        self.seed = _checks.within("seed", _checks.integer("seed", seed, 0), 0, 2**63 - 1)
        self.check = functools.partial(model.checked_data, objective=objective)
        self.data = self.check(source.sample)
        self.width, self.own = placement.own_examples(source.batch_size)
        self.example_bytes = self.data.images[:1].nbytes + self.data.labels[:1].nbytes
        self.resident, self.recording = None, not isinstance(source.data, Dataset)
        self.kept: dict[int, tuple[np.ndarray, ...]] = {}
        self.digests = [] if self.recording else [image_digests(self.data.images)]
        if isinstance(source.data, Dataset) and placement.axis_name is None:
            arrays = self.data.images, self.data.labels
            if not any(map(on_disk, arrays)) and len(self.data) * self.example_bytes <= _RESIDENT_BYTES:
                self.resident = placement.split(arrays)

    def recorded(self, model: Model) -> Model:
        """Add to a model's record all the images of a `Dataset`, or those that an iterable has given so far."""
        if not self.digests:
            return model
        return dataclasses.replace(
            model, trained_on=model.trained_on.including(np.concatenate(self.digests), self.data.image_shape[1:])
        )

    def blocks(self, epoch: int, start: int) -> Generator[StepBlock]:
        """Give an epoch's steps from `start` on."""
        if self.resident is not None:
            images, labels = self.resident
            yield StepBlock(images, labels, self.placement.split(self._rows(epoch)), range(start, self.source.steps))
            return
        batches = self._drawn(epoch, start) if isinstance(self.source.data, Dataset) else self._given(start)
        yield from self._placed(batches)

    def some_batches(self) -> Generator[tuple[np.ndarray, ...]]:
        """Give the arguments of `batch_at` for a few batches from all over an epoch.

        Those of an iterable were kept as they passed, since iterating it again would change its later epochs.
        """
        if not isinstance(self.source.data, Dataset) and not self.kept:
            collections.deque(self._given(0), maxlen=0)
        kept = (self.kept[place] for place in sorted(self.kept))
        with contextlib.closing(self._placed(kept) if self.kept else self.blocks(0, 0)) as blocks:
            batches = ((np.int32(index), *block[:3]) for block in blocks for index in block.todo)
            yield from itertools.islice(batches, _SAMPLE_BATCHES)

    def sample(self, count: int) -> Iterator[Dataset]:
        """Give about `count` examples from all over an epoch, in parts. An iterable is read once for them."""
        if isinstance(self.source.data, Dataset):
            yield self.data[np.sort(np.random.default_rng(self.seed).permutation(len(self.data))[:count])]
            return
        stride = max(self.source.steps * self.source.batch_size // count, 1)
        yield from map(self.check, itertools.islice(as_batches("train", self.source.data), 0, None, stride))

    def targets(self) -> ArraySource:
        """Give all the targets of a `Dataset`, or some from all over an iterable's epoch, which may be sorted."""
        if isinstance(self.source.data, Dataset):
            return self.data.labels
        count = max(_SAMPLE_BYTES // self.data.labels[:1].nbytes, 1)
        return np.concatenate([np.array(part.labels) for part in self.sample(count)])

    def _placed(self, batches: Generator[tuple[np.ndarray, ...]]) -> Generator[StepBlock]:
        steps = min(max(_BLOCK_BYTES // (self.width * self.example_bytes), 1), _BLOCK_STEPS, self.source.steps)
        # A loader starts its workers with its first batch, and should do so from the caller's thread.
        stacked, ahead = self._stack(batches, steps), None
        try:
            while stacked:
                ahead = in_background(functools.partial(self._stack, batches, steps))
                images, labels, rows = self.placement.split(stacked[0])
                yield StepBlock(images, labels, rows, range(stacked[1]))
                stacked = ahead.result()
        finally:
            wait([ahead] if ahead else [])
            batches.close()

    def _rows(self, epoch: int) -> np.ndarray:
        """Shuffle the examples into (steps, width), the same in every process."""
        steps, batch_size = self.source.steps, self.source.batch_size
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.data)).astype(np.int32)
        rows = np.pad(order, (0, steps * batch_size - len(order)), constant_values=-1).reshape(steps, batch_size)
        return np.pad(rows, ((0, 0), (0, self.width - batch_size)), constant_values=-1)

    def _drawn(self, epoch: int, start: int) -> Generator[tuple[np.ndarray, ...]]:
        for rows in self._rows(epoch)[start:]:
            real = np.where(rows < 0, rows[0], rows)[self.own]
            yield self.data.images[real], self.data.labels[real], rows[self.own]

    def _given(self, start: int) -> Generator[tuple[np.ndarray, ...]]:
        count, batches = 0, as_batches("train", self.source.data)
        wanted = min(max(_SAMPLE_BYTES // (self.width * self.example_bytes), 2), _SAMPLE_BATCHES)
        spread = set(np.linspace(0, self.source.steps - 1, wanted).round().astype(int).tolist())
        for count, batch in enumerate(map(self.check, itertools.islice(batches, self.source.steps)), 1):
            if len(batch) > self.source.batch_size or batch.images.dtype != self.data.images.dtype:
                raise ArgumentError(
                    f"the first batches had up to {self.source.batch_size} {self.data.images.dtype} images, "
                    f"but a later one is {batch!r}"
                )
            if self.recording:
                self.digests.append(image_digests(batch.images, of_files_only=True))
            rows = np.where(np.arange(self.width) < len(batch), 0, -1).astype(np.int32)
            own = tuple(padded(each, self.width)[self.own] for each in (batch.images, batch.labels, rows))
            if count - 1 in spread:
                self.kept[count - 1] = tuple(map(np.array, own))  # a loader may use its arrays again
            if count > start:
                yield own
        if count != self.source.steps or next(batches, None) is not None:
            raise ArgumentError(f"train must give {self.source.steps} batches in every epoch, as it did at first")
        # A loader that augments gives new images for ever, and the record must not grow with the epochs.
        self.recording &= len(self.digests) < _RECORDED_EPOCHS * self.source.steps

    def _stack(self, batches: Iterator[tuple[np.ndarray, ...]], steps: int) -> tuple[list[np.ndarray], int] | None:
        """Gather up to `steps` batches into arrays of exactly that length, so that nothing compiles again."""
        block, count = list[np.ndarray](), 0
        for count, batch in enumerate(itertools.islice(batches, steps), 1):
            block = block or [np.zeros((steps, *each.shape), each.dtype) for each in batch]
            for stack, each in zip(block, batch, strict=True):
                stack[count - 1] = each
        return (block, count) if count else None

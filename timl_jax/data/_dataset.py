"""Images with their labels."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from timl_jax import _checks, _tasks
from timl_jax._checks import ArraySource
from timl_jax._display import dimensions, listing, note
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._files import as_path
from timl_jax._tasks import TaskName
from timl_jax.data._classes import checked_names, matches, places_among
from timl_jax.data._digests import image_digests


class Rows:
    """Some rows of a memory-mapped array, which stay on the disk until they are indexed."""

    def __init__(self, source: ArraySource, rows: np.ndarray) -> None:
        self.source: ArraySource = source.source if isinstance(source, Rows) else source
        self.rows: np.ndarray = source.rows[rows] if isinstance(source, Rows) else rows
        self.shape, self.dtype, self.ndim = (len(rows), *source.shape[1:]), source.dtype, source.ndim

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = self.rows[first]
        return np.asarray(self.source[rows])[(*[slice(None)] * np.ndim(rows), *rest)]

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def on_disk(array: object) -> bool:
    """Tell whether an array is memory-mapped."""
    return isinstance(array, np.memmap | Rows)


def as_array(name: str, values: Any) -> Any:
    """Return a NumPy array of real numbers, leaving a memory-mapped one on the disk."""
    try:
        array = values if on_disk(values) else np.asarray(values)
    except ValueError:
        raise ArgumentError(f"{name} must all have one shape") from None
    if array.dtype.kind not in "biuf" and not _checks.is_float(array):
        raise DTypeError(f"{name} must be numbers, got {array.dtype}")
    return array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples held as two arrays, which may be memory-mapped.

    Attributes:
        images: NCHW; uint8 from files, and a user's floats stay floats. (N, H, W) gets a channel axis.
        labels: one class an example, one class a pixel, or one number for each of a net's outputs.
        class_names: the name of each class, or None.
        task: what the labels mean, as for `fit`; or None, to leave that to their kind.
        paths: each example's file, or None.
        ignore_label: a label that marks examples or pixels as unlabelled, or None.

    >>> timl.data.Dataset(np.zeros((4, 8, 8), np.uint8), [0, 1, 1, 0], ["no", "yes"])
    Dataset(4 images of 1x8x8 uint8, 2 classes: 'no', 'yes')
    """

    images: Any
    labels: Any
    class_names: Sequence[str] | None = None
    task: TaskName | None = dataclasses.field(default=None, kw_only=True)
    paths: Sequence[Path] | None = dataclasses.field(default=None, kw_only=True)
    ignore_label: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _checks.choice("task", self.task, (None, *_tasks.TASKS))
        images, labels = as_array("images", self.images), as_array("labels", self.labels)
        images = images[:, None] if images.ndim == 3 else images
        if images.ndim != 4:
            raise ArgumentError(f"images must be (examples, channels, height, width), got shape {images.shape}")
        if labels.ndim == 0 or len(labels) != len(images):
            raise ArgumentError(f"there are {len(images)} images, but labels has shape {labels.shape}")
        labels = labels.astype(np.uint8) if labels.dtype == bool else labels
        vars(self).update(images=images, labels=labels, class_names=checked_names(self.class_names))
        if self.paths is not None:
            vars(self).update(paths=tuple(map(as_path, self.paths)))
            if len(self.paths) != len(images):
                raise ArgumentError(f"there are {len(images)} images, but {len(self.paths)} paths")
        if self.ignore_label is not None:
            vars(self).update(ignore_label=_checks.integer("ignore_label", self.ignore_label, -(2**31)))
        if self.class_names is not None and labels.ndim == 1 and self.has_classes:
            _checks.indices("labels", self._counted(np.asarray(labels)), 0, len(self.class_names))

    def _counted(self, labels: np.ndarray) -> np.ndarray:
        return labels if self.ignore_label is None else labels[labels != self.ignore_label]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> Dataset:
        """Select examples by a slice, a list of positions or a mask."""
        if not isinstance(rows, slice):
            rows = np.arange(len(self))[rows]
            if np.ndim(rows) != 1:
                raise DTypeError("index a Dataset with a slice, a list or a mask; for one image use .images[i]")
        images, labels = (
            Rows(array, np.arange(len(self))[rows]) if on_disk(array) else array[rows]
            for array in (self.images, self.labels)
        )
        paths = self.paths and [self.paths[row] for row in np.arange(len(self))[rows]]
        return dataclasses.replace(self, images=images, labels=labels, paths=paths)

    @property
    def has_classes(self) -> bool:
        """Whether the labels are class numbers, and not one number for each output."""
        picks_one = self.task is None or _tasks.named(self.task).picks_one
        return picks_one and self.labels.dtype.kind in "iu" and not self._has_columns

    @property
    def _has_columns(self) -> bool:
        """Whether the labels' second axis runs over the classes."""
        if self.labels.ndim not in (2, 4) or (self.task == "segmentation" and self.labels.ndim == 2):
            return False
        return self.class_names is None or self.labels.shape[1] == len(self.class_names)

    @property
    def image_shape(self) -> _checks.Shape:
        """One image's (channels, height, width)."""
        return tuple(self.images.shape[1:])

    @property
    def num_classes(self) -> int:
        """The number of class names or, without names, one more than the largest label."""
        if self.class_names is not None:
            return len(self.class_names)
        if self.has_classes:
            counted = (self._counted(part) for part in _tasks.in_parts(self.labels))
            return max((int(part.max()) + 1 for part in counted if part.size), default=0)
        if self._has_columns and self.task is not None and _tasks.named(self.task).has_classes:
            return self.labels.shape[1]
        raise DTypeError(f"the labels are {self.labels.dtype} targets, not classes")

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Return (the rest, a held-out `fraction`), with each class in proportion and never all held out.

        Exact copies of an image stay on one side, unless no class has two different images.
        """
        held = held_out_rows(self, fraction, seed, image_digests(self.images))
        return self[~held], self[held]

    def with_class_order(self, class_names: Sequence[str] | None) -> Dataset:
        """Renumber the labels to match `class_names` by name. Without names on both sides, nothing changes."""
        if class_names is None or self.class_names is None or self.class_names == tuple(class_names):
            return self
        if self.task == "regression" and len(self.class_names) == len(class_names) == 1:
            if not matches(self.class_names, class_names):
                note(f"the model gives {class_names[0]!r}, which is compared with {self.class_names[0]!r}")
            return dataclasses.replace(self, class_names=class_names)
        places = places_among(self.class_names, class_names)
        if self.has_classes and places == list(range(len(places))):
            return dataclasses.replace(self, class_names=class_names)  # masks may stay on the disk
        labels = np.asarray(self.labels)
        if self.has_classes:
            named = (labels >= 0) & (labels < len(places)) & (labels != self.ignore_label)
            ordered: np.ndarray = np.where(named, np.array(places, np.int32).take(labels, mode="clip"), labels)
        elif self._has_columns and len(places) == len(class_names):
            ordered = labels[:, np.argsort(places)]
        elif self._has_columns and self.task == "multi_label":
            lacking = [name for place, name in enumerate(class_names) if place not in places]
            note(f"the data does not mention {listing(lacking)}, so no image counts as having any")
            ordered = np.zeros((len(self), len(class_names), *labels.shape[2:]), labels.dtype)
            ordered[:, places] = labels
        else:
            raise ArgumentError(f"these targets need a column for each of the model's classes, {listing(class_names)}")
        return dataclasses.replace(self, labels=ordered, class_names=class_names)

    def sample(self, values: int = 2**22) -> np.ndarray:
        """Give a seeded sample of images from the whole set, about `values` numbers in all."""
        count = min(len(self), max(values // math.prod(self.image_shape), 8))
        return np.asarray(self.images[np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))])

    def __repr__(self) -> str:
        labels = f"labels {self.labels.dtype}{list(self.labels.shape)}"
        if self.class_names is not None:
            labels = described(self.task, self.class_names)
        labels = labels if self.task in (None, "classification") else f"{self.task}, {labels}"
        return f"Dataset({len(self):,} images of {dimensions(self.image_shape)} {self.images.dtype}, {labels})"


def described(task: TaskName | None, names: Sequence[str]) -> str:
    """Write the names of some classes, or of a regression's numbers."""
    return f"of {listing(names)}" if task == "regression" else f"{len(names)} classes: {listing(names)}"


def held_out_rows(
    data: Dataset, fraction: float, seed: int, digests: np.ndarray, barred: np.ndarray | bool = False
) -> np.ndarray:
    """Mark the examples to hold out. Those of one digest go together, and those that are `barred` never go."""
    _checks.within("fraction", fraction, 0, 1)
    strata = np.asarray(data.labels) if data.has_classes and data.labels.ndim == 1 else np.zeros(len(data))
    barred = np.broadcast_to(barred, len(data))
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    distinct, leaders = np.sort(firsts), firsts[groups]
    if len(distinct) == len(np.unique(strata[distinct])):
        distinct = leaders = np.arange(len(data))
    shuffled = np.random.default_rng(_checks.integer("seed", seed, 0)).permutation(len(distinct))
    order = distinct[np.lexsort((shuffled, barred[distinct], strata[distinct]))]
    _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    # Rounding the running total, not each class, keeps the sum right when classes are small.
    quotas = np.minimum(np.diff(np.round(np.cumsum(counts) * fraction), prepend=0), counts - 1)
    held = np.zeros(len(data), bool)
    held[order] = np.arange(len(order)) - np.repeat(starts, counts) < np.repeat(quotas, counts)
    if not held.any():
        raise ArgumentError(f"{len(data)} examples are too few to hold out {fraction:.0%} and keep every class")
    return held[leaders] & ~barred


class Splits(NamedTuple):
    """The parts of a data set. One that the source lacks is None.

    >>> train, validation, test = timl.data.load("digits")
    >>> len(train), validation, len(test)
    (1438, None, 359)
    """

    train: Dataset | None = None
    validation: Dataset | None = None
    test: Dataset | None = None

"""Images with their labels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from timl_jax import _checks
from timl_jax._display import dimensions, listing
from timl_jax._errors import ArgumentError, DTypeError


class Rows:
    """Some rows of a memory-mapped array, which stay on the disk until they are indexed."""

    def __init__(self, source: Any, rows: np.ndarray) -> None:
        self.source: Any = source.source if isinstance(source, Rows) else source
        self.rows: np.ndarray = source.rows[rows] if isinstance(source, Rows) else rows
        self.shape, self.dtype, self.ndim = (len(rows), *source.shape[1:]), source.dtype, source.ndim

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = self.rows[first]
        return np.asarray(self.source[rows])[(*[slice(None)] * np.ndim(rows), *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def on_disk(array: Any) -> bool:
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
        labels: one class an example, one class a pixel, or float targets.
        class_names: the name of each class, or None.

    >>> Dataset(np.zeros((4, 8, 8), np.uint8), [0, 1, 1, 0], ["no", "yes"])
    Dataset(4 images of 1x8x8 uint8, 2 classes: 'no', 'yes')
    """

    images: Any
    labels: Any
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        images, labels = as_array("images", self.images), as_array("labels", self.labels)
        images = images[:, None] if images.ndim == 3 else images
        if images.ndim != 4:
            raise ArgumentError(f"images must be (examples, channels, height, width), got shape {images.shape}")
        if labels.ndim == 0 or len(labels) != len(images):
            raise ArgumentError(f"there are {len(images)} images, but labels has shape {labels.shape}")
        labels = labels.astype(np.uint8) if labels.dtype == bool else labels
        vars(self).update(images=images, labels=labels, class_names=checked_names(self.class_names))
        if self.class_names is not None and labels.ndim == 1 and self.has_classes:
            _checks.indices("labels", labels, 0, len(self.class_names))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> "Dataset":
        """Select examples by a slice, a list of positions or a mask."""
        if not isinstance(rows, slice):
            rows = np.arange(len(self))[rows]
            if np.ndim(rows) != 1:
                raise DTypeError("index a Dataset with a slice, a list or a mask; for one image use .images[i]")
        images, labels = (
            Rows(array, np.arange(len(self))[rows]) if on_disk(array) else array[rows]
            for array in (self.images, self.labels)
        )
        return Dataset(images, labels, self.class_names)

    @property
    def has_classes(self) -> bool:
        """Whether the labels are integer classes, and not float targets."""
        return self.labels.dtype.kind in "iu"

    @property
    def image_shape(self) -> _checks.Shape:
        """One image's (channels, height, width)."""
        return tuple(self.images.shape[1:])

    @property
    def num_classes(self) -> int:
        """The number of class names or, without names, one more than the largest label."""
        if self.class_names is None and not self.has_classes:
            raise DTypeError(f"the labels are {self.labels.dtype} targets, not classes")
        return len(self.class_names or ()) or int(np.max(self.labels, initial=-1)) + 1

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Return (the rest, a held-out `fraction`), with each class in proportion and never all held out."""
        _checks.within("fraction", fraction, 0, 1)
        generator = np.random.default_rng(_checks.integer("seed", seed, 0))
        strata = np.asarray(self.labels) if self.has_classes and self.labels.ndim == 1 else np.zeros(len(self))
        order = np.lexsort((generator.permutation(len(self)), strata))
        _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
        # Rounding the running total, not each class, keeps the sum right when classes are small.
        quotas = np.minimum(np.diff(np.round(np.cumsum(counts) * fraction), prepend=0), counts - 1)
        held = np.zeros(len(self), bool)
        held[order] = np.arange(len(self)) - np.repeat(starts, counts) < np.repeat(quotas, counts)
        if not held.any():
            raise ArgumentError(f"{len(self)} examples are too few to hold out {fraction:.0%} and keep every class")
        return self[~held], self[held]

    def with_class_order(self, class_names: Sequence[str] | None) -> "Dataset":
        """Renumber the labels to match `class_names` by name. Without names on both sides, nothing changes."""
        if class_names is None or self.class_names is None or self.class_names == tuple(class_names):
            return self
        places = {name: place for place, name in enumerate(class_names)}
        if unknown := [name for name in self.class_names if name not in places]:
            raise ArgumentError(
                f"the model does not know the classes {listing(unknown)}; it has {listing(class_names)}. "
                "To train it on new classes, use model.with_classes(names)"
            )
        if not self.has_classes:
            raise ArgumentError(f"float targets must list their classes in the model's order, {listing(class_names)}")
        labels, table = (np.asarray(self.labels), np.array([places[name] for name in self.class_names], np.int32))
        named = (labels >= 0) & (labels < len(table))
        return Dataset(self.images, np.where(named, table.take(labels, mode="clip"), labels), class_names)

    def sample(self, values: int = 2**22) -> np.ndarray:
        """Give a seeded sample of images from the whole set, about `values` numbers in all."""
        count = min(len(self), max(values // math.prod(self.image_shape), 8))
        return np.asarray(self.images[np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))])

    def __repr__(self) -> str:
        labels = f"labels {self.labels.dtype}{list(self.labels.shape)}"
        if self.class_names is not None:
            labels = f"{len(self.class_names)} classes: {listing(self.class_names)}"
        return f"Dataset({len(self):,} images of {dimensions(self.image_shape)} {self.images.dtype}, {labels})"


def checked_names(class_names: Sequence[str] | None) -> tuple[str, ...] | None:
    """Return class names as distinct strings."""
    if class_names is None:
        return None
    names = () if isinstance(class_names, str | int) else tuple(map(str, class_names))
    if not names or len(set(names)) != len(names):
        raise ArgumentError(f"class names must be a list of distinct names, got {class_names!r:.200}")
    return names


class Splits(NamedTuple):
    """The parts of a data set. One that the source lacks is None."""

    train: Dataset | None = None
    validation: Dataset | None = None
    test: Dataset | None = None

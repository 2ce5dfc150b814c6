"""The record of the images that a model was trained on, which keeps them out of any held-out score."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.data import Dataset
from timl_jax.data.internal import held_out_rows, image_digests


class OldSplit(NamedTuple):
    """What format 1 recorded: how `timl train` split a set, a checksum of it, and those of a few training images."""

    fraction: float
    seed: int
    checksum: int
    samples: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Seen:
    """The sorted digests of training images, and each (height, width) that they had.

    All records compare equal, so that models that differ only in what they saw are pytrees of one structure.
    """

    digests: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, "<u8"), compare=False)
    sizes: tuple[Shape, ...] = dataclasses.field(default=(), compare=False)
    old_split: OldSplit | None = dataclasses.field(default=None, compare=False)

    def including(self, digests: np.ndarray, *sizes: Shape) -> Seen:
        """Give this record with some more images."""
        ordered = np.sort(np.concatenate([self.digests, digests]))
        distinct = np.concatenate([ordered[:1], ordered[1:][np.diff(ordered) > 0]])
        return dataclasses.replace(
            self, digests=distinct, sizes=tuple(dict.fromkeys((*self.sizes, *map(tuple, sizes))))
        )

    def among(self, digests: np.ndarray) -> np.ndarray:
        """Mark the images that were trained on."""
        return np.isin(digests, self.digests)

    def completed_by(self, data: Dataset) -> Seen:
        """If this is the set that a model of format 1 split, replace that split by the digests of its training part."""
        if self.old_split is None:
            return self
        fraction, seed, checksum, samples = self.old_split
        images = np.array([zlib.crc32(data.images[row].tobytes()) for row in range(len(data))], "<u4")
        if zlib.crc32(np.asarray(data.labels).tobytes(), zlib.crc32(images.tobytes())) == checksum:
            held = held_out_rows(data, fraction, seed, np.arange(len(data)))
            return Seen(self.digests, self.sizes).including(image_digests(data.images)[~held])
        if np.isin(samples, images).any():
            raise ArgumentError(
                "this data has images that the model was trained on, and has changed since it was split. A model of "
                "format 1 knows its held-out part only in the unchanged set; use other data, or `timl eval --all`"
            )
        return self

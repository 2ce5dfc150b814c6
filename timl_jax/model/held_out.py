"""The record of a split, by which a model knows the data that it was trained on."""

import dataclasses
import zlib

import numpy as np

from timl_jax._errors import ArgumentError
from timl_jax.data import Dataset

_FRACTION, _SAMPLES = 0.2, 64


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """The arguments of `Dataset.split`, a checksum of the whole set, and those of a few training images.

    Checksums are of pixels, so the data is recognised wherever it has been moved.
    """

    fraction: float
    seed: int
    checksum: int
    samples: tuple[int, ...]

    @classmethod
    def split(cls, data: Dataset, seed: int) -> tuple[Dataset, Dataset, "HeldOut"]:
        """Split `data`, and also return the record."""
        train, held_out = data.split(_FRACTION, seed=seed)
        samples = _image_checksums(train[:: max(len(train) // _SAMPLES, 1)])
        return train, held_out, cls(_FRACTION, seed, _checksum(data, _image_checksums(data)), tuple(samples.tolist()))

    def unseen(self, data: Dataset) -> Dataset:
        """Return the held-out part of the set that was split, and any other data whole."""
        images = _image_checksums(data)
        if _checksum(data, images) == self.checksum:
            return data.split(self.fraction, seed=self.seed)[1]
        if np.isin(self.samples, images).mean() > 0.25:
            raise ArgumentError(
                "this data has images that the model was trained on, but has changed since it was split, so its "
                "held-out part is unknown; evaluate on other data, or pass --all to score all of it"
            )
        return data


def _image_checksums(data: Dataset) -> np.ndarray:
    return np.array([zlib.crc32(data.images[row].tobytes()) for row in range(len(data))], "<u4")


def _checksum(data: Dataset, images: np.ndarray) -> int:
    return zlib.crc32(np.asarray(data.labels).tobytes(), zlib.crc32(images.tobytes()))

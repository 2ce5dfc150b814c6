"""Image files as a model's input."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from timl_jax._errors import ArgumentError, FileError, FormatError
from timl_jax.data import Transform, read_image
from timl_jax.data.internal import ImageSource, check_channels


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Files that are read a batch at a time, at a model's shape and in its range.

    Attributes:
        failures: by row, the error of each file that could not be read, or is in another range. It counts as black.
    """

    paths: Sequence[ImageSource]
    channels: int
    transform: Transform
    failures: dict[int, FileError] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.paths:
            check_channels(self.channels)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: slice) -> np.ndarray:
        pixels, framing = self.transform.pixels, self.transform.framing
        depth, wanted = pixels.file_depth, range(len(self))[rows]
        images = np.zeros((len(wanted), self.channels, *framing.size), f"uint{depth}" if depth else np.float32)
        for place, row in enumerate(wanted):
            try:
                image = read_image(self.paths[row], size=framing, channels=self.channels, depth=depth)
                pixels.check(image := pixels.from_files(image), files=True)
                images[place] = image
            except FileError as error:
                self.failures[row] = error.with_traceback(None)
            except ArgumentError as error:
                self.failures[row] = FormatError(f"{self.paths[row]!s}: {error}")
        return images

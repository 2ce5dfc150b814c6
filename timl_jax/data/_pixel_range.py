"""The range of a model's raw input: how it is measured, how files are scaled to it, and what is refused."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from timl_jax import _checks
from timl_jax._errors import ArgumentError, cure

# An image in 0..255 whose brightest pixel is darker than this could as well be in other units.
_DIM = 16


class PixelRange(NamedTuple):
    """The raw value of white, and the (lowest, highest) value in training. Either may be unknown."""

    white: int | None = None
    bounds: Sequence[float] | None = None

    @classmethod
    def of(cls, images: np.ndarray) -> PixelRange:
        """Measure a sample of training images."""
        if images.dtype == np.uint8:
            return cls(255)
        values, low, high = _finite(images)
        bounds = (low, high) if low < high else None
        if images.dtype == np.uint16:
            return cls(65535, bounds)
        for white, dimmest in ((1, 0), (255, _DIM - 1)):
            inside = low >= 0 and dimmest < high <= white
            # Noise and ringing pass both ends.
            nearly = white / 2 < high < 2 * white and -low < 0.1 * white + 3 * max(high - white, 0)
            if inside or (nearly and _excess(values, 0, white) < 0.02):
                return cls(white, bounds)
        return cls(None, bounds)

    @property
    def file_depth(self) -> Literal[8, 16] | None:
        """The bits a sample to read image files with. None is each file's own."""
        if self.white == 65535:
            return 16
        return 8 if self.white != 1 and self.bounds is None else None

    def from_files(self, images: np.ndarray) -> np.ndarray:
        """Scale what files hold so that their white is this one. Floats stay as they are."""
        if self.white is None or images.dtype not in (np.uint8, np.uint16):
            return images
        if (own := np.iinfo(images.dtype).max) == self.white:
            return images
        if self.white == 65535:
            return np.asarray(images, np.uint16) * np.uint16(257)
        return np.asarray(images) / np.float32(own / self.white)

    def check(self, images: np.ndarray, *, files: bool = False) -> None:
        """Refuse raw images that are plainly in another range. `files` says that `from_files` gave them."""
        if self == (None, None) or (self == (255, None) and images.dtype == np.uint8):
            return
        values, low, high = _finite(images)
        # A dark file is dark, and not in other units.
        advice = None if files and low >= 0 and high <= (self.white or 0) else self._against_white(values, low, high)
        if (low or high) and (advice := advice or self._against_bounds(values, low, high, files)):
            takes = f"pixels in 0..{self.white}"
            if self.bounds and (self.white is None or self.bounds[1] < self.white / 2):
                takes = f"values like those of its training, in {self.bounds[0]:.4g}..{self.bounds[1]:.4g}"
            advice = cure(advice, "use a model that was trained on files like these, or prepare them in Python")
            raise ArgumentError(f"the model takes {takes}, but these pixels are in {low:.4g}..{high:.4g}; {advice}")

    def _against_white(self, values: np.ndarray, low: float, high: float) -> str | None:
        """Give the cure for values that do not fit `white`."""
        if self.white is None:
            return None
        small = self.white > 1 and _checks.is_float(values) and max(-low, high) < _DIM
        if small and low >= 0:
            if high <= 1:
                return f"multiply them by {self.white}"
            faint = high < (self.bounds[1] if self.bounds else 255) / _DIM and not _are_whole(values)
            return "scale them to that range" if faint else None
        if self.white == 65535 and values.dtype == np.uint8:
            return "give it 16-bit images, or multiply these by 257"
        if values.dtype == np.uint16 and high > 255 >= self.white:
            return f"divide these 16-bit images by {65535 // self.white}, or give it their files"
        if self.white == 1 and low >= 0 and _DIM <= high <= 255:
            return "divide them by 255"
        if low >= 0 and high <= self.white:
            return None
        floor = min(-0.15 * self.white, 2 * self.bounds[0] if self.bounds else 0)
        shifted = low < floor and high <= self.white  # noise would pass white too
        if not small and not shifted and _excess(values, 0, self.white) <= 0.1:
            return None
        if low < 0:
            return "they look normalised, which the model does itself, so give it the raw pixels"
        return "scale them to that range"

    def _against_bounds(self, values: np.ndarray, low: float, high: float, files: bool) -> str | None:
        """Give the cure for values that are unlike those of training."""
        if self.bounds is None:
            return None
        lowest, highest = self.bounds
        centred = self.white is None and lowest < -0.1 * (highest - lowest)
        too_bright = high > max(highest + (highest - lowest) / 4, _DIM)
        pixels = low >= 0 and (values.dtype.kind == "u" or too_bright)
        if centred and 0 <= low < high <= 1 and not _are_whole(values):
            # Pixels that were scaled to -1..1 are odd multiples of 1/255, and those in 0..1 are any.
            on_levels = _are_whole(levels := values * 255) and not _are_whole(levels / 2 - 0.5)
            pixels |= on_levels or (low < 0.02 and high > 0.9)
        shrunk = highest >= _DIM and low >= 0 and high <= 1 and _checks.is_float(values) and not files
        outside = low < lowest or high > highest
        if (centred and pixels) or shrunk or (outside and _excess(values, lowest, highest) > 1):
            return "scale or standardise them as its training images were, and pass the arrays"
        return None


def _finite(images: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Give the finite values, the lowest and the highest."""
    values = np.asarray(images)
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    return (values, low, high) if np.isfinite([low, high]).all() else _finite(values[np.isfinite(values)])


def _are_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values - np.rint(values)) < 1e-3).all())


def _excess(values: np.ndarray, low: float, high: float) -> float:
    """Give how far values lie outside a range on average, as a share of its width, from a sample."""
    wide = values.ravel()[:: values.size >> 14 | 1].astype(np.float64)  # an odd step meets every column
    return float(np.abs(wide - wide.clip(low, high)).mean()) / (high - low)

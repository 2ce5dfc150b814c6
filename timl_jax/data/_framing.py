"""How an image of any size becomes one of a model's size, whether it is a file or an array."""

import dataclasses
import math
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair
from timl_jax._errors import ArgumentError
from timl_jax.ops import take

Interpolation = Literal["bilinear", "bicubic"]

# The same filters, as Pillow and JAX name them.
_FILTERS = {"bilinear": (Image.Resampling.BILINEAR, "linear"), "bicubic": (Image.Resampling.BICUBIC, "cubic")}


@dataclasses.dataclass(frozen=True)
class Framing:
    """Scale an image to cover `size / crop_fraction`, and cut `size` from its centre. One of that size is kept."""

    size: Pair
    crop_fraction: float = 1.0
    interpolation: Interpolation | None = None

    def __post_init__(self) -> None:
        _checks.choice("interpolation", self.interpolation, (None, *_FILTERS))
        if not isinstance(self.crop_fraction, numbers.Real) or not 0.01 <= float(self.crop_fraction) <= 1:
            raise ArgumentError(f"crop_fraction must be between 0.01 and 1, got {self.crop_fraction!r}")

    @classmethod
    def of(cls, size: IntOrPair | Framing) -> Framing:
        """Take a plain size for the whole of the shorter side."""
        return size if isinstance(size, Framing) else cls(_checks.pair("size", size))

    @property
    def is_plain(self) -> bool:
        """Whether it states only a size. Any other follows torchvision, since half a pixel moves a net's answer."""
        return self.crop_fraction == 1 and self.interpolation is None

    def spans(self, found: Pair) -> list[tuple[float, float]]:
        """Give where the kept part of an image starts and stops, down and across."""
        zoom = max(math.floor(new / self.crop_fraction) / old for old, new in zip(found, self.size, strict=True))
        spans = []
        for old, new in zip(found, self.size, strict=True):
            scaled = max(old * zoom if self.is_plain else math.floor(old * zoom + 1e-9), new)
            start = (scaled - new) / 2 if self.is_plain else round((scaled - new) / 2)
            spans.append((start * old / scaled, min((start + new) * old / scaled, old)))
        return spans

    def picture(self, image: Image.Image) -> Image.Image:
        """Frame a decoded file."""
        if (found := (image.height, image.width)) == self.size:
            return image
        (top, bottom), (left, right) = self.spans(found)
        return image.resize(self.size[::-1], _FILTERS[self.interpolation or "bilinear"][0], (left, top, right, bottom))

    def array(self, images: ArrayLike) -> jax.Array:
        """Frame images along their last two axes, as floats. Unsigned pixels are rounded where a file's are."""
        dtype, x = jnp.result_type(images), _checks.widened(images)
        if (found := (x.shape[-2], x.shape[-1])) == self.size:
            return x
        method = _FILTERS[self.interpolation or "bilinear"][1]
        for side, (start, stop) in reversed([*enumerate(self.spans(found))]):
            axis, zoom = x.ndim - 2 + side, np.array([self.size[side] / (stop - start)])
            shape = (*x.shape[:axis], self.size[side], *x.shape[axis + 1 :])
            x = jax.image.scale_and_translate(x, shape, [axis], zoom, -zoom * start, method)
            if dtype.kind == "u":
                x = jnp.floor(x + 0.5).clip(0, float(jnp.iinfo(dtype).max))
        return x

    def labels(self, masks: jax.Array) -> jax.Array:
        """Frame masks along their last two axes, by the nearest pixel."""
        rows, cols = self.nearest((masks.shape[-2], masks.shape[-1]))
        return take(take(masks, rows, -2), cols, -1)

    def nearest(self, found: Pair) -> list[np.ndarray]:
        """Give the row and the column of an image that is nearest to each framed one."""
        spans = zip(self.spans(found), self.size, strict=True)
        return [
            (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(int) for (start, stop), count in spans
        ]

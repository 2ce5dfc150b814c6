"""Steps that change the pixels where they are, and leave the targets alone."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from timl_jax import _checks
from timl_jax.augment._batch import Batch, as_dtype_of
from timl_jax.augment._chaining import AugmentStep, uniform_draws
from timl_jax.ops import along


def color(brightness: float = 0.2, *, contrast: float = 0.2, saturation: float = 0.2, hue: float = 0.0) -> AugmentStep:
    """Vary each image's colours. Integer pixels are clipped to their dtype, and floats are not.

    Args:
        brightness: pixels are multiplied by a factor this far from 1 at most.
        contrast: the same for each pixel's distance from the image's mean.
        saturation: the same for its distance from its own grey, the mean of three channels. Others keep theirs.
        hue: the largest turn of three channels about grey, as a share of a circle, up to 0.5.

    >>> grey = jnp.full((1, 3, 2, 2), 100, jnp.uint8)
    >>> 80 <= timl.augment.color(brightness=0.2)(jax.random.key(0), grey).max().item() <= 120
    True
    """
    amounts = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
    return Color(*(float(_checks.within(name, x, 0, 0.5 if name == "hue" else 1)) for name, x in amounts.items()))


def erase(probability: float = 0.25, *, area: Sequence[float] = (0.02, 0.25)) -> AugmentStep:
    """With some probability, fill a rectangle with the image's mean colour. `area` bounds its share of the image.

    >>> timl.augment.erase(1.0, area=(1, 1))(jax.random.key(0), jnp.array([[[0.0, 4.0], [4.0, 0.0]]])).ravel()
    Array([2., 2., 2., 2.], dtype=float32)
    """
    return Erase(float(_checks.within("probability", probability, 0, 1)), _checks.interval("area", area, 1e-4, 1))


@dataclasses.dataclass(frozen=True)
class Color(AugmentStep):
    """See `color`."""

    brightness: float
    contrast: float
    saturation: float
    hue: float

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        draws = zip(uniform_draws(keys, 4), dataclasses.astuple(self), strict=True)
        brightness, contrast, saturation, hue = (along((2 * draw - 1) * most, 0, 4) for draw, most in draws)
        x = _checks.widened(batch[0])
        mean = x.mean((1, 2, 3), keepdims=True)
        if x.shape[1] == 3:
            grey = (x[:, :1] + x[:, 1:2] + x[:, 2:]) / 3
            tint = x - grey
            if self.hue:  # Rodrigues' rotation about (1, 1, 1)
                across = (jnp.roll(x, 1, 1) - jnp.roll(x, -1, 1)) / math.sqrt(3)
                tint = jnp.cos(2 * math.pi * hue) * tint + jnp.sin(2 * math.pi * hue) * across
            x = grey + (1 + saturation) * tint
        x = (1 + brightness) * (mean + (1 + contrast) * (x - mean))
        return Batch(as_dtype_of(x, batch[0]), batch[1], batch.meaning)


@dataclasses.dataclass(frozen=True)
class Erase(AugmentStep):
    """See `erase`."""

    probability: float
    area: tuple[float, float]

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        images, draws = batch[0], uniform_draws(keys, 5)
        area = self.area[0] + draws[0] * (self.area[1] - self.area[0])
        ratio = (3 ** (2 * draws[1] - 1)).clip(area, 1 / area)
        lengths = jnp.sqrt(jnp.stack([area / ratio, area * ratio])) * (draws[2:3] < self.probability)
        fill = as_dtype_of(_checks.widened(images).mean((2, 3), keepdims=True), images)
        return Batch(jnp.where(boxes(images, draws[3:], lengths), fill, images), batch[1], batch.meaning)


def boxes(x: jax.Array, places: jax.Array, lengths: jax.Array) -> jax.Array:
    """Mark a rectangle within each picture. `places` and `lengths` are (2, pictures), from 0 to 1."""
    inside = jnp.ones((), bool)
    for axis, start, length in zip((x.ndim - 2, x.ndim - 1), places * (1 - lengths), lengths, strict=True):
        centres = along((jnp.arange(x.shape[axis]) + 0.5) / x.shape[axis], axis, x.ndim)
        inside &= (centres >= along(start, 0, x.ndim)) & (centres < along(start + length, 0, x.ndim))
    return inside

"""Steps that move pixels. Past its edge, an image is reflected, and so is its mask."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair
from timl_jax.augment._batch import Batch, as_dtype_of
from timl_jax.augment._chaining import AugmentStep, uniform_draws
from timl_jax.ops import along


def flip(probability: float = 0.5, *, horizontal: bool = True, vertical: bool = False) -> AugmentStep:
    """Mirror each image with some probability. The two directions are drawn apart.

    >>> timl.augment.flip(1.0)(jax.random.key(0), jnp.array([[[1, 2, 3]]]))
    Array([[[3, 2, 1]]], dtype=int32)
    """
    return Flip(float(_checks.within("probability", probability, 0, 1)), bool(horizontal), bool(vertical))


def shift(pixels: IntOrPair | None = None) -> AugmentStep:
    """Move each image by whole pixels: up to `pixels` each way, or (down, across). By default a 16th of each side.

    >>> dot = jnp.zeros((1, 5, 5)).at[0, 2, 2].set(1)
    >>> timl.augment.shift(1)(jax.random.key(0), dot)[0, 1:4, 1:4].sum().item()
    1.0
    """
    return Shift(None if pixels is None else _checks.pair("pixels", pixels, 0))


def resized_crop(area: Sequence[float] = (0.5, 1.0), *, ratio: Sequence[float] = (3 / 4, 4 / 3)) -> AugmentStep:
    """Cut a rectangle from each image, and scale it bilinearly to the image's size.

    Args:
        area: the least and the most of the image that it covers.
        ratio: the bounds of its width over its height, relative to the image's. It narrows to what fits.

    >>> images = jnp.arange(32.0).reshape(2, 1, 4, 4)
    >>> timl.augment.resized_crop(area=(0.25, 0.5))(jax.random.key(0), images).shape
    (2, 1, 4, 4)
    """
    return ResizedCrop(_checks.interval("area", area, 1e-4, 1), _checks.interval("ratio", ratio, 1e-2, 1e2))


def rotate(degrees: float = 15.0) -> AugmentStep:
    """Turn each image about its centre, bilinearly, by up to `degrees` either way.

    >>> images = jnp.arange(32.0).reshape(2, 1, 4, 4)
    >>> timl.augment.rotate(30)(jax.random.key(0), images).shape
    (2, 1, 4, 4)
    """
    return Rotate(float(_checks.within("degrees", degrees, 0, 180)))


@dataclasses.dataclass(frozen=True)
class Flip(AugmentStep):
    """See `flip`."""

    probability: float
    horizontal: bool
    vertical: bool

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        coins = uniform_draws(keys, 2) < self.probability

        def move(x: jax.Array, smooth: bool) -> jax.Array:
            for axis, wanted in ((-2, self.vertical), (-1, self.horizontal)):
                x = jnp.where(along(coins[axis], 0, x.ndim), jnp.flip(x, axis), x) if wanted else x
            return x

        return _moved(batch, move)


@dataclasses.dataclass(frozen=True)
class Shift(AugmentStep):
    """See `shift`."""

    pixels: Pair | None

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        size = batch[0].shape[2:]
        reaches = self.pixels or [side // 16 for side in size]
        draws = zip(uniform_draws(keys, 2), reaches, size, strict=True)
        starts = jnp.stack([(jnp.floor(draw * (2 * reach + 1)) - reach) / side for draw, reach, side in draws])
        return _moved(
            batch, lambda x, smooth: _window(x, starts, jnp.ones_like(starts), smooth and x.shape[-2:] != size)
        )


@dataclasses.dataclass(frozen=True)
class ResizedCrop(AugmentStep):
    """See `resized_crop`."""

    area: tuple[float, float]
    ratio: tuple[float, float]

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        draws = uniform_draws(keys, 4)
        area = self.area[0] + draws[0] * (self.area[1] - self.area[0])
        ratio = (self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws[1]).clip(area, 1 / area)
        lengths = jnp.sqrt(jnp.stack([area / ratio, area * ratio]))
        return _moved(batch, lambda x, smooth: _window(x, draws[2:] * (1 - lengths), lengths, smooth))


@dataclasses.dataclass(frozen=True)
class Rotate(AugmentStep):
    """See `rotate`."""

    degrees: float

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        angles = (2 * uniform_draws(keys, 1)[0] - 1) * math.radians(self.degrees)
        height, width = batch[0].shape[2:]

        def turned(x: jax.Array, angle: jax.Array, smooth: bool) -> jax.Array:
            rows, cols = x.shape[-2:]
            down, across = (_centres(rows)[:, None] - 0.5) * height, (_centres(cols)[None] - 0.5) * width
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            places = 0.5 + (cos * down + sin * across) / height, 0.5 + (cos * across - sin * down) / width
            flat = x.reshape(*x.shape[:-2], -1)

            def on_row(row: jax.Array) -> jax.Array:
                return _sampled(lambda col: flat.take(row * cols + col, -1, mode="clip"), places[1], cols, smooth)

            return _sampled(on_row, places[0], rows, smooth)

        return _moved(batch, lambda x, smooth: jax.vmap(turned, (0, 0, None))(x, angles, smooth))


def _moved(batch: Batch, move: Callable[[jax.Array, bool], jax.Array]) -> Batch:
    """Move the images, and any targets that are pictures. Whole numbers among those are never interpolated."""

    def moved(x: jax.Array, smooth: bool) -> jax.Array:
        y = move(x, smooth)
        return y if y.dtype == x.dtype else as_dtype_of(y, x)

    images, targets = batch
    targets = moved(targets, _checks.is_float(targets)) if batch.has_pictures else targets
    # XLA would otherwise sample the images again inside each of their uses.
    return Batch(lax.optimization_barrier(moved(images, True)), targets, batch.meaning)


def _centres(count: int) -> jax.Array:
    return (jnp.arange(count, dtype=jnp.float32) + 0.5) / count


def _window(x: jax.Array, starts: jax.Array, lengths: jax.Array, smooth: bool) -> jax.Array:
    """Fill each picture from a window of its own. Its (down, across) start and length are shares of the sides."""

    def one(x: jax.Array, start: jax.Array, length: jax.Array) -> jax.Array:
        def along_rows(x: jax.Array, side: int) -> jax.Array:
            places = (start[side] + length[side] * _centres(x.shape[-2]))[:, None]
            return _sampled(lambda rows: x.take(rows[:, 0], -2, mode="clip"), places, x.shape[-2], smooth)

        # Whole rows are copied several times as fast as single pixels are picked.
        return along_rows(along_rows(x, 0).swapaxes(-1, -2), 1).swapaxes(-1, -2)

    return jax.vmap(one, (0, 1, 1))(x, starts, lengths)


def _sampled(read: Callable[[jax.Array], jax.Array], places: jax.Array, count: int, smooth: bool) -> jax.Array:
    """Read along one axis of `count` pixels at places from 0 to 1: the nearest pixel, or a blend of two."""

    def reflected(pixels: jax.Array) -> jax.Array:
        pixels = pixels.astype(jnp.int32) % (2 * count)
        return read(jnp.minimum(pixels, 2 * count - 1 - pixels))

    if not smooth:
        return reflected(jnp.floor(places * count))
    below = jnp.floor(exact := places * count - 0.5)
    low, high = _checks.widened(reflected(below)), _checks.widened(reflected(below + 1))
    return low + along(exact - below, low.ndim - 2, low.ndim) * (high - low)

"""A map for the whole of an image of any size, from a net that takes one size.

The image is scaled as in training, but nothing is cut off. Tiles that overlap cover it, and their results are blended.
"""

import itertools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from PIL import Image

from timl_jax import _tasks
from timl_jax._checks import Pair, Shape
from timl_jax._errors import ArgumentError
from timl_jax.data import Transform
from timl_jax.data.internal import MAX_PIXELS, Framing
from timl_jax.model._batching import Predictor, over_batches
from timl_jax.model._heads import Heads
from timl_jax.model._prepared import Forward, Job
from timl_jax.net import Net, Outputs


def gives_maps(model: Predictor) -> bool:
    """Tell whether a model gives classes for each place in an image."""
    output = model.net.output_shape
    return model.heads.task.has_classes and len(output) == 3 and not _tasks.is_vector(output)


def working_size(model: Predictor, size: Shape) -> Pair:
    """Give the size at which things in an image are as large as the model is used to."""
    framing = model.transform.framing
    if size == framing.size:
        return framing.size
    zoom = max(new / framing.crop_fraction / old for old, new in zip(size, framing.size, strict=True))
    height, width = (max(round(old * zoom), new) for old, new in zip(size, framing.size, strict=True))
    if height * width > MAX_PIXELS // 4:
        raise ArgumentError(f"an image of {size} is too narrow: at the model's scale it would be {(height, width)}")
    return height, width


def predict_tiles(model: Predictor, images: Any, batch_size: int | None, *, scaled: bool = False) -> PyTree:
    """Give each head's maps for raw images, at their `working_size`. `scaled` says that they have it already."""
    if not scaled:
        framing = Framing(working_size(model, images.shape[2:]), 1.0, model.transform.interpolation)
        images = np.concatenate([framing.array(images[at : at + 16]) for at in range(0, len(images), 16)] or [images])
    tile, size = model.net.input_shape[1:], images.shape[2:]
    # A net sees least around the edge of a tile, so that counts least.
    weight = np.outer(*(np.minimum(np.arange(side) + 1, side - np.arange(side)) for side in tile)).astype(np.float32)
    sums = {head: np.zeros((len(images), model.net.shapes[head][0], *size), np.float32) for head in _heads(model.net)}
    cover, job = np.zeros(size, np.float32), Job(_predict, (_for_tiles(model.transform), model.heads), model.net)
    for top, left in itertools.product(*map(_starts, size, tile, strict=True)):
        place = ..., slice(top, top + tile[0]), slice(left, left + tile[1])
        parts = over_batches(job, model, [images[place]], batch_size)
        for head, total in sums.items():
            total[place] += np.concatenate([part[head] for part in parts])[: len(images)] * weight
        cover[place] += weight
    maps = {head: total / cover for head, total in sums.items()}
    return maps if len(model.net.heads) > 1 else maps[model.net.heads[0]]


def _heads(net: Net) -> list[str]:
    return [head for head in net.heads if len(net.shapes[head]) == 3]


def _starts(length: int, tile: int) -> list[int]:
    count = 1 + math.ceil((length - tile) / math.ceil(0.75 * tile))
    return np.linspace(0, length - tile, count).round().astype(int).tolist()


def _for_tiles(transform: Transform) -> Transform:
    """Give the transform without its crop, which a mean image has had already."""
    mean = transform.mean
    if np.ndim(mean) == 3:
        mean = Transform(crop=transform.crop, crop_size=transform.crop_size, padding=transform.padding)(mean)
    return Transform(mean=mean, scale=transform.scale, bgr=transform.bgr, mirror=transform.mirror)


def _predict(transform: Transform, heads: Heads, forward: Forward, tiles: jax.Array, count: jax.Array) -> Outputs:
    outputs = heads.by_name(heads.predictions(forward(transform(tiles))))
    order = -1 if transform.mirror == "always" else 1
    return {
        head: jax.image.resize(outputs[head], (*outputs[head].shape[:2], *tiles.shape[2:]), "linear")[..., ::order]
        for head in _heads(heads.net)
    }


def at_size(maps: PyTree, size: Shape) -> PyTree:
    """Scale each head's batch of maps to a (height, width)."""

    def scaled(batch: np.ndarray) -> np.ndarray:
        result = np.empty((*batch.shape[:2], *size), np.float32)
        for place in np.ndindex(batch.shape[:2]):
            result[place] = _plane_at_size(batch[place], size)
        return result

    return jax.tree.map(scaled, maps)


def best_classes(maps: np.ndarray, size: Shape) -> np.ndarray:
    """Give the best class at each pixel of one image's maps, as `at_size` scales them, holding one at a time."""
    labels, best = np.zeros(size, np.min_scalar_type(len(maps) - 1)), np.full(size, -np.inf, np.float32)
    for label, plane in enumerate(maps):
        scaled = _plane_at_size(plane, size)
        labels[scaled > best], best = label, np.maximum(best, scaled)
    return labels


def _plane_at_size(plane: np.ndarray, size: Shape) -> np.ndarray:
    """Scale one map bilinearly. Pillow compiles nothing for a new size."""
    return np.asarray(Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR))

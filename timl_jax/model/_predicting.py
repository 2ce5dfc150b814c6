"""Predictions for arrays and for image files."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from timl_jax._checks import ArraySource
from timl_jax._errors import FileError
from timl_jax.data import Transform
from timl_jax.data.internal import ImageSource, describe_image
from timl_jax.model import _tiles
from timl_jax.model._batching import Predictor, over_batches
from timl_jax.model._heads import Heads
from timl_jax.model._image_files import ImageFiles
from timl_jax.model._prepared import Forward, Job
from timl_jax.model._tiles import predict_tiles
from timl_jax.net import Outputs


def predict_arrays(model: Predictor, images: ArraySource | ImageFiles, batch_size: int | None) -> PyTree:
    """Predict for raw images that have been checked."""
    size = images.shape[2:] if hasattr(images, "shape") else model.raw_shape[1:]
    if size != model.raw_shape[1:] and _tiles.gives_maps(model):
        return _tiles.at_size(predict_tiles(model, images, batch_size), size)
    parts = over_batches(Job(_predict, (model.transform, model.heads), model.net), model, [images], batch_size)
    if len(model.net.heads) == 1:
        return np.concatenate(parts)[: len(images)]
    return jax.tree.map(lambda *each: np.concatenate(each)[: len(images)], *parts)


def _predict(transform: Transform, heads: Heads, forward: Forward, images: jax.Array, count: jax.Array) -> Outputs:
    return heads.predictions(forward(transform(images)))


def predict_files(
    model: Predictor, sources: Sequence[ImageSource], batch_size: int | None = None, *, whole: bool = True
) -> tuple[PyTree, dict[int, FileError]]:
    """Give a result for every file and, by row, the errors of those that cannot be read, whose results mean nothing.

    Maps cover the `whole` of each image if asked, and those of different sizes come as a list.
    """
    if not (sources and whole and _tiles.gives_maps(model)):
        files = ImageFiles(sources, model.raw_shape[0], model.transform)
        return predict_arrays(model, files, batch_size), dict(sorted(files.failures.items()))
    failures: dict[int, FileError] = {}
    found = {row: _tiles.at_size(maps, size) for row, maps, size in maps_of(model, sources, failures, batch_size)}
    if failures:
        return None, failures
    if len({tuple(leaf.shape for leaf in jax.tree.leaves(each)) for each in found.values()}) == 1:
        return jax.tree.map(lambda *each: np.concatenate(each), *found.values()), failures
    return jax.tree.map(lambda *each: [one[0] for one in each], *found.values()), failures


def maps_of(
    model: Predictor, sources: Sequence[ImageSource], failures: dict[int, FileError], batch_size: int | None = None
) -> Iterator[tuple[int, Any, tuple[int, ...]]]:
    """For each file that can be read, give its row, its maps at the model's scale as a batch of one, and its size."""
    for row, source in enumerate(sources):
        size = model.raw_shape[1:]
        with contextlib.suppress(FileError):  # reading it says why
            size = describe_image(source)[0][1:]
        whole = dataclasses.replace(model.transform, size=_tiles.working_size(model, size), crop_fraction=1.0)
        image = (files := ImageFiles([source], model.raw_shape[0], whole))[:]
        if files.failures:
            failures[row] = files.failures[0]
        else:
            yield row, predict_tiles(model, image, batch_size, scaled=True), size

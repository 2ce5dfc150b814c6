"""Reading data for a model, and scoring it only on images that it was not trained on."""

import dataclasses
from argparse import Namespace
from typing import Any

import numpy as np

from timl_jax import data
from timl_jax._display import note
from timl_jax.data import Dataset, Splits
from timl_jax.data._dataset import held_out_rows
from timl_jax.data._digests import image_digests
from timl_jax.data._images import Depth
from timl_jax.model.evaluation import Evaluation
from timl_jax.model.model import Model
from timl_jax.model.seen import Seen

Result = tuple[dict[str, Any], str]

_HELD_OUT = 0.2


def load_for(model: Model, arguments: Namespace, depth: Depth) -> Splits:
    """Load the command's data at the size, with the channels and in the range that a model takes."""
    (channels, *size), pixels = model.raw_shape, model.transform.pixels
    options: Any = {"size": size, "channels": channels, "classes": arguments.classes, "cache": arguments.cache}
    splits = data.load(arguments.data, depth=depth, **options)
    if depth is None and pixels.file_depth == 8:  # training keeps whatever depth the files have
        return splits
    return Splits(*(each and dataclasses.replace(each, images=pixels.from_files(each.images)) for each in splits))


def hold_out(dataset: Dataset, seen: Seen, seed: int) -> tuple[Dataset, Dataset]:
    """Split off up to a stratified fifth, of images that are neither `seen` nor copies of the rest.

    If there are none, both parts are the whole.
    """
    digests = image_digests(dataset.images)
    held = held_out_rows(dataset, _HELD_OUT, seed, digests, barred=seen.among(digests))
    if not held.any():
        return dataset, dataset
    note(f"no test split: holding out {held.sum():,} images, a seeded, stratified part that is new to the model")
    return dataset[~held], dataset[held]


def unseen(dataset: Dataset, seen: Seen, part: str) -> tuple[Dataset, str]:
    """Leave out what the model was trained on, and name the rest. If nothing is new, it is all training images."""
    known = seen.among(image_digests(dataset.images))
    if known.all():
        note(f"there are no {part} images that the model was not trained on, so the score says nothing of new ones")
        return dataset, "training"
    if not known.any():
        return dataset, part
    note(f"left out {np.count_nonzero(known):,} {part} images: they are training images, or exact copies of those")
    return dataset[~known], "held-out" if part == "given" else part


def scores(result: Evaluation, part: str) -> Result:
    """Describe an evaluation of some part of the data."""
    fields = {"split": part, "count": result.count, "accuracy": result.accuracy, "loss": result.loss}
    if result.accuracy is None:
        return fields, f"loss {result.loss:.4f} on {result.count:,} {part} images"
    fields["top_5_accuracy"] = result.top_n_accuracy
    fields["recall"] = dict(zip(result.class_names, result.recall.tolist(), strict=True))
    return fields, f"accuracy {result.accuracy:.2%}, loss {result.loss:.4f} on {result.count:,} {part} images"

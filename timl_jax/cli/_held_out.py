"""Reading data for a model, and scoring it only on images that it was not trained on."""

import contextlib
import dataclasses
from argparse import Namespace
from typing import Any

import numpy as np

from timl_jax import data
from timl_jax._checks import Shape
from timl_jax._display import note
from timl_jax._errors import ArgumentError
from timl_jax._files import as_path
from timl_jax.data import Dataset, Splits
from timl_jax.data.internal import DATASET_NAMES, TABLE_TASKS, Depth, held_out_rows, image_digests, table_at
from timl_jax.model import Model, Seen

_HELD_OUT = 0.2
_TABLE_OPTIONS = ("images", "file", "label", "encoding")


def load_splits(arguments: Namespace, model: Model | None = None, **options: Any) -> Splits:
    """Load the command's data. A table is read for --task, or else for the task and the numbers of a `model`."""
    stated = {name: value for name in _TABLE_OPTIONS if (value := getattr(arguments, f"table_{name}")) is not None}
    options |= {"cache": arguments.cache}
    if (
        arguments.classes is None
        and arguments.data not in DATASET_NAMES
        and (table := table_at(as_path(arguments.data)))
    ):
        task = getattr(arguments, "task", None) or (model and model.task)
        options |= {"task": task if task in TABLE_TASKS else None, **stated}
        if model and task == "regression" and "label" not in stated:
            with contextlib.suppress(ArgumentError):  # it has other headings
                return data.read_table(table, label=model.class_names, **options)
        return data.read_table(table, **options)
    if stated:
        raise ArgumentError(f"--{min(stated)} goes with a table, and {arguments.data} is none; name the .csv or .tsv")
    return data.load(arguments.data, classes=arguments.classes, **options)


def load_for(
    model: Model, arguments: Namespace, depth: Depth, size: Shape | None = None, *, any_task: bool = False
) -> Splits:
    """Load the command's data for a model: its task, its channels, its range and by default its size."""
    pixels, options = model.transform.pixels, {"size": size or model.transform.framing, "channels": model.raw_shape[0]}
    loaded = load_splits(arguments, None if any_task else model, depth=depth, **options)
    splits = Splits(*(each and _in_color(each, model) for each in loaded))
    if depth is None and pixels.file_depth == 8:  # training keeps whatever depth the files have
        return splits
    return Splits(*(each and dataclasses.replace(each, images=pixels.from_files(each.images)) for each in splits))


def _in_color(dataset: Dataset, model: Model) -> Dataset:
    """Let a colour model take grey arrays, such as MNIST's, as it takes grey files."""
    if (dataset.image_shape[0], model.raw_shape[0]) != (1, 3):
        return dataset
    return dataclasses.replace(
        dataset, images=np.broadcast_to(dataset.images, (len(dataset), 3, *dataset.image_shape[1:]))
    )


def record_for(model: Model, arguments: Namespace, splits: Splits) -> Seen:
    """Give a model's record, with the digests that its training images have in these splits."""
    seen = model.trained_on
    for dataset in filter(None, splits):
        seen = seen.completed_by(dataset)
    for size in set(seen.sizes) - {model.raw_shape[1:]}:  # its transform resized them, and the files are resized here
        task = next(filter(None, splits)).task
        others = load_for(model, arguments, model.transform.pixels.file_depth, size, any_task=task != model.task)
        for own, other in zip(splits, others, strict=True):
            if own and other:
                seen = seen.including(image_digests(own.images)[seen.among(image_digests(other.images))])
    if model.params is not None and not len(seen.digests) and not seen.old_split:
        note("these weights have no record of their training images, so they may have seen any that are scored")
    return seen


def hold_out(dataset: Dataset, seen: Seen, seed: int) -> tuple[Dataset, tuple[Dataset, str]]:
    """Give the part to train on, and up to a stratified fifth to score, as `unseen` does.

    If every image was `seen`, both parts are the whole.
    """
    digests = image_digests(dataset.images)
    held = held_out_rows(dataset, _HELD_OUT, seed, digests, barred=seen.among(digests))
    if not held.any():
        return dataset, _without(dataset, ~held, "held-out")
    note(f"no test split: holding out {held.sum():,} images, a seeded, stratified part")
    return dataset[~held], _without(dataset[held], np.isin(digests[held], digests[~held]), "held-out")


def unseen(dataset: Dataset, seen: Seen, part: str) -> tuple[Dataset, str]:
    """Leave out what the model was trained on, and name the rest. If nothing is new, it is all training images."""
    return _without(dataset, seen.among(image_digests(dataset.images)), part)


def _without(dataset: Dataset, known: np.ndarray, part: str) -> tuple[Dataset, str]:
    if known.all():
        note(f"there are no {part} images that the model was not trained on, so the score says nothing of new ones")
        return dataset, "training"
    if not known.any():
        return dataset, part
    note(f"left out {known.sum():,} of the {len(known):,} {part} images, which are training images or exact copies")
    return dataset[~known], "held-out" if part == "given" else part

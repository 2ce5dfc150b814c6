"""The model that `timl train` starts from, and the data that fits it."""

import dataclasses
from argparse import Namespace

from timl_jax import _tasks, models
from timl_jax._display import note
from timl_jax._errors import ArgumentError
from timl_jax.cli._held_out import load_for, load_splits
from timl_jax.cli._sources import check_size, is_onnx, is_unnormalised, open_source, size_of
from timl_jax.data import Dataset, Splits
from timl_jax.data.internal import matches
from timl_jax.model import Model
from timl_jax.net import Net
from timl_jax.train import measured


def model_and_data(arguments: Namespace) -> tuple[Model, Splits]:
    """Fit a named net or a bare prototxt to the data, and read the data to fit any other."""
    name = arguments.net
    if arguments.weights is None and arguments.pretrained is None and name in (None, *models.BY_NAME):
        splits = load_splits(arguments, size=size_of(arguments), depth=arguments.depth)
        dataset = _training_set(splits, arguments)
        name = name or ("unet" if dataset.task == "segmentation" else "small")
        model = Model(models.BY_NAME[name](dataset.image_shape, dataset.num_classes), None)
        _check_outputs(name, model.net, dataset)
    else:
        source = open_source(name, arguments, trained=arguments.pretrained is not None)
        model = Model(source, None) if isinstance(source, Net) else source
        # A new net takes any depth, and `fit` widens an 8-bit model. An old split knows only 8-bit images.
        widens = model.params is None or (model.transform.pixel_max == 255 and not model.trained_on.old_split)
        depth = arguments.depth if widens else model.transform.pixels.file_depth
        splits = load_for(model, arguments, depth, model.raw_shape[1:], any_task=True)
        _check_outputs(name, model.net, dataset := _training_set(splits, arguments))
        model = _with_classes_of(model, dataset)
        if is_onnx(name) and is_unnormalised(model):
            note(f"no --mean or --scale says what {name} was trained with, so the images are standardised")
            model = dataclasses.replace(model, transform=measured(model.transform, model.net, dataset.sample()))
    check_size(arguments, model)
    return model, splits


def _training_set(splits: Splits, arguments: Namespace) -> Dataset:
    if (train := splits.train) is None:
        raise ArgumentError(
            f"{arguments.data} has no training split; to split its test folder for training, name that folder"
        )
    if arguments.task not in (None, train.task or "classification"):
        raise ArgumentError(f"--task {arguments.task} needs a table of file names and labels, not {arguments.data}")
    if train.task in (None, "classification") and train.num_classes == 1:
        raise ArgumentError(
            f"{arguments.data} has only one class, {(train.class_names or '0')[0]!r}; "
            f"training needs two or more{'' if train.task else ', each in a folder of its own'}"
        )
    return train


def _check_outputs(name: str, net: Net, dataset: Dataset) -> None:
    gives_maps, has_masks = not _tasks.is_vector(net.output_shape), dataset.task == "segmentation"
    if has_masks and not gives_maps:
        raise ArgumentError(f"{name} gives one answer an image, but the data has masks; use --net unet")
    if gives_maps and dataset.labels.ndim < 3:
        raise ArgumentError(f"{name} gives an answer for each pixel, but the data has no masks; use another --net")


def _with_classes_of(model: Model, dataset: Dataset) -> Model:
    """Keep the model's head if it is for the data's task and knows its classes, and otherwise give it a new one."""
    task, outputs = _tasks.named(dataset.task or "classification"), model.net.output_shape[0]
    known = dataset.num_classes == outputs
    if model.class_names and dataset.class_names:
        known = (known or task.picks_one) and len(
            matches(dataset.class_names, model.class_names)
        ) == dataset.num_classes
    if model.params is not None and model.task not in (task.name, "features"):
        known = False
    if not task.picks_one and model.heads.task.picks_one:
        model = dataclasses.replace(model, net=model.net.logits)
    if known:
        return model
    note(f"giving the net a new head for {dataset.num_classes} {'classes' if task.has_classes else 'numbers'}")
    return model.with_classes(dataset.class_names or [str(label) for label in range(dataset.num_classes)])

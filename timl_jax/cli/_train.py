"""The `train` command."""

import dataclasses
from argparse import Namespace

import jax
import jax.numpy as jnp

from timl_jax import _checks, data, models, plot
from timl_jax._display import note, printable
from timl_jax._errors import ArgumentError
from timl_jax._extras import require
from timl_jax._files import as_path, replacing
from timl_jax.cli._scoring import Result, hold_out, load_for, record_for, scores, unseen
from timl_jax.cli._sources import (
    check_outputs,
    check_size,
    is_onnx,
    is_published,
    is_unnormalised,
    open_source,
    size_of,
)
from timl_jax.data import Dataset, Splits, Transform
from timl_jax.data._classes import matches
from timl_jax.data._digests import image_digests
from timl_jax.model.file import save
from timl_jax.model.model import Model
from timl_jax.net.call import check_images
from timl_jax.net.net import Net
from timl_jax.train.defaults import measured
from timl_jax.train.fit import fit
from timl_jax.train.sharding import Placement


def train(arguments: Namespace) -> Result:
    """Train, save, and score on the test split, the validation split or a held-out fifth."""
    if arguments.cluster:
        _join(*arguments.cluster)
    arguments.net = _net_name(arguments)
    device_id = "all" if arguments.device == "all" else arguments.device.split(",")
    checkpoint = arguments.out and f"{arguments.out}.checkpoint"
    _check_early(arguments, device_id, checkpoint)
    model, splits = _model_and_data(arguments)
    model, dataset, validation, (scored, part) = _parts(model, splits, arguments)
    note(f"training {model.net!r} on {dataset!r}")
    try:
        model, history = fit(
            model,
            dataset,
            validation=validation,
            keep_best=validation is not None,
            epochs=arguments.epochs,
            batch_size=arguments.batch_size,
            learning_rate=arguments.learning_rate,
            transform=_augmentation(arguments, model),
            freeze=arguments.freeze,
            compute_dtype=jnp.bfloat16 if arguments.bfloat16 else None,
            seed=arguments.seed,
            checkpoint=checkpoint,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
            device_id=device_id,
        )
        if history.interrupted:
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        advice = "run it again with --resume to continue" if checkpoint else "without --out, nothing is saved"
        raise KeyboardInterrupt(advice) from None
    if arguments.out and jax.process_index() == 0:
        save(arguments.out, model)
        as_path(checkpoint).unlink(missing_ok=True)
    if arguments.plot and jax.process_index() == 0:
        with replacing(arguments.plot) as temporary:
            plot.curves(history).savefig(temporary, format=_picture_format(arguments.plot), dpi=120)
    fields, text = scores(model.evaluate(scored), part)
    figures = {name: value for name, value in vars(history).items() if name not in ("step_loss", "interrupted")}
    fields |= {"epochs": len(history), "history": figures, "out": arguments.out}
    return fields, f"{text}\nsaved {printable(arguments.out)}" if arguments.out else text


def _net_name(arguments: Namespace) -> str:
    if arguments.pretrained is None:
        return arguments.net or "small"
    name = arguments.pretrained or arguments.net or "resnet18"
    if arguments.weights is not None or arguments.net not in (None, name):
        raise ArgumentError("--pretrained names the net and its weights, so it goes with no other --net or --weights")
    if name not in models.PRETRAINED and not is_published(name):
        raise ArgumentError(
            f"--pretrained takes a folder of timm's files, or {', '.join(models.PRETRAINED)}; not {name}"
        )
    return name


def _parts(
    model: Model, splits: Splits, arguments: Namespace
) -> tuple[Model, Dataset, Dataset | None, tuple[Dataset, str]]:
    """Give the model, and the data to train on, to validate on and to score, with its name. No image is in two."""
    dataset, validation, test = splits
    assert dataset is not None
    seen = record_for(model, arguments, splits)
    for each in filter(None, splits):
        check_images(each.images.shape, dataset.image_shape, "the model")
    model = dataclasses.replace(model, trained_on=seen)
    if not (test or validation):
        dataset, scored = hold_out(dataset, seen, arguments.seed)
        return model, dataset, None, scored
    seen = seen.including(image_digests(dataset.images))
    if validation is not None:
        validation, _ = scored = unseen(validation, seen, "validation")
    return model, dataset, validation, scored if test is None else unseen(test, seen, "test")


def _join(address: str, count: str, index: str) -> None:
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count) and ":" in address):
        raise ArgumentError(
            "--cluster takes process 0's own HOST:PORT, the number of processes, and this one's, from 0"
        )
    jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)


def _picture_format(path: str) -> str:
    return as_path(path).suffix.lower().lstrip(".") or "png"


def _check_early(arguments: Namespace, device_id: str | list[str], checkpoint: str | None) -> None:
    """Refuse now what would otherwise fail after the data is read, or after training."""
    Placement.of(device_id)
    for option, least in {"epochs": 1, "batch_size": 1, "seed": 0, "shift": 0}.items():
        if (value := getattr(arguments, option)) is not None:
            _checks.integer(f"--{option.replace('_', '-')}", value, least)
    _checks.within("--seed", arguments.seed, 0, 2**63 - 1)
    if arguments.learning_rate is not None:
        _checks.within("--learning-rate", arguments.learning_rate, 0)
    if arguments.resume and arguments.overwrite:
        raise ArgumentError("pass either --resume or --overwrite, not both")
    if arguments.resume and not arguments.out:
        raise ArgumentError("--resume needs the --out of the run to continue")
    others = {"--plot": arguments.plot, "the checkpoint": checkpoint}
    check_outputs(arguments, arguments.net, model={"--out": arguments.out}, **others)
    if arguments.out and is_onnx(arguments.out):
        raise ArgumentError("--out writes a model file; name it .timl, and then use `timl convert` for ONNX")
    if arguments.plot:
        require("matplotlib", "demo")
        _checks.choice("the format of --plot", _picture_format(arguments.plot), ("png", "svg", "pdf", "jpg"))


def _model_and_data(arguments: Namespace) -> tuple[Model, Splits]:
    """Fit a named net or a bare prototxt to the data, and read the data to fit any other."""
    name, size = arguments.net, size_of(arguments)
    if arguments.weights is None and arguments.pretrained is None and name in models.BY_NAME:
        splits = data.load(
            arguments.data, size=size, depth=arguments.depth, classes=arguments.classes, cache=arguments.cache
        )
        dataset = _training_set(splits, arguments)
        model = Model(models.BY_NAME[name](dataset.image_shape, dataset.num_classes), None)
    else:
        source = open_source(name, arguments, trained=arguments.pretrained is not None)
        model = Model(source, None) if isinstance(source, Net) else source
        # A new net takes any depth, and `fit` widens an 8-bit model. An old split knows only 8-bit images.
        widens = model.params is None or (model.transform.pixel_max == 255 and not model.trained_on.old_split)
        depth = arguments.depth if widens else model.transform.pixels.file_depth
        splits = load_for(model, arguments, depth, model.raw_shape[1:])
        model = _with_classes_of(model, dataset := _training_set(splits, arguments))
        if is_onnx(name) and is_unnormalised(model):
            note(f"no --mean or --scale says what {name} was trained with, so the images are standardised")
            model = dataclasses.replace(model, transform=measured(model.transform, model.net, dataset.sample()))
    check_size(arguments, model)
    return model, splits


def _training_set(splits: Splits, arguments: Namespace) -> Dataset:
    if splits.train is None:
        raise ArgumentError(
            f"{arguments.data} has no training split; to split its test folder for training, name that folder"
        )
    if splits.train.num_classes == 1:
        raise ArgumentError(
            f"{arguments.data} has only one class, {(splits.train.class_names or '0')[0]!r}; "
            "training needs two or more, each in a folder of its own"
        )
    return splits.train


def _with_classes_of(model: Model, dataset: Dataset) -> Model:
    """Keep the model's head if it knows the data's classes, and otherwise give it a new one."""
    if model.class_names and dataset.class_names:
        known = len(matches(dataset.class_names, model.class_names)) == dataset.num_classes
    else:
        known = dataset.num_classes == model.net.output_shape[0]
    if known:
        return model
    note(f"giving the net a new head for {dataset.num_classes} classes")
    return model.with_classes(dataset.class_names or [str(label) for label in range(dataset.num_classes)])


def _augmentation(arguments: Namespace, model: Model) -> Transform | None:
    if not arguments.mirror and not arguments.shift:
        return None
    crops = arguments.shift or model.transform.crop_size
    return Transform(
        crop="random" if crops else "center", padding=arguments.shift, mirror="random" if arguments.mirror else "never"
    )

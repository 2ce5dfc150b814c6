"""The `train` command."""

import dataclasses
from argparse import Namespace
from typing import Literal

import jax
import jax.numpy as jnp

from timl_jax import _checks, augment, models, plot
from timl_jax._display import listing, note, printable
from timl_jax._errors import ArgumentError
from timl_jax._extras import require
from timl_jax._files import as_path, replacing
from timl_jax.augment.internal import Augmentation
from timl_jax.cli._held_out import hold_out, record_for, unseen
from timl_jax.cli._reports import Report, check_csv, scores
from timl_jax.cli._sources import check_outputs, is_onnx, is_published
from timl_jax.cli._starting import model_and_data
from timl_jax.data import Dataset, Splits, Transform
from timl_jax.data.internal import image_digests
from timl_jax.model import Model, save
from timl_jax.net import check_images
from timl_jax.train import Placement, fit

AUGMENTATIONS = [name for name in augment.__all__ if name != "chain"]


def train_command(arguments: Namespace) -> Report:
    """Train, save, and score on the test split, the validation split or a held-out fifth."""
    if arguments.cluster:
        _join(*arguments.cluster)
    arguments.net = _net_name(arguments)
    device_id = "all" if arguments.device == "all" else arguments.device.split(",")
    checkpoint = arguments.out and f"{arguments.out}.checkpoint"
    _check_early(arguments, device_id, checkpoint)
    model, splits = model_and_data(arguments)
    model, dataset, validation, (scored, part) = _parts(model, splits, arguments)
    note(f"training {model.net!r} on {dataset!r}")
    try:
        model, history = fit(
            model,
            dataset,
            validation=validation,
            keep_best=validation is not None,
            patience=arguments.patience,
            epochs=arguments.epochs,
            batch_size=arguments.batch_size,
            learning_rate=arguments.learning_rate,
            transform=_transform(arguments, model),
            augment=_augmentation(arguments.augment),
            label_smoothing=arguments.label_smoothing,
            ignore_label=_ignored(arguments.ignore_label, model, dataset),
            freeze=arguments.freeze,
            freeze_statistics=arguments.freeze_statistics,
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
    if arguments.history and jax.process_index() == 0:
        history.to_csv(arguments.history)
    if history.stopped_early:
        note(f"stopped after epoch {len(history)}, and kept epoch {history.best_epoch}")
    if arguments.plot and jax.process_index() == 0:
        with replacing(arguments.plot) as temporary:
            plot.curves(history).savefig(temporary, format=_picture_format(arguments.plot), dpi=120)
    fields, text = scores(model.evaluate(scored), part)
    figures = {name: value for name, value in vars(history).items() if name not in ("step_loss", "interrupted")}
    fields |= {"epochs": len(history), "history": figures, "out": arguments.out}
    return fields, f"{text}\nsaved {printable(arguments.out)}" if arguments.out else text


def _net_name(arguments: Namespace) -> str | None:
    if arguments.pretrained is None:
        if arguments.net is None and arguments.weights is not None:
            raise ArgumentError("--weights needs the --net that they are for")
        return arguments.net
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
    else:
        seen = seen.including(image_digests(dataset.images))
        if validation is not None:
            validation, _ = scored = unseen(validation, seen, "validation")
        scored = scored if test is None else unseen(test, seen, "test")
    if arguments.patience and validation is None:
        dataset, validation = dataset.split(0.1, seed=arguments.seed)
        note(f"no validation split: setting {len(validation):,} training images aside for --patience")
    return model, dataset, validation, scored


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
    for option, least in {"epochs": 1, "batch_size": 1, "seed": 0, "shift": 0, "patience": 1}.items():
        if (value := getattr(arguments, option)) is not None:
            _checks.integer(f"--{option.replace('_', '-')}", value, least)
    _checks.within("--seed", arguments.seed, 0, 2**63 - 1)
    if arguments.learning_rate is not None:
        _checks.within("--learning-rate", arguments.learning_rate, 0)
    _checks.within("--label-smoothing", arguments.label_smoothing or 0, 0, 1)
    _augmentation(arguments.augment)
    check_csv(arguments, "history")
    if arguments.resume and arguments.overwrite:
        raise ArgumentError("pass either --resume or --overwrite, not both")
    if arguments.resume and not arguments.out:
        raise ArgumentError("--resume needs the --out of the run to continue")
    others = {"--plot": arguments.plot, "--history": arguments.history, "the checkpoint": checkpoint}
    check_outputs(arguments, arguments.net or "", model={"--out": arguments.out}, **others)
    if arguments.out and is_onnx(arguments.out):
        raise ArgumentError("--out writes a model file; name it .timl, and then use `timl convert` for ONNX")
    if arguments.plot:
        require("matplotlib", "demo")
        _checks.choice("the format of --plot", _picture_format(arguments.plot), ("png", "svg", "pdf", "jpg"))


def _ignored(value: int | None, model: Model, dataset: Dataset) -> int | None:
    """Give the label of the class that --ignore-label names by its value in the files, or else by its place."""
    names = model.class_names or dataset.class_names
    if value is None or names is None or value == dataset.ignore_label:
        return value
    if str(value) in names:
        return list(names).index(str(value))
    if not 0 <= value < len(names) or any(name.isdecimal() for name in names):
        raise ArgumentError(f"--ignore-label {value} is none of the classes, {listing(names)}")
    return value


def _augmentation(names: str | None) -> Augmentation | Literal["auto"] | None:
    if names is None or names == "none":
        return None if names else "auto"
    for name in names.split(","):
        _checks.choice("--augment", name, AUGMENTATIONS)
    steps = [getattr(augment, name)() for name in names.split(",")]
    return steps[0] if len(steps) == 1 else augment.chain(*steps)


def _transform(arguments: Namespace, model: Model) -> Transform | None:
    if not arguments.mirror and not arguments.shift:
        return None
    crops = arguments.shift or model.transform.crop_size
    return Transform(
        crop="random" if crops else "center", padding=arguments.shift, mirror="random" if arguments.mirror else "never"
    )

"""The `train` command."""

import dataclasses
import sys
from argparse import Namespace

import jax
import jax.numpy as jnp

from timl_jax import _checks, data, models, plot
from timl_jax._errors import ArgumentError
from timl_jax._extras import require
from timl_jax._files import as_path, check_writable, replacing
from timl_jax.cli._commands import Result, load_for, scores
from timl_jax.cli._sources import open_source
from timl_jax.data import Dataset, Splits, Transform
from timl_jax.model.file import save
from timl_jax.model.held_out import HeldOut
from timl_jax.model.model import Model
from timl_jax.net.net import Net
from timl_jax.train.fit import fit
from timl_jax.train.sharding import Placement


def train(arguments: Namespace) -> Result:
    """Train, save, and score on the test split, the validation split or a held-out fifth."""
    if arguments.cluster:
        _join(*arguments.cluster)
    device_id = "all" if arguments.device == "all" else arguments.device.split(",")
    _check_early(arguments, device_id)
    model, (dataset, validation, test) = _model_and_data(arguments)
    part, scored, record = "test" if test else "validation", test or validation, None
    assert dataset is not None
    if scored is None:
        # A model that is trained further keeps its split, or it would be scored on images that it has seen.
        seed = model.held_out.seed if model.held_out else arguments.seed
        dataset, scored, record = HeldOut.split(dataset, seed=seed)
        part = "held-out"
        print(f"no test split: holding out {len(scored):,} images, a seeded, stratified fifth", file=sys.stderr)
    model.check_images(scored.images)
    print(f"training {model.net!r} on {dataset!r}", file=sys.stderr)
    checkpoint = arguments.out and f"{arguments.out}.checkpoint"
    model, history = fit(
        dataclasses.replace(model, held_out=record),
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
        raise KeyboardInterrupt(
            "run it again with --resume to continue" if checkpoint else "without --out, nothing is saved"
        )
    if arguments.out and jax.process_index() == 0:
        save(arguments.out, model)
        as_path(checkpoint).unlink(missing_ok=True)
    if arguments.plot and jax.process_index() == 0:
        with replacing(arguments.plot) as temporary:
            plot.curves(history).savefig(temporary, format=_picture_format(arguments.plot), dpi=120)
    fields, text = scores(model.evaluate(scored), part)
    figures = {name: value for name, value in vars(history).items() if name not in ("step_loss", "interrupted")}
    fields |= {"epochs": len(history), "history": figures, "out": arguments.out}
    return fields, f"{text}\nsaved {arguments.out}" if arguments.out else text


def _join(address: str, count: str, index: str) -> None:
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count) and ":" in address):
        raise ArgumentError(
            "--cluster takes the first process's HOST:PORT, the number of processes, and this one's, from 0"
        )
    jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)


def _picture_format(path: str) -> str:
    return as_path(path).suffix.lower().lstrip(".") or "png"


def _check_early(arguments: Namespace, device_id: str | list[str]) -> None:
    """Refuse now what would otherwise fail after the data is read, or after training."""
    Placement.of(device_id)
    _checks.integer("--epochs", arguments.epochs)
    if arguments.resume and not arguments.out:
        raise ArgumentError("--resume needs the --out of the run to continue")
    for path in filter(None, (arguments.out, arguments.plot)):
        check_writable(path)
    if arguments.out and as_path(arguments.out).suffix.lower() == ".onnx":
        raise ArgumentError("--out writes a model file; name it .timl, and then use `timl convert` for ONNX")
    if arguments.plot:
        require("matplotlib", "demo")
        _checks.choice("the format of --plot", _picture_format(arguments.plot), ("png", "svg", "pdf", "jpg"))


def _model_and_data(arguments: Namespace) -> tuple[Model, Splits]:
    """Fit a named net or a bare prototxt to the data, and read the data to fit any other."""
    name = arguments.net
    size = arguments.size and _checks.pair("--size", arguments.size * 2 if len(arguments.size) == 1 else arguments.size)
    if arguments.weights is None and name in models.BY_NAME:
        splits = data.load(arguments.data, size=size, cache=arguments.cache)
        dataset = _training_set(splits, arguments)
        model = Model(models.BY_NAME[name](dataset.image_shape, dataset.num_classes), None)
    else:
        source = open_source(name, arguments, size and (3, *size))
        model = Model(source, None) if isinstance(source, Net) else source
        splits = load_for(model, arguments)
        model = _with_classes_of(model, _training_set(splits, arguments))
    if size not in (None, model.raw_shape[1:]):
        raise ArgumentError(f"--size {size} cannot apply: this data or net is fixed at {model.raw_shape[1:]}")
    return model, splits


def _training_set(splits: Splits, arguments: Namespace) -> Dataset:
    if splits.train is None:
        raise ArgumentError(
            f"{arguments.data} has no training split; to split its test folder for training, name that folder"
        )
    return splits.train


def _with_classes_of(model: Model, dataset: Dataset) -> Model:
    """Keep the model's head if it knows the data's classes, and otherwise give it a new one."""
    if model.class_names and dataset.class_names:
        known = set(dataset.class_names) <= set(model.class_names)
    else:
        known = dataset.num_classes == model.net.output_shape[0]
    if known:
        return model
    print(f"giving the net a new head for {dataset.num_classes} classes", file=sys.stderr)
    return model.with_classes(dataset.class_names or [str(label) for label in range(dataset.num_classes)])


def _augmentation(arguments: Namespace, model: Model) -> Transform | None:
    if not arguments.mirror and not arguments.shift:
        return None
    crops = arguments.shift or model.transform.crop_size
    return Transform(
        crop="random" if crops else "center", padding=arguments.shift, mirror="random" if arguments.mirror else "never"
    )

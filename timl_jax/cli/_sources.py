"""Nets and models as the command line names them."""

import argparse
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax

from timl_jax import _checks, _devices, models
from timl_jax._display import note
from timl_jax._errors import ArgumentError, FormatError, MissingFileError
from timl_jax._files import as_path, check_writable, reading, same_file
from timl_jax.data import Transform
from timl_jax.data.internal import PixelRange
from timl_jax.interop import load_caffe, load_onnx
from timl_jax.interop.internal import preprocessing
from timl_jax.model import Model, load, read_tensors
from timl_jax.net import Net

_RESNETS = ("resnet18", "resnet50")


def is_prototxt(name: str) -> bool:
    """Tell whether a name is that of a Caffe net."""
    return as_path(name).suffix.lower() in (".prototxt", ".pbtxt", ".txt")


def is_onnx(name: str) -> bool:
    """Tell whether a name is that of an ONNX file."""
    return as_path(name).suffix.lower() == ".onnx"


def size_of(arguments: argparse.Namespace) -> _checks.Pair | None:
    """Give --size as (height, width)."""
    return arguments.size and _checks.pair("--size", arguments.size * 2 if len(arguments.size) == 1 else arguments.size)


def check_size(arguments: argparse.Namespace, source: Net | Model) -> None:
    """Refuse a --size that had no effect."""
    found = tuple((source.net if isinstance(source, Model) else source).input_shape[1:])
    raw = source.raw_shape[1:] if isinstance(source, Model) else found
    if (size := size_of(arguments)) not in (None, found, raw):
        raise ArgumentError(f"--size {size} cannot apply: this data or net is fixed at {raw}")


def check_outputs(
    arguments: argparse.Namespace, source: str, model: Mapping[str, str | None], **others: str | None
) -> None:
    """Refuse outputs that cannot be written, or that would replace each other or an input.

    Only `model` may replace the `source`, and only if that is a saved model.
    """
    outputs = {name: path for name, path in {**model, **others}.items() if path is not None}
    inputs = {"the net": source, "--weights": arguments.weights, "the data": getattr(arguments, "data", None)}
    inputs["--mean"] = arguments.mean and arguments.mean[0]
    if source and as_path(source).is_dir():
        inputs |= {f"the net's {name}": str(as_path(source) / name) for name in ("config.json", "model.safetensors")}
    foreign = is_prototxt(source) or as_path(source).suffix.lower() in (".json", ".safetensors", ".onnx")
    for path in outputs.values():
        check_writable(path)
    existing = [(name, path) for name, path in inputs.items() if path and as_path(path).is_file()]
    pairs = [*itertools.combinations(outputs.items(), 2), *itertools.product(outputs.items(), existing)]
    for (first, path), (second, other) in pairs:
        if same_file(path, other) and not (first in model and second == "the net" and not foreign):
            raise ArgumentError(f"{first} and {second} are the same file, {path}; give each its own")


def open_model(arguments: argparse.Namespace) -> Model:
    """Give the model that a command is to run, on its device."""
    target, source = _devices.device(arguments.device), open_source(arguments.model, arguments, trained=True)
    check_size(arguments, source)
    if not isinstance(source, Model):
        raise ArgumentError(
            f"{arguments.model} has no weights; train it with `timl train DATA --net {arguments.model}`"
        )
    return jax.device_put(source, target)


def open_source(name: str, arguments: argparse.Namespace, *, trained: bool = False) -> Net | Model:
    """Give a `Net` for a bare name or a JSON file, and otherwise a `Model`. --size applies where it is free.

    If `trained`, the name of a pretrained net means its published weights.
    """
    weights, path, size = getattr(arguments, "weights", None), as_path(name), size_of(arguments)
    shape: dict[str, Any] = {} if size is None else {"input_shape": (3, *size)}
    published = (trained and name in models.PRETRAINED) or (name not in models.BY_NAME and is_published(name))
    if name not in models.BY_NAME and not published and not path.exists():
        raise MissingFileError(f"{name} does not exist, and is not one of the nets {', '.join(models.BY_NAME)}")
    stated = _preprocessing(arguments)
    if is_prototxt(name) and weights is not None:
        return load_caffe(path, weights, input_shape=size, **stated)
    if is_onnx(name) and weights is None:
        return _open_onnx(name, size, stated, warn=trained)
    if stated:
        raise ArgumentError("--mean, --scale, --bgr and --rgb go with an .onnx file, or a prototxt and its --weights")
    if published and weights is None:
        return models.pretrained(name, size=size)
    if is_prototxt(name):
        return dataclasses.replace(load_caffe(path, input_shape=size), params=None, state={}, transform=Transform())
    if weights is not None:
        if name not in _RESNETS:
            raise ArgumentError(f"--weights goes with a prototxt, {' or '.join(_RESNETS)}; not with {name}")
        return models.BY_NAME[name](**shape, weights=weights)
    if name in models.BY_NAME:
        return models.BY_NAME[name](**shape)
    if path.name.lower().endswith((".caffemodel", ".caffemodel.h5")):
        raise ArgumentError(f"{name} holds only weights; name its prototxt, and pass it as --weights")
    if path.suffix.lower() == ".json":
        with reading(path, "a net's JSON"):
            text = path.read_bytes()
        try:
            return Net.from_json(text)
        except ArgumentError as error:
            raise FormatError(f"cannot load {name}: {error}") from None
    if path.suffix.lower() == ".safetensors" and "conv1.weight" in (tensors := read_tensors(path, "weights")[0]):
        return models.BY_NAME[_RESNETS["layer1.0.conv3.weight" in tensors]](**shape, weights=path)
    return load(path)


def is_published(name: str) -> bool:
    """Tell whether a name is a hub's repository, or a folder of its files."""
    return as_path(name).joinpath("config.json").is_file() or (name.startswith("timm/") and not as_path(name).exists())


def _open_onnx(name: str, size: _checks.Pair | None, stated: dict[str, Any], warn: bool) -> Model:
    if isinstance(stated.get("mean"), str):
        raise ArgumentError(f"for an .onnx file, --mean takes imagenet or one number a channel; got {stated['mean']}")
    model = load_onnx(name, input_shape=size, **stated)
    if warn and is_unnormalised(model):
        note(f"{name} gets pixels in 0..255, as no --mean or --scale is given; most PyTorch nets need --mean imagenet")
    return model


def is_unnormalised(model: Model) -> bool:
    """Tell whether nothing says how an imported net's input is to be scaled."""
    return model.transform.pixels == PixelRange() and not model.net.rescales_input


def _preprocessing(arguments: argparse.Namespace) -> dict[str, Any]:
    """Give those of an importer's `mean`, `scale` and `bgr` that the command states."""
    words, scale = getattr(arguments, "mean", None), getattr(arguments, "scale", None)
    stated = {"scale": scale[0] if scale and len(scale) == 1 else scale, "bgr": getattr(arguments, "bgr", None)}
    if words == ["imagenet"]:
        usual, order = preprocessing(), slice(None, None, -1 if stated["bgr"] else 1)
        stated |= {"mean": usual.mean[order], "scale": usual.scale[order] if scale is None else stated["scale"]}
    elif words:
        try:
            stated["mean"] = float(words[0]) if len(words) == 1 else [float(word) for word in words]
        except ValueError:
            if len(words) > 1:
                raise ArgumentError(f"--mean takes one file, or one number a channel; got {' '.join(words)}") from None
            stated["mean"] = words[0]
    return {name: value for name, value in stated.items() if value is not None}

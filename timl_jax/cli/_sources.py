"""Nets and models as the command line names them."""

import argparse
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from timl_jax import _checks, models
from timl_jax._errors import ArgumentError, FormatError, MissingFileError
from timl_jax._files import as_path, check_writable, reading, same_file
from timl_jax.data import Transform
from timl_jax.interop import load_caffe
from timl_jax.model.file import load
from timl_jax.model.model import Model
from timl_jax.model.tensors import read_tensors
from timl_jax.net.net import Net

_PRETRAINED = ("resnet18", "resnet50")


def is_prototxt(name: str) -> bool:
    """Tell whether a name is that of a Caffe net."""
    return as_path(name).suffix.lower() in (".prototxt", ".pbtxt", ".txt")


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
    foreign = is_prototxt(source) or as_path(source).suffix.lower() in (".json", ".safetensors")
    for path in outputs.values():
        check_writable(path)
    existing = [(name, path) for name, path in inputs.items() if path and as_path(path).is_file()]
    pairs = [*itertools.combinations(outputs.items(), 2), *itertools.product(outputs.items(), existing)]
    for (first, path), (second, other) in pairs:
        if same_file(path, other) and not (first in model and second == "the net" and not foreign):
            raise ArgumentError(f"{first} and {second} are the same file, {path}; give each its own")


def open_source(name: str, arguments: argparse.Namespace) -> Net | Model:
    """Give a `Net` for a bare name or a JSON file, and otherwise a `Model`. --size applies where it is free."""
    weights, path, size = getattr(arguments, "weights", None), as_path(name), size_of(arguments)
    shape: dict[str, Any] = {} if size is None else {"input_shape": (3, *size)}
    if name not in models.BY_NAME and not path.exists():
        raise MissingFileError(f"{name} does not exist, and is not one of the nets {', '.join(models.BY_NAME)}")
    if is_prototxt(name) and weights is not None:
        return load_caffe(
            path, weights, mean=_mean(arguments.mean), scale=arguments.scale, bgr=arguments.bgr, input_shape=size
        )
    if (
        getattr(arguments, "mean", None)
        or getattr(arguments, "bgr", None) is not None
        or getattr(arguments, "scale", 1) != 1
    ):
        raise ArgumentError("--mean, --scale, --bgr and --rgb go with a prototxt and its --weights")
    if is_prototxt(name):
        return dataclasses.replace(load_caffe(path, input_shape=size), params=None, state={}, transform=Transform())
    if weights is not None:
        if name not in _PRETRAINED:
            raise ArgumentError(f"--weights goes with a prototxt, {' or '.join(_PRETRAINED)}; not with {name}")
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
        return models.BY_NAME[_PRETRAINED["layer1.0.conv3.weight" in tensors]](**shape, weights=path)
    return load(path)


def _mean(words: Sequence[str] | None) -> Any:
    try:
        return words and [float(word) for word in words]
    except ValueError:
        if words and len(words) > 1:
            raise ArgumentError(f"--mean takes one file, or one number a channel; got {' '.join(words)}") from None
        return words and words[0]

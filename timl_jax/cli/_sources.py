"""Nets and models as the command line names them."""

import argparse
from collections.abc import Sequence
from typing import Any

from timl_jax import models
from timl_jax._errors import ArgumentError, FormatError, MissingFileError
from timl_jax._files import as_path, reading
from timl_jax.interop import load_caffe
from timl_jax.model.file import load
from timl_jax.model.model import Model
from timl_jax.model.tensors import read_tensors
from timl_jax.net.net import Net

_PRETRAINED = ("resnet18", "resnet50")


def open_source(name: str, arguments: argparse.Namespace, input_shape: Sequence[int] | None = None) -> Net | Model:
    """Give a `Model` if there are weights, and otherwise a `Net`. `input_shape` applies where it is free."""
    weights, path = getattr(arguments, "weights", None), as_path(name)
    shape: dict[str, Any] = {} if input_shape is None else {"input_shape": input_shape}
    if name not in models.BY_NAME and not path.exists():
        raise MissingFileError(f"{name} does not exist, and is not one of the nets {', '.join(models.BY_NAME)}")
    if path.suffix.lower() in (".prototxt", ".pbtxt"):
        if weights is None:
            return load_caffe(path, **shape).net
        return load_caffe(path, weights, mean=_mean(arguments.mean), scale=arguments.scale, bgr=arguments.bgr)
    if getattr(arguments, "mean", None) or getattr(arguments, "bgr", False) or getattr(arguments, "scale", 1) != 1:
        raise ArgumentError("--mean, --scale and --bgr go with a prototxt and its --weights")
    if weights is not None:
        if name not in _PRETRAINED:
            raise ArgumentError(f"--weights goes with a prototxt, {' or '.join(_PRETRAINED)}; not with {name}")
        return models.BY_NAME[name](**shape, weights=weights)
    if name in models.BY_NAME:
        return models.BY_NAME[name](**shape)
    if path.suffix.lower() == ".caffemodel":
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
        return words and words[0]

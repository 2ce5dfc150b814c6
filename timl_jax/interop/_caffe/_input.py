"""The shape and the preprocessing of a Caffe net's input."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError, MissingFileError, cure
from timl_jax._files import PathLike
from timl_jax.data import Transform
from timl_jax.interop._caffe._schema import Message, read_blob

# A training prototxt leaves the shape to its database. Those of Caffe's own examples are known by name.
_DATABASES = {"mnist": (1, 28, 28), "cifar": (3, 32, 32)}


def _option(layer: Message, name: str) -> Any:
    """Read an option of a data layer from whichever of its blocks sets it."""
    blocks = [] if layer is None else [block for field, block in layer.ListFields() if field.name.endswith("_param")]
    return next((value for block in blocks for field, value in block.ListFields() if field.name == name), None)


def read_mean(
    mean: PathLike | npt.ArrayLike | None, layer: Message, prototxt: Path, required: bool
) -> np.ndarray | None:
    """Give the caller's mean, or else the one that the data layer names."""
    if mean is None and (name := _option(layer, "mean_file")):
        places = [Path(name), prototxt.parent / name, prototxt.parent / Path(name).name]
        mean = next((place for place in places if place.is_file()), None)
        if mean is None and required:
            option = cure("mean=", "--mean")
            raise MissingFileError(
                f"{prototxt} subtracts the mean file {name}, which was not found; pass it as {option}"
            )
    if isinstance(mean, str | os.PathLike):
        mean = read_blob(mean)
    mean = _option(layer, "mean_value") if mean is None else mean
    if mean is None:
        return None
    mean = np.asarray(mean, np.float32)
    if mean.size == 1:
        return mean.reshape(())
    return mean[0] if mean.ndim == 4 and len(mean) == 1 else mean


def stated_shape(net: Message, layer: Message, mean: np.ndarray | None, likely_channels: int) -> tuple[int | None, ...]:
    """Find one example's shape, after any crop. A side that the files leave open is None."""
    declared = _option(layer, "shape") or net.input_shape
    if dims := (declared[0].dim if declared else net.input_dim):
        return tuple(dims[1:])
    source = (_option(layer, "source") or "").lower()
    shape: Sequence[int | None] = next((shape for name, shape in _DATABASES.items() if name in source), (None,) * 3)
    if mean is not None and mean.ndim:
        shape = mean.shape if mean.ndim == 3 else (len(mean), *shape[1:])
    grey = _option(layer, "force_gray") or _option(layer, "is_color") is False
    channels = _option(layer, "channels") or (1 if grey else shape[0] or likely_channels)
    sides = [
        _option(layer, "crop_size") or _option(layer, f"new_{side}") or _option(layer, side) or known
        for side, known in zip(("height", "width"), shape[1:], strict=True)
    ]
    return (channels, *sides)


def input_shape(stated: tuple[Any, ...], asked: Sequence[int] | None) -> Shape:
    """Let the caller's (channels, height, width), or (height, width), override what the files state."""
    shape = stated if asked is None else tuple(asked if len(asked) != 2 else (*stated[:1], *asked))
    if None in shape:
        advice = cure("pass input_shape=(channels, height, width)", "pass --size")
        raise ArgumentError(f"it does not state its input's size; {advice}")
    if len(shape) != 3:
        raise ArgumentError(f"its input must be images (channels, height, width), not {shape}")
    return shape


def is_bgr(stated: bool | None, sources: Sequence[tuple[str, Message]], required: bool) -> bool:
    """Settle the order of three channels, given the data layers of both phases with their types."""
    if stated is not None:
        return stated
    # Caffe decodes image files with OpenCV. A database holds whatever order its maker wrote.
    if any(kind == "ImageData" or _option(layer, "force_color") for kind, layer in sources):
        return True
    if required:
        advice = cure("bgr=True or bgr=False", "--bgr or --rgb")
        raise ArgumentError(
            f"it does not say whether the net was trained on BGR or RGB; pass {advice}. Nets that were trained on "
            "image files, as ImageNet's were, take BGR, and Caffe's CIFAR examples take RGB"
        )
    return False


def input_transform(
    layer: Message, shape: Shape, mean: np.ndarray | None, scale: npt.ArrayLike, bgr: bool, resized: bool
) -> Transform:
    """Combine the caller's options with the data layer's. `resized` says that the files state another size."""
    if mean is not None and mean.ndim and len(mean) != shape[0]:
        raise ArgumentError(f"the mean has {len(mean)} channels, but the net takes {shape[0]}")
    if np.ndim(scale) == 0 and scale == 1:
        scale = _option(layer, "scale")
    size: Shape = (_option(layer, "new_height") or shape[1], _option(layer, "new_width") or shape[2])
    size = shape[1:] if resized else size
    if mean is not None and mean.ndim == 3 and mean.shape[1:] not in ((1, 1), size):
        mean, size = (mean.mean((1, 2)), size) if resized else (mean, mean.shape[1:])
    return Transform(
        mean=mean,
        scale=scale,
        size=size,
        crop_size=None if size == shape[1:] else shape[1:],
        bgr=bgr,
        pixel_max=None if mean is None and scale is None else 255,
    )

"""Weights from a safetensors file under torchvision's and timm's names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax._errors import FormatError
from timl_jax._files import PathLike
from timl_jax.data import Transform
from timl_jax.data.internal import Interpolation
from timl_jax.model import Model, read_tensors
from timl_jax.net import Net

_NAMES = {"scale": "weight", "mean": "running_mean", "variance": "running_var"}
IMAGENET_SHAPE = (3, 224, 224)
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def preprocessing(
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_DEVIATION,
    crop_pct: float = 0.95,
    interpolation: Interpolation = "bicubic",
) -> Transform:
    """Make a transform from timm's terms, which are for pixels in 0..1. The defaults are those of its ResNets."""
    framing: dict[str, Any] = {"resize": True, "crop_fraction": crop_pct, "interpolation": interpolation}
    return Transform(mean=255 * np.array(mean, float), scale=1 / (255 * np.array(std, float)), pixel_max=255, **framing)


def load_imagenet_weights(
    net: Net, path: PathLike, transform: Transform | None = None, *, whole: bool = False
) -> Model:
    """Fill a net whose layers have PyTorch's names. Unless `whole`, a head of another width is drawn afresh."""
    tensors, _ = read_tensors(path, "a safetensors file")
    head, classes = net.layers[-1], net.output_shape[0]
    saved_classes = classes if whole else len(tensors.get(f"{head.name}.bias", range(classes)))
    net = dataclasses.replace(net, layers=[*net.layers[:-1], dataclasses.replace(head, features=saved_classes)])  # type: ignore[call-arg]

    def take(keys: tuple[jax.tree_util.DictKey, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        layer, part = (str(key.key) for key in keys)
        name = layer if layer in tensors else f"{layer}.{_NAMES.get(part, part)}"
        # A `Linear` module over the channels is a 1x1 convolution here.
        if name not in tensors or like.shape not in (tensors[name].shape, (*tensors[name].shape, 1, 1)):
            found = tensors[name].shape if name in tensors else "none"
            raise FormatError(
                f"{path} is for another net: layer {layer!r} needs {name} {like.shape}, but it has {found}"
            )
        return jnp.asarray(tensors.pop(name).astype(np.float32).reshape(like.shape))

    params, state = (jax.tree.map_with_path(take, shapes) for shapes in net.weight_shapes)
    if spare := [name for name in tensors if not name.endswith(".num_batches_tracked")]:
        raise FormatError(f"{path} is for another net: this one has no layer for {min(spare)}")
    model = Model(net, params, state, transform or preprocessing())
    if saved_classes == classes:
        return model
    return dataclasses.replace(model.with_classes([str(number) for number in range(classes)]), class_names=None)

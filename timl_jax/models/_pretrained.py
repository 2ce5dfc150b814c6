"""Nets with the weights and the preprocessing that timm publishes."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._display import note
from timl_jax._errors import ArgumentError, FileError, FormatError, MissingExtraError, MissingFileError
from timl_jax._extras import require
from timl_jax._files import PathLike, as_path, reading
from timl_jax.interop.internal import load_imagenet_weights, preprocessing
from timl_jax.model import Model
from timl_jax.models._convnext import convnext_tiny
from timl_jax.models._mobile import efficientnet_b0, mobilenet_v3_large, mobilenet_v3_small
from timl_jax.models._resnet import resnet18, resnet50
from timl_jax.net import Net

_REPOSITORIES: dict[Callable[..., Net], str] = {
    resnet18: "timm/resnet18.a1_in1k",
    resnet50: "timm/resnet50.a1_in1k",
    mobilenet_v3_small: "timm/mobilenetv3_small_100.lamb_in1k",
    mobilenet_v3_large: "timm/mobilenetv3_large_100.ra_in1k",
    efficientnet_b0: "timm/efficientnet_b0.ra_in1k",
    convnext_tiny: "timm/convnext_tiny.fb_in1k",
}
PRETRAINED = {build.__name__: repository for build, repository in _REPOSITORIES.items()}
_ARCHITECTURES = {name.removeprefix("timm/").split(".")[0]: build for build, name in _REPOSITORIES.items()}
_SETTINGS = ("mean", "std", "crop_pct", "interpolation")
# timm's own files do not name ImageNet's classes.
_NAMES_REPOSITORY = "microsoft/resnet-50"


def pretrained(name: PathLike, *, size: IntOrPair | None = None) -> Model:
    """Give a model that was trained on ImageNet, with its publisher's preprocessing and its class names.

    Its files are downloaded from huggingface.co once, into that hub's cache.

    Args:
        name: "resnet18", "resnet50", "mobilenet_v3_small", "mobilenet_v3_large", "efficientnet_b0" or "convnext_tiny";
            other weights for one of those, such as "timm/resnet50.tv2_in1k"; or a folder that holds timm's
            `config.json` and `model.safetensors`.
        size: the (height, width) of its input. By default the one that it was trained at.

    >>> model = timl.models.pretrained("mobilenet_v3_small", size=128)
    >>> model.with_classes(["cat", "dog"]).net.output_shape
    (2,)
    """
    wanted, fetch = None if size is None else _checks.pair("size", size), _source(name)
    path = fetch("config.json")
    with reading(path, "timm's config.json", ValueError, LookupError, TypeError, AttributeError, RecursionError):
        config = json.loads(path.read_bytes())
        if (architecture := config["architecture"]) not in _ARCHITECTURES or config.get("model_args"):
            raise FormatError(
                f"{name} is {'a changed' if architecture in _ARCHITECTURES else 'a'} {architecture!r}, and only "
                f"{', '.join(_ARCHITECTURES)} are built in; export it to ONNX, and load that"
            )
        settings, classes, labels = config["pretrained_cfg"], config["num_classes"], config.get("label_names")
        if (mode := settings.get("crop_mode", "center")) != "center":
            raise FormatError(f"{name} has the crop_mode {mode!r}, and only 'center' is supported")
        if missing := [key for key in _SETTINGS if settings.get(key) is None]:
            raise ValueError(f"its pretrained_cfg has no {missing[0]}")
        transform = preprocessing(*(settings[key] for key in _SETTINGS))
        channels, *own_size = settings["input_size"]
    try:
        net = _ARCHITECTURES[architecture]((channels, *(wanted or own_size)), classes)
    except ArgumentError as error:
        raise ArgumentError(f"cannot build {name}: {error}") from None
    model = load_imagenet_weights(net, fetch("model.safetensors"), transform, whole=True)
    if not isinstance(labels, list):
        labels = _imagenet_names() if classes == 1000 else None
    return dataclasses.replace(model, class_names=labels and _distinct(labels))


def _source(name: PathLike) -> Callable[[str], Path]:
    """Give the function from a file's name to its path. A known name means the hub even if a folder has it."""
    repository = PRETRAINED.get(name, name) if isinstance(name, str) else ""
    if repository not in PRETRAINED.values() and as_path(name).is_dir():
        return as_path(name).joinpath
    if not repository.startswith("timm/"):
        raise MissingFileError(f"{name} is no folder, and is not one of the pretrained nets {', '.join(PRETRAINED)}")
    return lambda file: _downloaded(repository, file)


def _downloaded(repository: str, file: str) -> Path:
    hub = require("huggingface_hub", "pretrained")
    try:
        kept = hub.try_to_load_from_cache(repository, file)
        return Path(kept if isinstance(kept, str) else hub.hf_hub_download(repository, file))
    except Exception as error:  # the hub passes on the errors of whichever HTTP library it uses
        cause = " ".join(str(error).split())
        raise FileError(
            f"cannot download {file} of {repository} ({cause:.200}); name a folder that holds its files instead"
        ) from None


def _imagenet_names() -> list[str] | None:
    try:
        path = _downloaded(_NAMES_REPOSITORY, "config.json")
        with reading(path, "a list of classes", ValueError, LookupError):
            labels = json.loads(path.read_bytes())["id2label"]
            return [labels[str(number)] for number in range(1000)]
    except FileError, MissingExtraError:
        note(f"the classes have numbers and no names, which come from huggingface.co/{_NAMES_REPOSITORY}")
        return None


def _distinct(names: Sequence[object]) -> list[str]:
    """Add its number to a repeated name: ImageNet has a crane that is a bird, and one that is a machine."""
    first = {name: number for number, name in reversed([*enumerate(map(str, names))])}
    return [name if first[name] == number else f"{name} ({number})" for number, name in enumerate(map(str, names))]

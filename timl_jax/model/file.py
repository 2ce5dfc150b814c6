"""The model file: one safetensors file, with the structure as JSON in its metadata."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np

from timl_jax import _checks
from timl_jax._devices import DeviceId, device
from timl_jax._errors import ArgumentError, DTypeError, FormatError, TimlError
from timl_jax._files import PathLike
from timl_jax.data import Transform
from timl_jax.model.held_out import HeldOut
from timl_jax.model.model import Model
from timl_jax.model.state import TrainState
from timl_jax.model.tensors import flatten, read_tensors, unflatten, write_tensors
from timl_jax.net.net import Net
from timl_jax.ops._operator import freeze

Level = Literal["structure", "params", "state"]

FORMAT_VERSION = 1
_KEY = "timl_jax"


def save(path: PathLike, model: Model | Net, *, level: Level = "params", train_state: TrainState | None = None) -> None:
    """Write a model to one file, which replaces any old one only once it is whole.

    Args:
        level: "structure" is the net, the transform and the class names. "params" adds the weights and running
            statistics. "state" adds the rest of `train_state`, whose weights then stand in for the model's.
    """
    write_model(path, model, level, train_state)


def load(path: PathLike, *, device_id: DeviceId | None = None) -> Model:
    """Read a model of any level. Nothing that the file names is imported or run.

    Without a `device_id`, the weights follow the data that they are used with.
    """
    target = None if device_id is None else device(device_id)
    return jax.device_put(ModelFile(path).model, target)


def load_train_state(path: PathLike, optimizer: Any, *, device_id: DeviceId | None = None) -> TrainState:
    """Read a file of level "state", for an optimiser of the same kind as the one that was saved."""
    target = None if device_id is None else device(device_id)
    return jax.device_put(ModelFile(path).train_state(optimizer), target)


def write_model(
    path: PathLike,
    model: Model | Net,
    level: Level,
    train_state: TrainState | None,
    run: Mapping[str, Any] | None = None,
    **trees: Any,
) -> None:
    """Write a model file. A checkpoint adds its `run` record and further `trees`."""
    _checks.choice("level", level, ("structure", "params", "state"))
    if isinstance(model, Net) and level != "params":
        model = Model(model, None)
    if not isinstance(model, Model):
        raise DTypeError(
            f"save takes a path and then a Model, or a Net at level='structure'; got {type(model).__name__}"
        )
    if (level == "state") != (train_state is not None):
        raise ArgumentError("level='state' and train_state= go together")
    header = {
        "format": FORMAT_VERSION,
        "level": level,
        "net": json.loads(model.net.to_json()),
        "transform": model.transform.to_dict(),
        "class_names": model.class_names,
        "classifier": model.classifier,
        "ignore_label": model.ignore_label,
        "held_out": model.held_out and dataclasses.asdict(model.held_out),
        "run": run,
    }
    if train_state is not None:
        trees |= train_state._asdict()
        header["key"] = str(jax.random.key_impl(train_state.key))
    elif level == "params":
        trees["params"], trees["state"] = model.weights
    if level != "structure":
        model.net.check_weights(trees["params"], trees["state"])
    tensors = flatten(**trees)
    write_tensors(path, tensors, {_KEY: json.dumps(header | {"checksum": _checksum(tensors)})})


class ModelFile:
    """The checked contents of a model file."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.tensors, metadata = read_tensors(path, "a model file")
        try:
            self.header = json.loads(metadata[_KEY])
            version = int(self.header["format"])
        except (LookupError, TypeError, ValueError):
            raise FormatError(f"{path} is a safetensors file, but not a timl-jax model") from None
        if version > FORMAT_VERSION:
            raise FormatError(
                f"{path} has format {version}, newer than the {FORMAT_VERSION} known here; upgrade timl-jax"
            )

    def tree(self, prefix: str, like: Any) -> Any:
        """Read one of the file's pytrees."""
        return unflatten(prefix, like, self.tensors, self.path)

    @functools.cached_property
    def model(self) -> Model:
        """The model, on the host."""
        try:
            header = self.header
            net, held_out = Net.from_json(json.dumps(header["net"])), header["held_out"]
            params = state = None
            if header["level"] != "structure":
                params, state = map(self.tree, ("params", "state"), net.weight_shapes)
            if header["checksum"] != _checksum(self.tensors):
                raise FormatError(f"{self.path} is corrupt: its weights do not match their checksum")
            return Model(
                net,
                params,
                state,
                Transform(**header["transform"]),
                header["class_names"],
                classifier=header["classifier"],
                ignore_label=header["ignore_label"],
                held_out=held_out and HeldOut(**{name: freeze(value) for name, value in held_out.items()}),
            )
        except FormatError:
            raise
        except TimlError as error:
            raise FormatError(f"cannot load {self.path}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"{self.path} has a corrupt header: {error!r}") from None

    def train_state(self, optimizer: Any) -> TrainState:
        """Rebuild the training state, on the host."""
        model = self.model
        if self.header["level"] != "state":
            raise FormatError(f"{self.path} was saved at level {self.header['level']!r}, with no training state")

        def start(*weights: Any) -> TrainState:
            return TrainState.create(*weights, optimizer, jax.random.key(0, impl=self.header["key"]))  # type: ignore[call-arg]

        like = jax.eval_shape(start, *model.weights)
        try:
            return TrainState(*map(self.tree, TrainState._fields, like))
        except FormatError as error:
            raise FormatError(f"{error}; it was saved with another optimiser") from None


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum

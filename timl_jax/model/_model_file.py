"""The model file: one safetensors file, with the structure as JSON in its metadata."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from timl_jax import _checks
from timl_jax._devices import DeviceId, device
from timl_jax._errors import ArgumentError, DTypeError, FormatError, TimlError
from timl_jax._files import PathLike
from timl_jax.data import Transform
from timl_jax.layers import Layer
from timl_jax.layers.internal import Arrays
from timl_jax.model import _header
from timl_jax.model._header import header_metadata, read_header
from timl_jax.model._model import Model
from timl_jax.model._seen import OldSplit, Seen
from timl_jax.model._state import TrainState
from timl_jax.model._tensors import flatten, read_tensors, unflatten, write_tensors
from timl_jax.net import Net, class_chooser, layer_probes, net_arguments

SaveLevel = Literal["structure", "params", "state"]


def save(
    path: PathLike, model: Model | Net, *, level: SaveLevel = "params", train_state: TrainState | None = None
) -> None:
    """Write a model to one file, which replaces any old one only once it is whole.

    Args:
        level: "structure" is the net, the transform and the class names. "params" adds the weights and running
            statistics. "state" adds the rest of `train_state`, whose weights then stand in for the model's.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.save("digits.timl", model, level="structure")
    >>> timl.load("digits.timl").params is None
    True
    """
    write_model(path, model, level, train_state)


def load(path: PathLike, *, device_id: DeviceId | None = None, layers: Collection[type[Layer]] = ()) -> Model:
    """Read a model of any level. Nothing that the file names is imported or run.

    Args:
        device_id: without one, the weights follow the data that they are used with.
        layers: classes of your own to use, whatever they compute. Otherwise a layer gets the class of its name that
            computes what it did when it was saved.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.save("digits.timl", model)
    >>> timl.load("digits.timl").net == net
    True
    """
    target, file = None if device_id is None else device(device_id), ModelFile(path)
    return jax.device_put(file.model(file.net(layers)), target)


def load_train_state(
    path: PathLike,
    optimizer: optax.GradientTransformation,
    *,
    device_id: DeviceId | None = None,
    layers: Collection[type[Layer]] = (),
) -> TrainState:
    """Read a file of level "state", for an optimiser of the same kind as the one that was saved.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> optimizer = optax.adam(1e-3)
    >>> state = timl.TrainState.create(model.params, model.state, optimizer, jax.random.key(1))
    >>> timl.save("run.timl", model, level="state", train_state=state._replace(step=jnp.int32(7)))
    >>> int(timl.load_train_state("run.timl", optimizer).step)
    7
    """
    target, file = None if device_id is None else device(device_id), ModelFile(path)
    return jax.device_put(file.train_state(file.model(file.net(layers)), optimizer), target)


def write_model(
    path: PathLike,
    model: Model | Net,
    level: SaveLevel,
    train_state: TrainState | None,
    run: Mapping[str, Any] | None = None,
    **trees: PyTree,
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
    fields = {
        "level": level,
        "net": json.loads(model.net.to_json()),
        "probes": layer_probes(model.net),
        "transform": model.transform.to_dict(),
        "class_names": model.class_names,
        "task": {
            "name": model.task,
            "cost": model.cost,
            "ignore_label": model.ignore_label,
            "head_weights": dict(model.head_weights),
        },
        "run": run,
    }
    if train_state is not None:
        trees |= train_state._asdict()
        fields["key"] = str(jax.random.key_impl(train_state.key))
    elif level == "params":
        trees["params"], trees["state"] = model.weights
    if level != "structure":
        model.net.check_weights(trees["params"], trees["state"])
        fields["old_split"] = model.trained_on.old_split and model.trained_on.old_split._asdict()
        fields["trained_sizes"] = model.trained_on.sizes
        trees["trained_on"] = model.trained_on.digests if len(model.trained_on.digests) else None
    tensors = flatten(**trees)
    write_tensors(path, tensors, header_metadata(fields, tensors))


class ModelFile:
    """The contents of a model file, with its header in the newest format."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.tensors, metadata = read_tensors(path, "a model file")
        with self._explained():
            self.header = read_header(metadata, path)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FormatError:
            raise
        except TimlError as error:
            raise FormatError(f"cannot load {self.path}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            raise FormatError(f"{self.path} has a corrupt header: {error!r:.200}") from None

    def tree(self, prefix: str, like: PyTree) -> PyTree:
        """Read one of the file's pytrees."""
        return unflatten(prefix, like, self.tensors, self.path)

    def net(self, layers: Collection[type[Layer]] = ()) -> Net:
        """Build the net. `layers` is as for `load`."""
        with self._explained():
            choose = class_chooser(self.header["probes"], layers)
            return Net(**net_arguments(self.header["net"], choose, saved=True))

    def model(self, net: Net) -> Model:
        """Check the tensors, and give the model on the host."""
        with self._explained():
            fields, params, state = self.header, None, None
            if fields["level"] != "structure":
                params, state = map(self.tree, ("params", "state"), net.weight_shapes, strict=True)
            _header.check_tensors(fields, self.tensors, self.path)
            task, split = dict(fields["task"]), fields["old_split"]
            seen = Seen(old_split=split and OldSplit(**split))
            seen = seen.including(self.tensors.get("trained_on", np.zeros(0, "<u8")), *fields["trained_sizes"])
            transform, names = Transform(**fields["transform"]), fields["class_names"]
            return Model(net, params, state, transform, names, task=task.pop("name"), trained_on=seen, **task)

    def train_state(self, model: Model, optimizer: optax.GradientTransformation) -> TrainState:
        """Rebuild the training state of the file's `model`, on the host."""
        if self.header["level"] != "state":
            raise FormatError(f"{self.path} was saved at level {self.header['level']!r}, with no training state")

        def start(params: Arrays, state: Arrays) -> TrainState:
            return TrainState.create(params, state, optimizer, jax.random.key(0, impl=self.header["key"]))

        like = jax.eval_shape(start, *model.weights)
        try:
            return TrainState(*map(self.tree, TrainState._fields, like, strict=True))
        except FormatError as error:
            raise FormatError(f"{error}; it was saved with another optimiser") from None

"""The `Model`."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from timl_jax import _checks, _tasks
from timl_jax._checks import ArraySource
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError, cure
from timl_jax._files import as_path
from timl_jax._tasks import CostName, TaskName
from timl_jax.data import Dataset, Transform, list_images
from timl_jax.data.internal import (
    RawBatch,
    as_array,
    as_batches,
    checked_names,
    confirm_order,
    described,
    for_unnamed_outputs,
    is_source,
    refuse_unreadable,
)
from timl_jax.layers import Conv, ConvTranspose, Crop, Dense, Layer, Resize
from timl_jax.layers.internal import Arrays
from timl_jax.model._drawn import Drawn
from timl_jax.model._evaluation import Evaluation
from timl_jax.model._heads import Heads, task_for_targets, unsaid_task
from timl_jax.model._objective import Cost, Objective, checked_cost, too_few_outputs
from timl_jax.model._predicting import predict_arrays, predict_files
from timl_jax.model._scoring import evaluate_checked
from timl_jax.model._seen import Seen
from timl_jax.model._tiles import gives_maps
from timl_jax.net import Net, check_images


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A net with its weights, its preprocessing and its task. As a pytree, its leaves are `params` and `state`.

    Attributes:
        params: the trained weights, or None for a file that holds only the structure.
        transform: from raw pixels to the net's input, with no random choices.
        class_names: the name of each output, or None.
        task: what the outputs mean: "classification", "multi_label", "segmentation", "regression", or "features",
            which is the net's output as it is. By default several outputs are the scores of classes.
        cost: the built-in cost that `evaluate` reports, if it is not the task's.
        ignore_label: a label that `fit` and `evaluate` leave out.
        head_weights: by head, its weight in a built-in cost, if that is not 1. A head of weight 0 is only an output.
        trained_on: the record by which `timl train` and `timl eval` keep training images out of their scores.
        drawn: the record by which `fit` knows a head that `with_classes` has just made. No file keeps it.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> probabilities = model.predict(np.zeros((3, 1, 8, 8), np.uint8))
    >>> model.task, probabilities.shape
    ('classification', (3, 10))
    >>> model.with_classes(["cat", "dog"]).net.output_shape
    (2,)
    """

    net: Net
    params: Arrays | None
    state: Arrays | None = dataclasses.field(default_factory=dict)
    transform: Transform = dataclasses.field(default_factory=Transform)
    class_names: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    task: TaskName | None = None
    cost: CostName | None = None
    ignore_label: int | None = None
    head_weights: Mapping[str, float] | Sequence[tuple[str, float]] = ()
    trained_on: Seen = dataclasses.field(default_factory=Seen)
    drawn: Drawn = dataclasses.field(default_factory=Drawn)

    def __post_init__(self) -> None:
        if not isinstance(self.net, Net) or len(self.net.input_shape) != 3:
            raise DTypeError(f"a Model needs a Net that takes (channels, height, width) images, got {self.net!r}")
        if self.params is not None:
            self.net.check_weights(self.params, self.state or {})
        transform, size = (self.transform or Transform()).for_testing(), tuple(self.net.input_shape[1:])
        transform = transform if transform.size else dataclasses.replace(transform, size=size)
        if (transform.crop_size or transform.size) != size:
            raise ArgumentError(
                f"the net takes {size} images, but the transform gives {transform.crop_size or transform.size}; "
                "replace the transform's size and crop_size too"
            )
        vars(self).update(transform=transform, class_names=checked_names(self.class_names))
        if self.class_names is not None and len(self.class_names) != self.net.output_shape[0]:
            raise ArgumentError(f"there are {len(self.class_names)} class names for {self.net.output_shape[0]} outputs")
        self._check_task()

    def _check_task(self) -> None:
        task, output = unsaid_task(self.net) if self.task is None else _tasks.named(self.task), self.net.output_shape
        if not task.fits_outputs(output):
            raise ArgumentError(
                too_few_outputs() if output[0] == 1 else f"{task.name} cannot have the outputs {output}"
            )
        if callable(cost := checked_cost(self.cost)):
            raise DTypeError("a model keeps only a built-in cost; pass your own to fit and evaluate")
        weights = {head: float(_checks.within("a head's weight", w, 0)) for head, w in dict(self.head_weights).items()}
        if not set(weights) <= set(self.net.heads) or weights.get(self.net.heads[-1]) == 0:
            raise ArgumentError(f"head_weights must name some of {listing(self.net.heads)}, and not give the last 0")
        pairs = tuple((head, weights[head]) for head in self.net.heads if weights.get(head, 1) != 1)
        ignored = None if self.ignore_label is None else _checks.integer("ignore_label", self.ignore_label, -(2**31))
        vars(self).update(task=task.name, cost=cost, head_weights=pairs, ignore_label=ignored)

    @property
    def raw_shape(self) -> _checks.Shape:
        """The (channels, height, width) of the raw images that `predict` takes."""
        return (self.net.input_shape[0], *self.transform.size)  # type: ignore[misc]

    @property
    def output_names(self) -> Sequence[str]:
        """The class names or, if there are none, the class numbers as text."""
        return self.class_names or tuple(map(str, range(self.net.output_shape[0])))

    @property
    def weights(self) -> tuple[Arrays, Arrays]:
        """The `params` and the `state`, which must be there."""
        if self.params is None:
            advice = cure("fit", "`timl train DATA --net FILE`")
            raise ArgumentError(f"this model was saved as structure only, with no weights; train it with {advice}")
        return self.params, self.state or {}

    @functools.cached_property
    def heads(self) -> Heads:
        """The net's outputs under the model's task."""
        return Heads(self.net, _tasks.TASKS[str(self.task)], tuple(dict(self.head_weights).items()))

    def apply(self, x: ArrayLike) -> Any:
        """Run the net on input that is already transformed, and return its own output. This works under `jit`."""
        return self.net.apply(*self.weights, x)[0]

    def predict(self, images: Any, *, batch_size: int | None = None) -> Any:
        """Give the task's result, as NumPy arrays, for raw NCHW images, a `Dataset`, files, PIL images or a folder.

        A task with classes gives probabilities, and any other the net's own output. One image or one path gives a
        result with no batch axis, and several heads give a dict. A folder's rows are in the order of
        `data.list_images(folder, recursive=True)`.

        Segmentation covers the whole of each file, or array of another size, at its own size. Where those sizes
        differ, the result is a list.
        """
        if _checks.is_traced(images):
            raise DTypeError("predict reads concrete images; under jit, use model.apply(model.transform(images))")
        if isinstance(images, str | os.PathLike) and os.path.isdir(folder := as_path(images)):
            if not (images := list_images(folder, recursive=True)):
                raise ArgumentError(f"there are no images in {folder}")
        elif is_source(images):
            return jax.tree.map(lambda y: y[0], self.predict([images]))
        images = images.images if isinstance(images, Dataset) else images
        if isinstance(images, Sequence) and all(map(is_source, images)):
            outputs, failures = predict_files(self, images, batch_size)
            refuse_unreadable(failures)
            return outputs
        images, any_size = as_array("images", images), gives_maps(self)
        if images.ndim == 3 and self._takes(images.shape, any_size):
            return jax.tree.map(lambda y: y[0], self.predict(images[None]))
        self.check_images(images, any_size=any_size)
        return predict_arrays(self, images, batch_size)

    def evaluate(
        self, data: Dataset | Iterable[RawBatch], *, cost: Cost = None, top_n: int = 5, batch_size: int | None = None
    ) -> Evaluation:
        """Score the model on a `Dataset`, or on (images, labels) batches.

        Classes are matched by name, and `cost` is as for `fit`.
        """
        parts = as_batches("data", data)
        objective = self.objective(first := next(parts), cost, top_n)
        checked = (self.checked_data(part, objective) for part in itertools.chain([first], parts))
        result = evaluate_checked(self, checked, objective, batch_size)
        labels, names = result.labels, first.class_names
        if self.class_names is None and names and labels is not None and labels.ndim == 1:
            confirm_order(names, self.net.output_shape[0], labels, np.asarray(result.predictions))
        return result

    def with_classes(self, names: Sequence[str], *, seed: int = 0) -> Model:
        """Give the model new heads for fine-tuning: the last weighted layer of each, drawn afresh for these classes."""
        names, layers = checked_names(names) or (), {layer.name: layer for layer in self.net.layers}
        heads = [head for head in self.heads.weights if self.net.shapes[head][0] == self.net.output_shape[0]]
        new = {layer.name: layer for layer in (_rewidened(layers, head, len(names)) for head in heads)}
        net = dataclasses.replace(self.net, layers=list((layers | new).values()))
        params, state, record = None, None, Drawn()
        if self.params is not None:
            fresh = [name for name in layers if name in new or net.shapes[name] != self.net.shapes[name]]
            drawn = net.init(jax.random.key(seed), only=fresh)
            params, state = (kept | more for kept, more in zip(self.weights, drawn, strict=True))
            record = Drawn.of(*(params[name] for name in new))
        own = self.heads.task
        task = own.name if own.has_classes and own.fits_outputs(net.output_shape) else None
        meaning: dict[str, Any] = {"class_names": names, "task": task, "cost": None}
        return dataclasses.replace(self, net=net, params=params, state=state, drawn=record, **meaning)

    def objective(self, data: Dataset, cost: Cost = None, top_n: int = 5) -> Objective:
        """Give the way to score this model on some data. Plain outputs are scored as whatever the targets are."""
        task, cost = self.heads.task, checked_cost(cost or self.cost)
        if task.has_classes and data.task not in (None, task.name):
            raise ArgumentError(f"the model's task is {task.name}, but the data's is {data.task}")
        if not task.has_classes and not callable(cost):
            if data.task not in (None, "features"):
                task = _tasks.named(data.task)
            elif task.name == "features" or not task.fits_targets(data.labels, self.net.output_shape):
                task = task_for_targets(self.net, data.labels, cost)
        ignored = data.ignore_label if self.ignore_label is None else self.ignore_label
        return Objective(self.net, task.name, cost, ignored, self.heads.head_weights, top_n)

    def check_images(self, images: ArraySource, *, any_size: bool = False) -> None:
        """Refuse a batch of raw images of the wrong shape, or in the wrong range."""
        if not self._takes(images.shape[1:], any_size):
            check_images(images.shape, self.raw_shape, "the model")
        self.transform.pixels.check(images[:: max(len(images) // 256, 1)])

    def _takes(self, shape: _checks.Shape, any_size: bool) -> bool:
        if any_size or self.transform.resize:
            return len(shape) == 3 and shape[0] == self.raw_shape[0] and 0 not in shape
        return shape == self.raw_shape

    def checked_data(self, data: Dataset, objective: Objective) -> Dataset:
        """Refuse data that does not fit the model, and renumber its classes to match."""
        if not len(data):
            raise ArgumentError("the data set is empty")
        self.check_images(data.images)
        names = self.class_names
        if names is None and data.class_names is not None and _tasks.TASKS[str(objective.task)].has_classes:
            names = for_unnamed_outputs(data.class_names, self.net.output_shape[0])
        data = data.with_class_order(names)
        if (ignored := objective.ignore_label) is not None and data.ignore_label not in (None, ignored):
            labels = np.array(data.labels, np.int32)
            labels[labels == data.ignore_label] = ignored
            data = dataclasses.replace(data, labels=labels, ignore_label=ignored)
        objective.check_targets(data.labels)
        return data

    def __repr__(self) -> str:
        classes = f", {described(self.task, self.class_names)}" if self.class_names else ""
        return f"Model({self.net!r}, {self.task}{classes})"

    def _repr_html_(self) -> str:
        table = self.net.summary()
        return dataclasses.replace(table, title=f"{self!r}; {self.transform!r}; {table.title}")._repr_html_()


def _rewidened(layers: Mapping[str, Layer], head: str, outputs: int) -> Layer:
    """Give the last weighted layer before a head, with another number of outputs."""
    layer = layers[head]
    while not isinstance(layer, Dense | Conv | ConvTranspose):
        if (len(layer.inputs) > 1 and not isinstance(layer, Resize | Crop)) or layer.inputs[0] not in layers:
            raise ArgumentError(f"no single Dense or Conv layer leads to {head!r}, so none can be replaced")
        layer = layers[layer.inputs[0]]
    width: Any = {"features" if isinstance(layer, Dense) else "filters": outputs}
    return dataclasses.replace(layer, **width)


_STATIC = [field.name for field in dataclasses.fields(Model) if field.name not in ("params", "state")]


def _unflatten(static: tuple[Any, ...], weights: Iterable[Arrays]) -> Model:
    model = object.__new__(Model)  # leaves need not be arrays here, so the checks are skipped
    vars(model).update(zip((*_STATIC, "params", "state"), (*static, *weights), strict=True))
    return model


jax.tree_util.register_pytree_with_keys(
    Model,
    lambda model: (
        [(jax.tree_util.GetAttrKey(name), getattr(model, name)) for name in ("params", "state")],
        tuple(getattr(model, name) for name in _STATIC),
    ),
    _unflatten,
)

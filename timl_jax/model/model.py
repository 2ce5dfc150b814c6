"""The `Model`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from timl_jax import _checks
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.data import Dataset, Transform
from timl_jax.data._dataset import as_array, checked_names
from timl_jax.data._images import read_into
from timl_jax.layers import Conv, ConvTranspose, Dense
from timl_jax.layers._contract import Arrays
from timl_jax.model.evaluation import Evaluation
from timl_jax.model.held_out import HeldOut
from timl_jax.model.inference import over_batches
from timl_jax.model.objective import Cost, Objective, Totals, last_scores, softmax_heads
from timl_jax.net.call import check_images
from timl_jax.net.net import Net


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A net with its weights and its preprocessing. As a pytree, its leaves are `params` and `state`.

    Attributes:
        params: the trained weights, or None for a file that holds only the structure.
        transform: from raw pixels to the net's input, with no random choices.
        class_names: the name of each output, or None.
        classifier: whether the outputs are class scores, which `predict` turns into probabilities.
        ignore_label: a label that `evaluate` leaves out.
        held_out: how `timl train` split its data, if it did.
    """

    net: Net
    params: Arrays | None
    state: Arrays | None = dataclasses.field(default_factory=dict)
    transform: Transform = dataclasses.field(default_factory=Transform)
    class_names: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    classifier: bool = True
    ignore_label: int | None = None
    held_out: HeldOut | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.net, Net) or len(self.net.input_shape) != 3:
            raise DTypeError(f"a Model needs a Net that takes (channels, height, width) images, got {self.net!r}")
        if self.params is not None:
            self.net.check_weights(self.params, self.state or {})
        transform, size = (self.transform or Transform()).for_testing(), tuple(self.net.input_shape[1:])
        transform = transform if transform.size else dataclasses.replace(transform, size=size)
        if (transform.crop_size or transform.size) != size:
            raise ArgumentError(
                f"the net takes {size} images, but the transform gives {transform.crop_size or transform.size}"
            )
        vars(self).update(transform=transform, class_names=checked_names(self.class_names))
        if self.class_names is not None and len(self.class_names) != self.net.output_shape[0]:
            raise ArgumentError(f"there are {len(self.class_names)} class names for {self.net.output_shape[0]} outputs")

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
            raise ArgumentError("this model was saved as structure only, with no weights; train it with fit")
        return self.params, self.state or {}

    @property
    def adds_softmax(self) -> bool:
        """Whether `predict` applies a softmax to the net's outputs."""
        return self.classifier and self.net.output_shape[0] > 1 and not softmax_heads(self.net)

    def apply(self, x: ArrayLike) -> Any:
        """Run the net on input that is already transformed, and return its own output. This works under `jit`."""
        return self.net.apply(*self.weights, x)[0]

    def predict(self, images: Any, *, batch_size: int | None = None) -> Any:
        """Give class probabilities, as NumPy arrays, for raw NCHW images, image files or a `Dataset`.

        One image or one path gives a result with no batch axis, and several heads give a dict.
        A model that was trained on float targets gives the net's own output.
        """
        if _checks.is_traced(images):
            raise DTypeError("predict reads concrete images; under jit, use model.apply(model.transform(images))")
        if isinstance(images, str | os.PathLike):
            return jax.tree.map(lambda y: y[0], self.predict([images]))
        images = images.images if isinstance(images, Dataset) else images
        if isinstance(images, Sequence) and all(isinstance(each, str | os.PathLike) for each in images):
            images = _Files(images, self.raw_shape, 255 if self.transform.pixel_max == 1 else 1)
        else:
            images = as_array("images", images)
            if images.ndim == 3 and (images.shape == self.raw_shape or self.transform.resize):
                return jax.tree.map(lambda y: y[0], self.predict(images[None]))
            self.check_images(images)
        parts = over_batches(_predict, None, self, [images], batch_size)
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(images)], *parts)

    def evaluate(
        self, data: Dataset, *, cost: Cost = None, top_n: int = 5, batch_size: int | None = None
    ) -> Evaluation:
        """Score the model on every example. Classes are matched by name; `cost` is as for `fit`."""
        objective = Objective(cost or ("cross_entropy" if self.classifier else None), None, self.ignore_label, top_n)
        data = self.checked_data(data, objective)
        parts = over_batches(_evaluate, objective, self, [data.images, data.labels], batch_size)
        totals, *pairs = zip(*parts, strict=True)
        loss, accuracy, top_n_accuracy = Totals(*zip(*totals, strict=True)).means()
        labels = best = None
        if accuracy is not None:
            labels, best = (np.concatenate(each, dtype=np.int32)[: len(data)] for each in pairs)
            labels[labels == self.ignore_label] = -1
        return Evaluation(len(data), loss, accuracy, top_n, top_n_accuracy, self.output_names, labels, best)

    def with_classes(self, names: Sequence[str], *, seed: int = 0) -> "Model":
        """Give the model a new head for fine-tuning: its last weighted layer, drawn afresh for these classes."""
        names, layers = checked_names(names) or (), {layer.name: layer for layer in self.net.layers}
        head = layers[self.net.heads[-1]]
        while not isinstance(head, Dense | Conv | ConvTranspose):
            if len(head.inputs) > 1 or head.inputs[0] not in layers:
                raise ArgumentError(
                    f"no single Dense or Conv layer leads to {self.net.heads[-1]!r}, so none can be replaced"
                )
            head = layers[head.inputs[0]]
        width: Any = {"features" if isinstance(head, Dense) else "filters": len(names)}
        net = dataclasses.replace(
            self.net, layers=list((layers | {head.name: dataclasses.replace(head, **width)}).values())
        )
        params = state = None
        if self.params is not None:
            fresh = [name for name in layers if name == head.name or net.shapes[name] != self.net.shapes[name]]
            drawn = net.init(jax.random.key(seed), only=fresh)
            params, state = (old | new for old, new in zip(self.weights, drawn, strict=True))
        return dataclasses.replace(self, net=net, params=params, state=state, class_names=names, classifier=True)

    def check_images(self, images: Any) -> None:
        """Refuse a batch of raw images of the wrong shape, or in the wrong range."""
        resized = self.transform.resize and images.ndim == 4 and images.shape[1] == self.raw_shape[0]
        check_images(images.shape, images.shape[1:] if resized else self.raw_shape, "the model")
        self.transform.check_pixels(images[:: max(len(images) // 256, 1)])

    def checked_data(self, data: Dataset, objective: Objective) -> Dataset:
        """Refuse data that does not fit the model, and renumber its classes to match."""
        if not isinstance(data, Dataset):
            raise DTypeError(
                f"expected a Dataset, such as data.test or Dataset(images, labels); got {type(data).__name__}"
            )
        if not len(data):
            raise ArgumentError("the data set is empty")
        self.check_images(data.images)
        data = data.with_class_order(self.class_names)
        objective.check_targets(self.net, data.labels)
        return data

    def __repr__(self) -> str:
        classes = f", {len(self.class_names)} classes: {listing(self.class_names)}" if self.class_names else ""
        return f"Model({self.net!r}{classes})"

    def _repr_html_(self) -> str:
        table = self.net.summary()
        return dataclasses.replace(table, title=f"{self!r}; {self.transform!r}; {table.title}")._repr_html_()


_STATIC = [field.name for field in dataclasses.fields(Model) if field.name not in ("params", "state")]


def _unflatten(static: tuple[Any, ...], weights: Any) -> Model:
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


@dataclasses.dataclass(frozen=True)
class _Files:
    """Image files, read a batch at a time."""

    paths: Sequence[Any]
    shape: _checks.Shape
    divisor: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: slice) -> np.ndarray:
        images = read_into(np.empty((len(self.paths[rows]), *self.shape), np.uint8), self.paths[rows])
        return images if self.divisor == 1 else images / np.float32(self.divisor)


def _predict(_: None, model: Model, images: jax.Array, count: jax.Array) -> Any:
    outputs = model.apply(model.transform(images))
    return jax.tree.map(lambda y: jax.nn.softmax(y, 1), outputs) if model.adds_softmax else outputs


def _evaluate(objective: Objective, model: Model, images: Any, targets: Any, count: Any) -> tuple[Totals, Any, Any]:
    """Give the totals and, for labels, the labels as they are after any crop and the best classes."""
    x, targets = model.transform.with_targets(images, targets)
    logits, _ = model.net.logits.apply(*model.weights, x)
    totals = objective.totals(model.net, logits, targets, jnp.arange(len(x)) < count)
    if _checks.is_float(targets):
        return totals, None, None
    scores = last_scores(model.net, logits, targets)
    return totals, targets, jnp.where(jnp.isnan(scores).any(1), -1, scores.argmax(1))

"""The task, the class names and the preprocessing that `fit` takes from the data."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from timl_jax import _tasks
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError, cure
from timl_jax._tasks import Task, TaskName
from timl_jax.data import Dataset, Transform
from timl_jax.data.internal import PixelRange, RawBatch, numbered
from timl_jax.layers import Softmax
from timl_jax.model import Cost, Model, task_for_targets
from timl_jax.net import Net

ClassWeight = Sequence[float] | Mapping[str, float] | Literal["balanced"] | None


def prepare(
    start: Net | Model,
    data: Dataset,
    transform: Transform | None,
    task: TaskName | None,
    cost: Cost,
    ignore_label: int | None,
) -> tuple[Model, Transform]:
    """Give the model to train, with its task, test-time transform and class names, and the training transform."""
    if not isinstance(start, Net | Model):
        raise DTypeError(f"fit takes a Net or a Model, such as timl.models.small(); got {start!r}")
    if not isinstance(transform, Transform | None):
        raise DTypeError(f"transform must be a timl.data.Transform, got {type(transform).__name__}")
    if not len(data):
        raise ArgumentError("the training set is empty")
    if None not in (task, data.task) and task != data.task:
        raise ArgumentError(f"task is {task!r}, but the data's task is {data.task!r}")
    model = start if isinstance(start, Model) else Model(start, None, task="features")
    stated = task or data.task
    chosen = _unsaid_task(model, data, cost) if stated is None else _tasks.named(stated)
    if chosen.name == "multi_label" and model.net.endings(Softmax):
        raise ArgumentError("a net that ends in a Softmax picks one class, so it cannot give several; use net.logits")
    names = _class_names(model, data, chosen)
    transform = _training_transform(model, data.sample(), transform)
    implied = cost == chosen.cost and chosen.fits_targets(data.labels, model.net.output_shape)
    meaning: dict[str, Any] = {"task": chosen.name, "cost": None if callable(cost) or implied else cost}
    ignored = [label for label in (ignore_label, model.ignore_label, data.ignore_label) if label is not None]
    meaning |= {"class_names": names, "ignore_label": ignored[0] if ignored else None}
    return dataclasses.replace(model, transform=transform, **meaning), transform


def _unsaid_task(model: Model, data: Dataset, cost: Cost) -> Task:
    """Keep the model's task if the targets and the cost suit it, and otherwise go by them."""
    own, output = model.heads.task, model.net.output_shape
    suggested = task_for_targets(model.net, data.labels, cost)
    if (
        callable(cost)
        and suggested.name == "classification"
        and not model.class_names
        and output[0] != data.num_classes
    ):
        return _tasks.TASKS["features"]  # an embedding, say
    suits = own.name != "features" and own.fits_targets(data.labels, output)
    if callable(cost):  # class scores may be only what a hand-built model was taken for
        return own if suits and (model.class_names or not own.picks_one) else suggested
    return own if suits and cost in (None, own.cost) else suggested


def _class_names(model: Model, data: Dataset, task: Task) -> Sequence[str] | None:
    names, outputs = data.class_names, model.net.output_shape[0]
    if data.task == "regression" and names is not None and data.labels.shape[1:] == (len(names),) == (outputs,):
        return model.class_names if model.task == "regression" and model.class_names else names
    if model.class_names is not None or names is None or not task.has_classes:
        return model.class_names
    if len(names) == 1 and task.picks_one:
        raise ArgumentError(
            f"the data has only one class, {names[0]!r}; training needs two or more, each in its folder"
        )
    if len(names) > outputs:
        advice = cure(f"build it with num_classes={len(names)}", "use another --net")
        raise ArgumentError(f"the data has {len(names)} classes, but the net has {outputs} outputs; {advice}")
    if model.params is not None and (by_number := numbered(names, outputs)):  # its outputs have a meaning already
        return by_number
    return (*names, *(f"unused {place}" for place in range(len(names), outputs)))


def _training_transform(model: Model, sample: np.ndarray, asked: Transform | None) -> Transform:
    """A model keeps its own preprocessing unless another normalisation is asked for. A new net's is measured."""
    trained = model.params is not None
    if asked is None and (trained or _normalises(model.transform)):
        transform = model.transform.for_depth_of(sample)
    elif asked is not None and trained and not _normalises(asked):
        changes = {name: value for name, value in asked.to_dict().items() if value != getattr(Transform(), name)}
        transform = dataclasses.replace(model.transform.for_depth_of(sample), **changes)
    else:
        transform = measured(asked or Transform(), model.net, sample)
    if transform.size == sample.shape[2:]:  # the model is to read files as `data.load` read these
        transform = dataclasses.replace(transform, crop_fraction=1.0, interpolation=None)
    if transform.pixels == PixelRange():
        white, bounds = PixelRange.of(sample)
        return dataclasses.replace(transform, pixel_max=white, pixel_range=bounds)
    return transform


def _normalises(transform: Transform) -> bool:
    return transform.mean is not None or transform.scale is not None


def measured(transform: Transform, net: Net, sample: np.ndarray) -> Transform:
    """Fill in the sizes and, unless it has its own, the normalisation."""
    size = tuple(net.input_shape[1:])
    crops = transform.crop != "center" or transform.crop_size is not None
    changes: dict[str, Any] = {
        "size": transform.size or (sample.shape[2:] if crops else size),
        "crop_size": transform.crop_size or (size if crops or transform.size else None),
    }
    if not _normalises(transform):
        channels = (sample[:, ::-1] if transform.bgr else sample).astype(np.float64).swapaxes(0, 1)
        if not np.isfinite(channels).all():
            raise ArgumentError("some training images hold NaN or infinite pixels; leave them out")
        mean, deviation = channels.mean((1, 2, 3)), channels.std((1, 2, 3))
        # Only rounding is finer than float32 at the channel's own mean, or than float64 at the largest value.
        noise = np.maximum(np.abs(mean) * np.finfo(np.float32).eps, 1e-14 * np.abs(channels).max())
        varies = deviation > np.maximum(noise, 1e-30)
        changes |= {"mean": mean, "scale": 1 / np.where(varies, deviation, 1)}
    return dataclasses.replace(transform, **changes)


def class_weights(
    class_weight: ClassWeight, model: Model, data: Dataset | Iterable[RawBatch]
) -> Sequence[float] | None:
    """Give one weight a class, from a list, a dict by name, or "balanced"."""
    names = model.output_names
    if isinstance(class_weight, str):
        if class_weight != "balanced" or not isinstance(data, Dataset) or not data.has_classes:
            raise ArgumentError("class_weight must be a list, a dict by name, or 'balanced' for a Dataset with labels")
        labels = np.asarray(data.with_class_order(model.class_names).labels)
        counts = np.bincount(
            labels[(labels >= 0) & (labels < len(names)) & (labels != model.ignore_label)], minlength=len(names)
        )
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()
    if isinstance(class_weight, Mapping):
        by_number = {str(number): name for number, name in enumerate(names)}
        weights = {
            name if isinstance(name, str) else by_number.get(str(name), name): w for name, w in class_weight.items()
        }
        if unknown := [name for name in weights if name not in names]:
            raise ArgumentError(f"class_weight names {listing(unknown)}, but the classes are {listing(names)}")
        return [weights.get(name, 1.0) for name in names]
    return class_weight

"""The choices that `fit` makes from the net and the data when the caller makes none."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax

from timl_jax import _checks
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.data import Dataset, Transform
from timl_jax.data._transform import pixel_max
from timl_jax.model.model import Model
from timl_jax.model.objective import Objective
from timl_jax.net.net import Net

ClassWeight = Sequence[float] | Mapping[str, float] | Literal["balanced"] | None


def prepare(
    start: Net | Model, data: Dataset, transform: Transform | None, objective: Objective
) -> tuple[Model, Transform]:
    """Give the model to train, with its test-time transform and class names, and the training transform."""
    if not isinstance(start, Net | Model):
        raise DTypeError(f"fit takes a Net or a Model, such as timl.models.small(); got {start!r}")
    if not isinstance(transform, Transform | None):
        raise DTypeError(f"transform must be a timl.data.Transform, got {type(transform).__name__}")
    if not len(data):
        raise ArgumentError("the training set is empty")
    model = start if isinstance(start, Model) else Model(start, None)
    net, given = model.net, transform or Transform()
    normalises = given.mean is not None or given.scale is not None
    if transform is None and (
        model.params is not None or model.transform.mean is not None or model.transform.scale is not None
    ):
        given = model.transform
    elif model.params is not None and not normalises:
        asked = {name: value for name, value in given.to_dict().items() if value != getattr(Transform(), name)}
        given = dataclasses.replace(model.transform, **asked)
    else:
        given = _fitted(given, net, data, normalises)
    names, classifier = model.class_names, objective.classifies(net, data.labels)
    if classifier and callable(objective.cost) and net.output_shape[0] != data.num_classes and data.labels.ndim == 1:
        classifier = False  # an embedding, say
    if classifier and names is None and data.class_names is not None:
        classes = net.output_shape[0]
        if len(data.class_names) > classes:
            raise ArgumentError(
                f"the data has {len(data.class_names)} classes, but the net has {classes} outputs; "
                f"build it with num_classes={len(data.class_names)}"
            )
        names = (*data.class_names, *(f"unused {place}" for place in range(len(data.class_names), classes)))
    fields = {"class_names": names, "classifier": classifier, "ignore_label": objective.ignore_label}
    return dataclasses.replace(model, transform=given, **fields), given  # type: ignore[arg-type]


def _fitted(transform: Transform, net: Net, data: Dataset, normalises: bool) -> Transform:
    """Fill in the sizes, the pixel range and, unless it has its own, the normalisation."""
    sample, size = data.sample(), tuple(net.input_shape[1:])
    crops = transform.crop != "center" or transform.crop_size is not None
    changes: dict[str, Any] = {
        "size": transform.size or (data.image_shape[1:] if crops else size),
        "crop_size": transform.crop_size or (size if crops or transform.size else None),
        "pixel_max": transform.pixel_max or (255 if sample.dtype == np.uint8 else pixel_max(sample)),
    }
    if not normalises:
        channels = (sample[:, ::-1] if transform.bgr else sample).astype(np.float64).swapaxes(0, 1)
        if not np.isfinite(channels).all():
            raise ArgumentError("some training images hold NaN or infinite pixels; leave them out")
        deviation = channels.std((1, 2, 3))
        changes |= {"mean": channels.mean((1, 2, 3)), "scale": 1 / np.where(deviation > 1e-30, deviation, 1)}
    return dataclasses.replace(transform, **changes)


class Recipe(NamedTuple):
    """The default optimiser's settings. The layer `head`, if any, learns ten times as fast."""

    learning_rate: float
    steps: int
    head: str | None = None

    @classmethod
    def choose(cls, model: Model, learning_rate: float | None, steps: int) -> "Recipe":
        """Go gently on trained weights but for the last layer, and on a new net the gentler the wider it is."""
        params = model.net.weight_shapes[0]
        if learning_rate is not None:
            return cls(float(_checks.within("learning_rate", learning_rate, 0)), steps)
        if model.params is not None:
            return cls(5e-4, steps, next((each.name for each in model.net.layers[::-1] if each.name in params), None))
        fan_in = max((math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(params)), default=1)
        return cls(min(3e-3, 0.1 / math.sqrt(fan_in)), steps)


@functools.lru_cache(maxsize=32)  # the same optimiser object lets a second run skip compiling
def default_optimizer(recipe: Recipe) -> optax.GradientTransformation:
    """Make AdamW with a short warm-up and a cosine decay to zero. Biases and scales are not decayed."""
    rate, steps, head = recipe
    schedule = optax.warmup_cosine_decay_schedule(rate / 25, rate, steps // 10, steps)
    return optax.chain(
        optax.adamw(schedule, weight_decay=0.05, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)),
        optax.masked(optax.scale(10), lambda params: {name: name == head for name in params}),
    )


def class_weights(class_weight: ClassWeight, model: Model, data: Any) -> Sequence[float] | None:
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
        numbered = {str(number): name for number, name in enumerate(names)}
        weights = {
            name if isinstance(name, str) else numbered.get(str(name), name): w for name, w in class_weight.items()
        }
        if unknown := [name for name in weights if name not in names]:
            raise ArgumentError(f"class_weight names {listing(unknown)}, but the classes are {listing(names)}")
        return [weights.get(name, 1.0) for name in names]
    return class_weight

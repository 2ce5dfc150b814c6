"""How `fit` trains when the caller does not say. The measurements behind each choice are in docs/performance.md."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from timl_jax import _tasks
from timl_jax.data import Dataset, Transform
from timl_jax.layers import BatchNorm, Conv
from timl_jax.model import Model, Objective
from timl_jax.net import Net
from timl_jax.train._feed import Feed
from timl_jax.train._optimizer import Rates, Rules, orthogonalizing_work
from timl_jax.train._start import can_fit_head
from timl_jax.train._units import Units

_HEAD_RATE, _FITTED_HEAD_RATE = 5e-3, 1e-3
# The peak rate in fine-tuning: a share of the smaller kernels' size, and its limit. Under `_DEEP` kernels bear more.
_TUNING_SHARE, _TUNING_RATE, _DEEP = 4e-3, 6e-4, 16
_SMOOTHING = 0.1
_EPOCHS_TO_SHIFT = 10
_MASK_PIXELS = 2**21


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The choices for a run. A checkpoint keeps them, so that a version that would choose others still resumes it.

    The defaults are those of a checkpoint that has no such record.

    Attributes:
        learning_rate, head_rate: the peak rates.
        head, orthogonal, linear: as in `Rules`.
        skips_frozen: whether frozen layers are left out of the optimiser's state.
        shifts: whether to augment with `shift()`.
        fits_head: whether a new last layer is first fitted alone, on the features that the others give.
        clears_head: whether a wide one that is not starts from zero, and not from noise that training must undo.
        units: those of regression targets.
    """

    learning_rate: float
    head: str | None = None
    head_rate: float = _HEAD_RATE
    orthogonal: tuple[str, ...] = ()
    linear: bool = False
    skips_frozen: bool = False
    label_smoothing: float = 0.0
    shifts: bool = False
    freeze_statistics: bool = False
    fits_head: bool = False
    clears_head: bool = False
    units: Units | None = None

    @classmethod
    def choose(
        cls, model: Model, objective: Objective, feed: Feed, transform: Transform, epochs: int, freezes: bool
    ) -> Recipe:
        """Choose for the default optimiser. `freezes` says whether the running statistics stay as they are."""
        task, net, tuning = objective.heads(feed.data.labels).task, model.net, is_trained(model)
        by_cross_entropy = task.name == "classification" and objective.cost in (None, "cross_entropy")
        common = dataclasses.replace(
            cls.plain(model, objective, feed),
            linear=True,
            skips_frozen=True,
            clears_head=not callable(objective.cost),  # another cost may have no gradient at zero
            label_smoothing=_SMOOTHING if by_cross_entropy else 0.0,
            shifts=(tuning or epochs >= _EPOCHS_TO_SHIFT) and may_shift(task, feed, transform),
        )
        if not tuning:
            orthogonal = _orthogonal(net, feed.source.batch_size) if task.has_classes else ()
            return dataclasses.replace(common, orthogonal=orthogonal)
        # Batch statistics would change the features that the head was fitted to.
        fits_head = freezes and common.clears_head and can_fit_head(model, objective.logits(feed.data.labels))
        return dataclasses.replace(
            common,
            learning_rate=tuning_rate(model),
            head=last_weighted(net),
            head_rate=_FITTED_HEAD_RATE if fits_head else _HEAD_RATE,
            freeze_statistics=freezes,
            fits_head=fits_head,
        )

    @classmethod
    def plain(cls, model: Model, objective: Objective, feed: Feed) -> Recipe:
        """Choose for a caller's own optimiser, which gets nothing but standardised regression targets."""
        squared = objective.task == "regression" and objective.cost in (None, "mean_square_error")
        return cls(_new_nets_rate(model.net), units=Units.measure(model.net, feed.targets()) if squared else None)

    @classmethod
    def of_run(cls, run: Mapping[str, Any], rates: Any, model: Model) -> Recipe:
        """Read a checkpoint's record. An older one has only its `rates`: the peak, the steps and the head."""
        if fields := run.get("recipe"):
            units = fields["units"] and Units(*fields["units"][:2], *map(tuple, fields["units"][2:]))
            return cls(**fields | {"orthogonal": tuple(fields["orthogonal"]), "units": units})
        if model.params is None:
            return cls(_new_nets_rate(model.net))
        return cls(rates[0] if rates and rates[2] else 5e-4, last_weighted(model.net))

    def rules(self, frozen: Collection[str]) -> Rules:
        """Give the default optimiser's rules."""
        return Rules(self.head, frozenset(self.orthogonal), frozenset(frozen if self.skips_frozen else ()), self.linear)

    def rates(self, learning_rate: float | None, steps: int) -> Rates:
        """Give the default optimiser's rates. A `learning_rate` holds for every layer."""
        if learning_rate is not None:
            return Rates(float(learning_rate), steps)
        return Rates(self.learning_rate, steps, self.head_rate / self.learning_rate if self.head else 1.0)


def usual_batch_size(data: Dataset, *, tuning: bool) -> int:
    """Give small sets small batches, so that a few epochs are enough steps. A mask is many labels by itself."""
    if data.task == "segmentation":
        return min(max(_MASK_PIXELS // math.prod(data.image_shape[1:]), 2), 8)
    return min(max(8 * round(len(data) / 400) if tuning else len(data) // 16, 8), 64)


def last_weighted(net: Net) -> str | None:
    """Name the last layer that has parameters."""
    return next((layer.name for layer in net.layers[::-1] if layer.name in net.weight_shapes[0]), None)


def is_trained(model: Model) -> bool:
    """Tell a trained model from a net, or from weights as they were drawn, whose biases and statistics are constant."""
    if model.params is None:
        return False
    if norms := [layer.name for layer in model.net.layers if isinstance(layer, BatchNorm)]:
        return any(np.any(model.weights[1][name]["mean"]) for name in norms)
    last = last_weighted(model.net)
    body = [own for tree in model.weights for name, own in tree.items() if name != last]
    vectors = [leaf for leaf in jax.tree.leaves(body) if np.ndim(leaf) == 1 and len(leaf) > 1]
    return not vectors or any(np.ptp(np.asarray(vector, np.float64)) for vector in vectors)


def _new_nets_rate(net: Net) -> float:
    """A wider net gets a lower rate."""
    fan_in = max((math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(net.weight_shapes[0])), default=1)
    return min(3e-3, 0.1 / math.sqrt(fan_in))


def _orthogonal(net: Net, batch_size: int) -> tuple[str, ...]:
    """Name the inner convolutions for which Muon adds under a third to the layer's own three products."""
    names = []
    for layer in net.layers:
        if isinstance(layer, Conv) and layer.name != last_weighted(net):
            shape = net.weight_shapes[0][layer.name]["weight"].shape
            product = batch_size * layer.multiply_adds(*net.input_shapes(layer))
            if shape[1] > 1 and orthogonalizing_work(shape) < product:
                names.append(layer.name)
    return tuple(names)


def may_shift(task: _tasks.Task, feed: Feed, transform: Transform) -> bool:
    """A number may be a position. A loader, or a random crop, augments already. A coarse mask cannot follow exactly."""
    size, targets = feed.data.image_shape[1:], feed.data.labels
    if not task.has_classes or not isinstance(feed.source.data, Dataset) or transform.crop == "random":
        return False
    return min(size) >= 16 and (targets.ndim < 3 or targets.shape[-2:] == size)


def tuning_rate(model: Model) -> float:
    """AdamW's steps have one size, but trained kernels are of any: normalisation hides their scale."""
    kernels = [leaf for leaf in jax.tree.leaves(model.params) if np.ndim(leaf) > 1 and leaf.size] or [np.ones(1)]
    size = np.quantile([np.sqrt(np.square(np.asarray(kernel, np.float32)).mean()) for kernel in kernels], 0.1)
    rate = min(_TUNING_SHARE * np.nan_to_num(size), _TUNING_RATE) * max(_DEEP / len(kernels), 1)
    return float(f"{np.clip(rate, 1e-6, _FITTED_HEAD_RATE):.0e}")

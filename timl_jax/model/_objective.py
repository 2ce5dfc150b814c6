"""What training minimises and evaluation reports, for one batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _checks, _tasks
from timl_jax._checks import ArraySource
from timl_jax._errors import ArgumentError, cure
from timl_jax._tasks import CostName, TaskName
from timl_jax.model._heads import Heads, HeadWeights, task_for_targets
from timl_jax.net import Net, Outputs
from timl_jax.ops import (
    along,
    binary_cross_entropy_terms,
    cross_entropy,
    cross_entropy_terms,
    label_rank,
    mean_square_error,
    multinomial_cross_entropy,
    square_error_terms,
)

Cost = CostName | Callable[[Any, Any], Any] | None

_TERMS = {
    "cross_entropy": cross_entropy_terms,
    "binary_cross_entropy": binary_cross_entropy_terms,
    "mean_square_error": square_error_terms,
}


class Totals(NamedTuple):
    """Sums over examples, or over labelled pixels, which add across batches and devices."""

    cost: Any
    weight: Any
    correct: Any
    correct_top_n: Any
    labelled: Any

    def means(self) -> tuple[float, float | None, float | None]:
        """Give the loss, the accuracy and the top-N accuracy over any number of batches."""
        cost, weight, correct, top_n, labelled = (float(np.sum(each, dtype=np.float64)) for each in self)
        loss = cost / weight if weight else float("nan")
        return (loss, correct / labelled, top_n / labelled) if labelled else (loss, None, None)


def checked_cost(cost: Cost) -> Cost:
    """Give a built-in cost as its name, and any other as it is."""
    # A final Softmax is taken off, so the two cross-entropies are the same.
    names: dict[object, CostName] = {
        cross_entropy: "cross_entropy",
        multinomial_cross_entropy: "cross_entropy",
        mean_square_error: "mean_square_error",
    }
    if callable(cost):
        return next((name for function, name in names.items() if cost is function), cost)
    _checks.choice("cost", cost, (None, *_TERMS))
    return cost


@dataclasses.dataclass(frozen=True)
class Objective:
    """How a net's outputs are scored. Without a task, it is the one that the targets' dtype and shape suggest."""

    net: Net
    task: TaskName | None = None
    cost: Cost = None
    ignore_label: int | None = None
    head_weights: HeadWeights = ()
    top_n: int = 5
    class_weight: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        _checks.choice("task", self.task, (None, *_tasks.TASKS))
        _checks.integer("top_n", self.top_n)
        vars(self).update(cost=checked_cost(self.cost))

    def weighted(self, class_weight: Sequence[float] | None) -> Objective:
        """Give each of the net's classes a weight, or none."""
        weights, classes = None if class_weight is None else tuple(map(float, class_weight)), self.net.output_shape[0]
        if weights is not None and not (
            len(weights) == classes and all(0 <= w < np.inf for w in weights) and any(weights)
        ):
            raise ArgumentError(f"class_weight must be {classes} numbers of at least 0, not all 0; got {weights}")
        return dataclasses.replace(self, class_weight=weights)

    def heads(self, targets: ArraySource) -> Heads:
        """Give the net's heads under the task that targets like these are read by."""
        unsaid = self.task is None or (self.task == "features" and not callable(self.cost))
        task = task_for_targets(self.net, targets, self.cost) if unsaid else _tasks.TASKS[str(self.task)]
        return Heads(self.net, task, self.head_weights)

    def logits(self, targets: ArraySource) -> Net:
        """Give the net whose output is scored. One's own cost sees the input of a final `Softmax` only."""
        return self.net.logits if callable(self.cost) else self.heads(targets).logits

    def check_targets(self, targets: ArraySource) -> None:
        """Refuse targets that are not the task's or not finite, and labels that the net has no output for."""
        if callable(self.cost):
            return
        heads, output = self.heads(targets), self.net.output_shape
        task, classes = heads.task, min(self.net.shapes[head][0] for head in heads.weights)
        for part in _tasks.in_parts(targets):
            if _checks.is_float(part) and not np.isfinite(part).all():
                raise ArgumentError("some targets are NaN or infinite; leave those examples out")
            if task.are_labels(part, output):
                _checks.indices(f"labels for a net with {classes} outputs", part[part != self.ignore_label], 0, classes)
        # A cost that was asked for may take any values, such as rows of zeros for examples without a label.
        if not (task.fits_shape if self.cost else task.fits_targets)(targets, output):
            advice = cure("reshape or cast them, or state another task=", "use data of that kind")
            raise ArgumentError(
                f"{task.name} with outputs {output} takes {task.targets}, but the targets are {targets.dtype} "
                f"{targets.shape}; {advice}"
            )

    def totals(self, logits: Outputs, targets: jax.Array, mask: jax.Array) -> Totals:
        """Score the output of `logits`. Built-in costs add up over the heads; the last gives the accuracy."""
        sums = [each.sum() for each in self.costs(logits, targets, mask)]
        if (pair := self.classes(logits, targets)) is not None:
            scores, labels = self.scores(logits, targets), pair[0].astype(int)
            counted = self._counted(labels, mask)
            counted = counted & (labels >= 0) if targets.shape == scores.shape else counted
            labels = jnp.where(counted, labels, 0)
            rank = jnp.where(labels < scores.shape[1], label_rank(scores, labels), self.top_n)
            sums += [
                flags.sum(dtype=scores.dtype)
                for flags in (counted & (rank == 0), counted & (rank < self.top_n), counted)
            ]
        return Totals(*sums, *[jnp.zeros_like(sums[1])] * (5 - len(sums)))

    def costs(
        self, logits: Outputs, targets: jax.Array, mask: jax.Array, smoothing: float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """Give each example's weighted cost, and its weight: sums over its pixels, if those have classes.

        `smoothing` is the share of a cross-entropy's targets that is spread over all classes.
        """
        heads, scores = self.heads(targets), self.scores(logits, targets)
        labels, weights = self._weighted(heads.task, scores, targets, mask)
        if not callable(self.cost):
            values: Any = sum(
                weight * self._built_in(heads, head, self.scores(logits, targets, head), labels, smoothing)
                for head, weight in heads.weights.items()
            )
            if weights.ndim < values.ndim and (self.cost or heads.task.cost) == "mean_square_error":
                values = values.sum(range(1, values.ndim))
        elif weights.ndim == 1:
            values = self.own_cost(logits, labels)
        elif self.class_weight:
            raise ArgumentError("class_weight cannot reach the pixels inside your own cost; weight them there")
        else:
            values, weights = self.own_cost(logits, targets), mask.astype(scores.dtype)
        weights, pixels = jnp.broadcast_to(along(weights, 0, values.ndim), values.shape), range(1, values.ndim)
        return (jnp.where(weights > 0, values, 0) * weights).sum(pixels), weights.sum(pixels)

    def _counted(self, labels: jax.Array, mask: jax.Array) -> jax.Array:
        counted = jnp.broadcast_to(along(mask, 0, labels.ndim), labels.shape)
        return counted if self.ignore_label is None else counted & (labels.astype(int) != self.ignore_label)

    def _weighted(
        self, task: _tasks.Task, scores: jax.Array, targets: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Give the targets as a cost takes them, and the weight of each example or pixel."""
        labelled = task.are_labels(targets, self.net.output_shape) and targets.shape[1:] == scores.shape[2:]
        # One's own cost may learn features from the class of each example.
        labelled |= task.name == "features" and targets.ndim == 1 and targets.dtype.kind in "iu"
        by_class = jnp.array(self.class_weight or 1, scores.dtype)
        if labelled:
            counted = self._counted(targets, mask)
            labels = jnp.where(counted, targets, 0)
            return labels, counted * (by_class.take(labels) if self.class_weight else by_class)
        if not self.class_weight and self.ignore_label is None:
            return targets, mask.astype(scores.dtype)
        if not task.picks_one or targets.shape != scores.shape:
            raise ArgumentError("class_weight and ignore_label need one class an example, or one a pixel")
        # Mixed labels: what is missing from a sum of 1 was ignored.
        shares = targets * along(by_class, 1, targets.ndim)
        total = shares.sum(1)
        return shares / jnp.where(total > 0, total, 1)[:, None], total * along(mask, 0, total.ndim)

    def classes(self, logits: Outputs, targets: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """Give the true and the best classes, if the task has an accuracy. Scores with a NaN give -1."""
        if not self.heads(targets).task.picks_one:
            return None
        scores = self.scores(logits, targets)
        labels = jnp.where(targets.any(1), targets.argmax(1), -1) if targets.shape == scores.shape else targets
        if _checks.is_float(labels) or labels.shape[1:] != scores.shape[2:]:  # only one's own cost takes these
            return None
        return labels, jnp.where(jnp.isnan(scores).any(1), -1, scores.argmax(1))

    def values(self, logits: Outputs, targets: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """Give the true and the predicted values of a multi-label task or a regression, if they have one shape."""
        heads, scores = self.heads(targets), self.scores(logits, targets)
        targets, finished = targets[:, None] if targets.ndim == 1 else targets, self.net.heads[-1] in heads.finished
        if heads.task.name not in ("multi_label", "regression") or targets.shape != scores.shape:
            return None
        # `logits` takes off a final softmax always, and a final sigmoid only for a built-in cost.
        bare = not (finished and callable(self.cost)) if heads.task.has_classes else finished
        return targets.astype(scores.dtype), heads.activate(scores) if bare else scores

    def own_cost(self, outputs: Outputs, targets: jax.Array) -> jax.Array:
        """Give the caller's own cost of each example."""
        cost: Any = self.cost
        if any(y.shape[1:2] == (1,) and y.ndim == targets.ndim + 1 for y in jax.tree.leaves(outputs)):
            # In batches of one, (N, 1) against (N,) cannot broadcast to (N, N).
            values = jax.vmap(lambda *pair: cost(*jax.tree.map(lambda a: a[None], pair)))(outputs, targets)
            values = values.ravel() if values.ndim > 1 else values
        else:
            values = cost(outputs, targets)
        if jnp.shape(values) != targets.shape[:1]:
            raise ArgumentError(f"a cost must give one value an example, {targets.shape[:1]}; got {jnp.shape(values)}")
        return values

    def scores(self, logits: Outputs, targets: jax.Array, head: str | None = None) -> jax.Array:
        """Give a head's output, by default the last's, as it meets the targets: without a 1x1 pixel that they lack."""
        heads, head = self.heads(targets), head or self.net.heads[-1]
        scores = heads.by_name(logits)[head]
        if head in heads.averaged:
            scores = jnp.log(jnp.maximum(scores, jnp.finfo(scores.dtype).tiny))
        return scores[:, :, 0, 0] if scores.shape[2:] == (1, 1) and targets.ndim <= 2 else scores

    def _built_in(self, heads: Heads, head: str, scores: jax.Array, targets: jax.Array, smoothing: float) -> jax.Array:
        cost = self.cost or heads.task.cost
        if cost == "cross_entropy" and scores.shape[1] == 1:
            raise ArgumentError(too_few_outputs())
        if cost == "mean_square_error" and head in {*heads.finished, *heads.averaged}:
            scores = heads.activate(scores)
        if not heads.task.picks_one and targets.ndim == 1 and scores.shape[1:] == (1,):
            targets = targets[:, None]
        terms = _TERMS[str(cost)](scores, targets, 1)
        if smoothing and cost == "cross_entropy":
            return (1 - smoothing) * terms + smoothing * (jax.nn.logsumexp(scores, 1) - scores.mean(1))
        return terms


def too_few_outputs() -> str:
    """Say why one output cannot tell classes apart."""
    return "choosing a class needs one output a class, so at least two" + cure(
        '; for a number, pass task="regression", and for yes or no, task="multi_label"', ""
    )

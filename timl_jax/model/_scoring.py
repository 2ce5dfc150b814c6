"""Running a model over labelled data, to an `Evaluation`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax.data import Dataset, Transform
from timl_jax.model._batching import Predictor, over_batches
from timl_jax.model._evaluation import Evaluation
from timl_jax.model._objective import Objective, Totals
from timl_jax.model._prepared import Forward, Job


class _Examples(NamedTuple):
    """The fields of an `Evaluation` that have a row an example."""

    losses: Any
    labels: Any = None
    predictions: Any = None
    errors: Any = None


def evaluate_checked(
    model: Predictor, parts: Iterable[Dataset], objective: Objective, batch_size: int | None = None
) -> Evaluation:
    """Score a model on one or more sets that `Model.checked_data` gave."""
    totals, found = [], []
    for data in parts:
        left, job = len(data), Job(_scored, (objective, model.transform), objective.logits(data.labels))
        for sums, examples in over_batches(job, model, [data.images, data.labels], batch_size):
            totals.append(sums)
            found.append(_Examples(*(None if each is None else each[:left] for each in examples)))
            left -= len(examples.losses)
    losses, labels, predictions, errors = jax.tree.map(lambda *each: np.concatenate(each), *found)
    loss, accuracy, top_n_accuracy = Totals(*zip(*totals, strict=True)).means()
    task = objective.heads(data.labels).task
    if task.picks_one and labels is not None:
        labels[labels == objective.ignore_label] = -1
    return Evaluation(
        count=len(losses),
        loss=loss,
        accuracy=accuracy,
        top_n=objective.top_n,
        top_n_accuracy=top_n_accuracy,
        class_names=model.output_names,
        labels=labels,
        predictions=predictions,
        task=task.name,
        losses=losses,
        mean_absolute_error=None if errors is None else float(errors.mean(dtype=np.float64)),
        paths=data.paths,
    )


def _scored(
    objective: Objective,
    transform: Transform,
    forward: Forward,
    images: jax.Array,
    targets: jax.Array,
    count: jax.Array,
) -> tuple[Totals, _Examples]:
    """Score a batch. The targets that come back are those after any crop."""
    x, targets = transform.with_targets(images, targets, task=objective.task)
    logits, real = forward(x), jnp.arange(len(x)) < count
    costs, weights = objective.costs(logits, targets, real)
    examples = _Examples(costs / jnp.where(weights > 0, weights, 1))
    if (pair := objective.classes(logits, targets)) is not None:
        examples = _Examples(examples.losses, *(each.astype(jnp.int32) for each in pair))
    elif (pair := objective.values(logits, targets)) is not None:
        if objective.heads(targets).task.has_classes:
            examples = _Examples(examples.losses, *(each > 0.5 for each in pair))
        else:  # whole pictures would take as much memory again as the data
            errors = jnp.abs(pair[0] - pair[1]).reshape(len(x), -1).mean(1)
            examples = _Examples(examples.losses, *(pair if pair[0].ndim == 2 else ()))._replace(errors=errors)
    return objective.totals(logits, targets, real), examples

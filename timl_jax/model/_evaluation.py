"""The result of evaluating a model."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timl_jax._display import Table
from timl_jax._errors import ArgumentError
from timl_jax._tasks import TaskName

MAX_CONFUSED = 2**15
# The figures that only one task has, and how they are written.
MEASURES = {"mean_iou": "mean IoU", "f1": "F1", "mean_absolute_error": "mean absolute error"}


@dataclasses.dataclass(frozen=True)
class Mistake:
    """An example that a model got wrong.

    Attributes:
        index: its place in the data.
        label, prediction: a class's name, the names of all classes that an image or its mask has, or numbers.
    """

    index: int
    path: Path | None
    label: Any
    prediction: Any
    loss: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How a model did on some data. A figure that the task lacks is None.

    Attributes:
        count: the number of examples.
        loss: the mean cost. `losses` has that of each example.
        accuracy: the share of labels, of images or pixels, that the best class matches, from 0 to 1.
        top_n_accuracy: the share that is among the `top_n` best.
        labels: the true classes in the model's numbering, with -1 for an ignored one; a flag for each class of a
            multi-label task; or the numbers of a regression, unless they are pictures.
        predictions: the model's, in the same form. Class scores with a NaN give -1.
        mean_absolute_error: for regression, over all outputs, in the targets' units.
        paths: each example's file, if the data has them.

    >>> digits = timl.data.load("digits")
    >>> model, history = timl.fit(timl.Net((1, 8, 8), [L.Dense(10)]), digits.train, epochs=5, progress=False)
    >>> result = model.evaluate(digits.test)
    >>> result.count, result.accuracy > 0.8, result.confusion.shape
    (359, True, (10, 10))
    """

    count: int
    loss: float
    accuracy: float | None
    top_n: int
    top_n_accuracy: float | None
    class_names: Sequence[str]
    labels: np.ndarray | None
    predictions: np.ndarray | None
    task: TaskName = "classification"
    losses: np.ndarray | None = None
    mean_absolute_error: float | None = None
    paths: Sequence[Path] | None = None

    @functools.cached_property
    def confusion(self) -> np.ndarray:
        """The counts of (true class, predicted class)."""
        labels, predictions = self._labelled()
        classes = len(self.class_names)
        if classes > MAX_CONFUSED:
            raise ArgumentError(f"{classes:,} classes are past the limit of {MAX_CONFUSED:,} for a confusion matrix")
        cells = (labels.astype(np.int64) * classes + predictions)[predictions >= 0]
        return np.bincount(cells, minlength=classes**2).reshape(classes, classes)

    @property
    def support(self) -> np.ndarray:
        """The number of labels of each class."""
        return self._counts[0]

    @property
    def recall(self) -> np.ndarray:
        """The share of each class that was found. NaN for a class that the data lacks."""
        return _share(self._counts[2], self.support)

    @property
    def precision(self) -> np.ndarray:
        """The share of each class's predictions that were right. NaN for a class that was never predicted."""
        return _share(self._counts[2], self._counts[1])

    @property
    def iou(self) -> np.ndarray:
        """Each class's intersection over union, over all the data. NaN for one that is in no label or prediction."""
        true, predicted, right = self._counts
        return _share(right, true + predicted - right)

    @property
    def mean_iou(self) -> float | None:
        """For segmentation, the mean of `iou` over the classes that have one."""
        return _mean(self.iou) if self.task == "segmentation" and self.labels is not None else None

    @property
    def f1(self) -> float | None:
        """For a multi-label task, the mean F1 at a probability of one half, over the classes that have an `iou`."""
        return _mean(2 * self.iou / (1 + self.iou)) if self.task == "multi_label" and self.labels is not None else None

    @functools.cached_property
    def mistakes(self) -> list[Mistake]:
        """The examples with a wrong class, or all those of a regression, the highest loss first."""
        losses = np.zeros(self.count) if self.losses is None else self.losses
        order = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")
        if self.labels is not None and self.task != "regression":
            order = order[
                ((self.labels != self.predictions) & (self.labels >= 0)).reshape(self.count, -1).any(1)[order]
            ]
        return [self.example(row) for row in order.tolist()]

    def example(self, index: int) -> Mistake:
        """Describe one example as `mistakes` does, whether or not it is wrong."""
        answers = (None if each is None else self._named(each[index]) for each in (self.labels, self.predictions))
        loss = np.nan if self.losses is None else self.losses[index]
        return Mistake(index, self.paths[index] if self.paths else None, next(answers), next(answers), float(loss))

    def _named(self, answer: np.ndarray) -> Any:
        if self.task == "regression":
            return answer.item() if answer.size == 1 else tuple(answer.tolist())
        if self.task == "multi_label":
            answer = np.flatnonzero(answer.reshape(len(answer), -1).any(1))
        names = tuple(self.class_names[label] for label in np.unique(answer) if 0 <= label < len(self.class_names))
        return next(iter(names), None) if self.task == "classification" else names

    @functools.cached_property
    def _counts(self) -> list[np.ndarray]:
        """For each class: how often it is true, how often it is predicted, and how often both."""
        if self.task == "multi_label" and self.labels is not None and self.predictions is not None:
            flags = self.labels, self.predictions, self.labels & self.predictions
            return [each.sum((0, *range(2, each.ndim))) for each in flags]
        labels, predictions = self._labelled()
        found = labels, predictions[predictions >= 0], labels[labels == predictions]
        return [np.bincount(each, minlength=len(self.class_names)) for each in found]

    def _labelled(self) -> tuple[np.ndarray, np.ndarray]:
        if self.labels is None or self.predictions is None or self.task in ("multi_label", "regression"):
            raise ArgumentError("this evaluation has no classes to choose among: its targets are not labels")
        known = (self.labels >= 0) & (self.labels < len(self.class_names))
        return self.labels[known], self.predictions[known]

    @property
    def measures(self) -> dict[str, float]:
        """Those of `mean_iou`, `f1` and `mean_absolute_error` that apply."""
        return {name: value for name in MEASURES if (value := getattr(self, name)) is not None}

    @property
    def class_figures(self) -> list[str]:
        """The names of the main figures that have a value for each class."""
        if self.labels is None or self.task == "regression":
            return []
        return ["recall", *{"segmentation": ["iou"], "multi_label": ["precision"]}.get(self.task, [])]

    def __repr__(self) -> str:
        figures = [f"{MEASURES[name]} {value:.4g}" for name, value in self.measures.items()]
        figures += [] if self.accuracy is None else [f"accuracy {self.accuracy:.4f}"]
        if self.top_n_accuracy is not None and self.top_n < len(self.class_names):
            figures.append(f"top-{self.top_n} {self.top_n_accuracy:.4f}")
        return f"Evaluation({', '.join([*figures, f'loss {self.loss:.4f}'])}, {self.count:,} examples)"

    def table(self) -> Table:
        """Tabulate the figures of each class that the data has."""
        rows = []
        if self.class_figures:
            columns = [getattr(self, name).tolist() for name in ("support", *self.class_figures)]
            rows = [row for row in zip(self.class_names, *columns, strict=True) if row[1]]
        return Table(repr(self), ["class", "count", *self.class_figures], rows)

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole, whole, np.nan)


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else float("nan")

"""The result of evaluating a model."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from timl_jax._display import Table
from timl_jax._errors import ArgumentError

MAX_CONFUSED = 2**15


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How a model did on some data. Only classification and segmentation have more than a loss.

    Attributes:
        count: the number of examples.
        loss: the mean cost.
        accuracy: the share of labels that the best class matches, from 0 to 1.
        top_n_accuracy: the share that is among the `top_n` best.
        labels: the true classes, in the model's numbering. An ignored one is -1.
        predictions: the best classes. Scores with a NaN give -1.
    """

    count: int
    loss: float
    accuracy: float | None
    top_n: int
    top_n_accuracy: float | None
    class_names: Sequence[str]
    labels: np.ndarray | None
    predictions: np.ndarray | None

    @functools.cached_property
    def confusion(self) -> np.ndarray:
        """The counts of (true class, predicted class)."""
        labels, predictions = self._labelled()
        classes = len(self.class_names)
        if classes > MAX_CONFUSED:
            raise ArgumentError(f"{classes:,} classes are past the limit of {MAX_CONFUSED:,} for a confusion matrix")
        cells = (labels.astype(np.int64) * classes + predictions)[predictions >= 0]
        return np.bincount(cells, minlength=classes**2).reshape(classes, classes)

    @functools.cached_property
    def support(self) -> np.ndarray:
        """The number of labels of each class."""
        return np.bincount(self._labelled()[0], minlength=len(self.class_names))

    @functools.cached_property
    def recall(self) -> np.ndarray:
        """The share of each class that was found. NaN for a class that the data lacks."""
        labels, predictions = self._labelled()
        found = np.bincount(labels[labels == predictions], minlength=len(self.class_names))
        return found / np.where(self.support, self.support, np.nan)

    def _labelled(self) -> tuple[np.ndarray, np.ndarray]:
        if self.labels is None or self.predictions is None:
            raise ArgumentError("this evaluation has no classes: its targets are not labels")
        known = (self.labels >= 0) & (self.labels < len(self.class_names))
        return self.labels[known], self.predictions[known]

    def __repr__(self) -> str:
        accuracy = "" if self.accuracy is None else f"accuracy {self.accuracy:.4f}, "
        if self.top_n_accuracy is not None and self.top_n < len(self.class_names):
            accuracy += f"top-{self.top_n} {self.top_n_accuracy:.4f}, "
        return f"Evaluation({accuracy}loss {self.loss:.4f}, {self.count:,} examples)"

    def table(self) -> Table:
        """Tabulate the recall of each class that the data has."""
        columns = [] if self.labels is None else [self.class_names, self.support.tolist(), self.recall.tolist()]
        return Table(repr(self), ["class", "count", "recall"], [row for row in zip(*columns, strict=True) if row[1]])

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

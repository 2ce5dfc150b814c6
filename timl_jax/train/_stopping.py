"""When a run ends, and which epoch it returns."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.data import Dataset
from timl_jax.data.internal import RawBatch, as_batches
from timl_jax.model import Model, Objective
from timl_jax.train._history import History

Callback = Callable[[Model, History], bool | None]


@dataclasses.dataclass(frozen=True)
class Stopping:
    """The options of `fit` that act between epochs."""

    epochs: int
    validation: Dataset | Iterable[RawBatch] | None
    keep_best: bool
    patience: int | None
    callback: Callback | None

    def __post_init__(self) -> None:
        vars(self).update(epochs=_checks.integer("epochs", self.epochs))
        if self.patience is not None:
            vars(self).update(patience=_checks.integer("patience", self.patience), keep_best=True)
        if self.keep_best and self.validation is None:
            raise ArgumentError(f"{'patience' if self.patience else 'keep_best'} needs a validation set to choose by")
        if isinstance(self.validation, Iterator):
            raise DTypeError("validation must give its batches afresh in each epoch, but an iterator gives them once")

    def checked(self, model: Model, objective: Objective) -> Stopping:
        """Refuse a validation set that does not fit the model, before any training. Of batches, this sees one."""
        if isinstance(self.validation, Dataset):
            model.objective(self.validation, objective.cost)  # refuses data of another task
            return dataclasses.replace(self, validation=model.checked_data(self.validation, objective))
        if self.validation is not None:
            model.checked_data(next(as_batches("validation", self.validation)), objective)
        return self

    def last_is_best(self, history: History) -> bool:
        """Tell whether to keep the epoch that has just ended. Of equals, the later one is kept."""
        scores = _scores(history)
        return self.keep_best and (history.best_epoch is None or scores[-1] >= scores[history.best_epoch - 1])

    def out_of_patience(self, history: History) -> bool:
        """Tell whether the last `patience` epochs were no better than an earlier one, and more were to come."""
        if self.patience is None or not 0 < len(history) < self.epochs:
            return False
        return len(history) - 1 - int(np.argmax(_scores(history))) >= self.patience


def _scores(history: History) -> np.ndarray:
    """Score each epoch by its validation: the mean IoU, or else the accuracy, or else the lowest loss."""
    higher = history.validation_mean_iou
    if not higher or np.isnan(higher[0]):  # a resumed run may have begun without it
        higher = history.validation_accuracy
    return np.nan_to_num(higher or np.negative(history.validation_loss), nan=-np.inf)

"""The record of a training run."""

import dataclasses
import math

from timl_jax._csv import write_csv
from timl_jax._display import Table
from timl_jax._files import PathLike

_SCORES = ("accuracy", "mean_iou", "f1", "mean_absolute_error")
_COLUMNS = ("loss", "accuracy", "validation_loss", *(f"validation_{name}" for name in _SCORES), "seconds")


@dataclasses.dataclass(repr=False)
class History:
    """One value an epoch for each figure. A figure that does not apply is an empty list.

    Attributes:
        loss: the mean cost over the epoch's batches, each before its own update. `accuracy` is taken alike.
        seconds: the time of the epoch's steps. The first includes compiling.
        step_loss: the loss of every step.
        best_epoch: with `keep_best`, the epoch of the returned model, counted from 1.
        interrupted: whether Ctrl-C ended the run early.
        stopped_early: whether `patience` did.

    >>> digits = timl.data.load("digits")
    >>> model, history = timl.fit(timl.Net((1, 8, 8), [L.Dense(10)]), digits.train, epochs=5, progress=False)
    >>> len(history), history.loss[-1] < history.loss[0]
    (5, True)
    """

    loss: list[float] = dataclasses.field(default_factory=list)
    accuracy: list[float] = dataclasses.field(default_factory=list)
    top_n_accuracy: list[float] = dataclasses.field(default_factory=list)
    validation_loss: list[float] = dataclasses.field(default_factory=list)
    validation_accuracy: list[float] = dataclasses.field(default_factory=list)
    validation_top_n_accuracy: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    step_loss: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    interrupted: bool = False
    stopped_early: bool = False
    validation_mean_iou: list[float] = dataclasses.field(default_factory=list)
    validation_f1: list[float] = dataclasses.field(default_factory=list)
    validation_mean_absolute_error: list[float] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, figure: str) -> list[float]:
        return vars(self)[figure]

    def record(self, **figures: float | None) -> None:
        """Append an epoch's figures that are not None. One that a resumed run had not recorded is NaN until now."""
        done = len(self)
        for figure, value in figures.items():
            if value is not None:
                self[figure].extend([*[math.nan] * (done - len(self[figure])), value])

    @property
    def columns(self) -> list[str]:
        """The main figures that apply."""
        return [figure for figure in _COLUMNS if self[figure]]

    def to_csv(self, path: PathLike) -> None:
        """Write a row for each epoch, with its number and every figure that applies."""
        top_n = [figure for figure in ("top_n_accuracy", "validation_top_n_accuracy") if self[figure]]
        write_csv(path, *self._rows([*self.columns, *top_n]))

    def _rows(self, figures: list[str]) -> tuple[list[str], list[tuple[float, ...]]]:
        return ["epoch", *figures], list(zip(range(1, len(self) + 1), *(self[name] for name in figures), strict=False))

    def table(self) -> Table:
        """Tabulate the epochs."""
        best = f", the best is {self.best_epoch}" if self.best_epoch else ""
        title = f"{len(self)} epochs, {len(self.step_loss):,} steps{best}{', interrupted' if self.interrupted else ''}"
        return Table(title, *self._rows(self.columns))

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

"""The record of a training run."""

import dataclasses

from timl_jax._display import Table

_COLUMNS = ("loss", "accuracy", "validation_loss", "validation_accuracy", "seconds")


@dataclasses.dataclass(repr=False)
class History:
    """One value an epoch for each figure. A figure that does not apply is an empty list.

    Attributes:
        loss: the mean cost over the epoch's batches, each before its own update. `accuracy` is taken alike.
        seconds: the time of the epoch's steps. The first includes compiling.
        step_loss: the loss of every step.
        best_epoch: with `keep_best`, the epoch of the returned model, counted from 1.
        interrupted: whether Ctrl-C ended the run early.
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

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, figure: str) -> list[float]:
        return vars(self)[figure]

    def record(self, **figures: float | None) -> None:
        """Append the figures that are not None."""
        for figure, value in figures.items():
            if value is not None:
                self[figure].append(value)

    def table(self) -> Table:
        """Tabulate the epochs."""
        figures = [figure for figure in _COLUMNS if self[figure]]
        rows = list(zip(range(1, len(self) + 1), *(self[figure] for figure in figures), strict=False))
        best = f", the best is {self.best_epoch}" if self.best_epoch else ""
        title = f"{len(self)} epochs, {len(self.step_loss):,} steps{best}{', interrupted' if self.interrupted else ''}"
        return Table(title, ["epoch", *figures], rows)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

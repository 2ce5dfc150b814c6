"""From the options of `fit` that shape a step, and a recipe for those left open, to the step."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, Literal

import optax
from jax.typing import DTypeLike

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.augment import shift
from timl_jax.augment.internal import Augmentation
from timl_jax.data import Dataset, Transform
from timl_jax.data.internal import RawBatch
from timl_jax.model import Model, Objective
from timl_jax.net import Net
from timl_jax.train._feed import Feed, Source
from timl_jax.train._optimizer import Rates, default_optimizer
from timl_jax.train._recipe import Recipe, is_trained, may_shift, tuning_rate, usual_batch_size
from timl_jax.train._step import Dials, TrainStep


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the caller said. Each attribute is an argument of `fit`."""

    batch_size: int | None
    optimizer: optax.GradientTransformation | None
    learning_rate: float | None
    augment: Augmentation | Literal["auto"] | None
    label_smoothing: float | None
    freeze: str | Collection[str]
    freeze_statistics: bool | None
    compute_dtype: DTypeLike | None

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            _checks.within("learning_rate", self.learning_rate, 0)
            if self.optimizer is not None:
                raise ArgumentError("give your own optimizer its learning rate directly")

    def source(self, train: Dataset | Iterable[RawBatch], start: Net | Model, resumed: int | None) -> Source:
        """Cut the data into batches: by default as in the run that is `resumed`, if there is one."""
        tuning = self.optimizer is None and self._freezes(start)
        return Source(train, self.batch_size, lambda data: resumed or usual_batch_size(data, tuning=tuning))

    def recipe(self, model: Model, objective: Objective, feed: Feed, transform: Transform, epochs: int) -> Recipe:
        """Choose the rest, for a run that starts now."""
        if self.optimizer is None:
            return Recipe.choose(model, objective, feed, transform, epochs, self._freezes(model))
        return Recipe.plain(model, objective, feed)

    def _freezes(self, start: Net | Model) -> bool:
        """Tell whether this is fine-tuning with frozen statistics, which a high rate soon leaves behind."""
        if not isinstance(start, Model) or not is_trained(start):
            return False
        if self.freeze_statistics is not None:
            return bool(self.freeze_statistics)
        return self.learning_rate is None or self.learning_rate <= 2 * tuning_rate(start)

    def rates(self, recipe: Recipe, steps: int) -> Rates | None:
        """Give the default optimiser's rates, if it is the one that runs."""
        return recipe.rates(self.learning_rate, steps) if self.optimizer is None else None

    def recorded_rates(self, recipe: Recipe, steps: int) -> tuple[Any, int, str | None] | None:
        """Give them as a checkpoint does: the peak, the steps, and any head that has a rate of its own."""
        rates = self.rates(recipe, steps)
        return rates and (rates.peak, steps, recipe.head if self.learning_rate is None else None)

    def dialled(self, step: TrainStep, rates: Rates | None, feed: Feed) -> tuple[TrainStep, Dials]:
        """Give the step to compile, and what is data to it. A run too short for the shift has it, turned off."""
        task, transform = step.objective.heads(feed.data.labels).task, step.transform or Transform()
        # Pixels that have been through an augmentation are floats, which resizing does not round.
        if self.augment != "auto" or rates is None or transform.resize or not may_shift(task, feed, transform):
            return step, Dials(rates)
        return dataclasses.replace(step, augment=shift()), Dials(rates, step.augment is not None)

    def step(self, recipe: Recipe, objective: Objective, transform: Transform, feed: Feed) -> TrainStep:
        """Make the step."""
        if self.label_smoothing and not objective.heads(feed.data.labels).task.picks_one:
            raise ArgumentError(f"label_smoothing goes with classification or segmentation, not {objective.task}")
        usual, frozen = shift() if recipe.shifts else None, objective.net.matching(self.freeze)
        return TrainStep(
            objective,
            default_optimizer(recipe.rules(frozen)) if self.optimizer is None else self.optimizer,
            transform,
            frozen,
            self.compute_dtype,
            feed.placement.axis_name,
            augment=usual if self.augment == "auto" else self.augment,
            label_smoothing=recipe.label_smoothing if self.label_smoothing is None else self.label_smoothing,
            freeze_statistics=recipe.freeze_statistics if self.freeze_statistics is None else self.freeze_statistics,
            units=recipe.units,
            batch_size=feed.source.batch_size,
        )

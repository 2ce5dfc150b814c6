"""The five tasks: the one place that says what a net's outputs and a data set's targets mean."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax
import numpy as np

from timl_jax import _checks
from timl_jax._checks import ArraySource, Shape

TaskName = Literal["classification", "multi_label", "segmentation", "regression", "features"]
CostName = Literal["cross_entropy", "binary_cross_entropy", "mean_square_error"]


@dataclasses.dataclass(frozen=True)
class Task:
    """What follows from a task's name.

    Attributes:
        cost: the default cost, if there is one.
        output: the function from the net's scores to what `predict` gives, if it is not the identity.
        targets: what the targets are, for messages.
    """

    name: TaskName
    cost: CostName | None
    output: Literal["softmax", "sigmoid"] | None
    targets: str

    @property
    def has_classes(self) -> bool:
        """Whether each output channel stands for a class."""
        return self.output is not None

    @property
    def picks_one(self) -> bool:
        """Whether one class is right, for an image or a pixel, so that there is an accuracy."""
        return self.output == "softmax"

    def are_labels(self, targets: ArraySource, output: Shape) -> bool:
        """Tell whether a batch of targets holds class numbers, and not one value an output."""
        rank = 1 if self.name == "classification" else len(output)
        return self.picks_one and targets.dtype.kind in "iu" and targets.ndim == rank

    def are_pictures(self, targets: ArraySource, size: Shape) -> bool:
        """Tell whether a batch of targets must be cropped and mirrored with its images, which are of this size."""
        if self.name == "classification" or targets.ndim < 3:
            return False
        if self.name == "segmentation" or targets.shape[-2:] == size:
            return True
        # A few rows of a few numbers, with no channels, are more likely points or boxes.
        return (targets.ndim == 4 or min(targets.shape[-2:]) > 4) and in_proportion(targets.shape[-2:], size)

    def fits_outputs(self, output: Shape) -> bool:
        """Tell whether a net whose examples end in this shape can do the task."""
        if not self.picks_one:
            return True
        return output[0] > 1 and (is_vector(output) if self.name == "classification" else len(output) > 1)

    def fits_shape(self, targets: ArraySource, output: Shape) -> bool:
        """Tell whether targets are labels, or have one value an output."""
        if self.are_labels(targets, output) or self.name == "features":
            return True
        if targets.ndim == len(output) + 1 == 4:  # pictures may yet be cropped
            return targets.shape[1] == output[0]
        return (targets.shape[1:] or (1,)) in (output, output[:1] if is_vector(output) else output)

    def fits_targets(self, targets: ArraySource, output: Shape) -> bool:
        """Tell whether these are targets of this task's kind. The range of labels is checked where they are used."""
        if not self.fits_shape(targets, output):
            return False
        if not self.has_classes or self.are_labels(targets, output):
            return True
        if not all(((part >= 0) & (part <= 1)).all() for part in in_parts(targets)):
            return False
        return not self.picks_one or _sum_to_one(targets)


TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        Task("classification", "cross_entropy", "softmax", "an integer label an image, or probabilities that sum to 1"),
        Task("multi_label", "binary_cross_entropy", "sigmoid", "a number from 0 to 1 for each output"),
        Task("segmentation", "cross_entropy", "softmax", "an integer label a pixel, or probabilities that sum to 1"),
        Task("regression", "mean_square_error", None, "a number for each output"),
        Task("features", None, None, "whatever your own cost takes"),
    )
}


def named(name: TaskName) -> Task:
    """Find a task."""
    _checks.choice("task", name, TASKS)
    return TASKS[name]


def is_vector(output: Shape) -> bool:
    """Tell whether an output is one value a channel. Global pooling leaves a 1x1 pixel in Caffe's nets."""
    return output[1:] in ((), (1, 1))


def in_proportion(first: Shape, second: Shape) -> bool:
    """Tell whether two (height, width) are one picture at two resolutions, to within a pixel of the coarser."""
    (height, width), (rows, cols) = sorted([first, second], key=sum)
    return height * width > 1 and abs(height * cols - width * rows) < max(rows, cols)


def for_outputs(output: Shape) -> Task:
    """Give the task of a model that was told none: its outputs are class scores, if there are several."""
    candidates = TASKS["classification"], TASKS["segmentation"], TASKS["features"]
    return next(task for task in candidates if task.fits_outputs(output))


def for_targets(targets: ArraySource, output: Shape, cost: object = None) -> Task:
    """Give the task that was left unsaid, from the targets and the cost. The values of a JAX array play no part."""
    choosing = TASKS["classification" if is_vector(output) and targets.ndim <= 2 else "segmentation"]
    if choosing.are_labels(targets, output):
        return TASKS["features"] if callable(cost) and not choosing.fits_outputs(output) else choosing
    if cost == "cross_entropy":
        return choosing
    if cost == "binary_cross_entropy":
        return TASKS["multi_label"]
    if cost is None and targets.ndim == 2 and not isinstance(targets, jax.Array):
        if choosing.fits_outputs(output) and choosing.fits_targets(targets, output):
            return choosing
        if all(np.isin(part, (0, 1)).all() for part in in_parts(targets)) and np.ptp(targets):
            return TASKS["multi_label"]
    return TASKS["regression"]


def in_parts(targets: ArraySource) -> Iterator[np.ndarray]:
    """Give an array that may be on the disk, a few MB at a time."""
    step = max(2**22 // max(targets[:1].size, 1), 1)
    return (np.asarray(targets[start : start + step]) for start in range(0, len(targets), step))


def _sum_to_one(targets: ArraySource) -> bool:
    return all(np.allclose(part.sum(1, dtype=float), 1, atol=1e-2) for part in in_parts(targets))

"""A batch on its way through augmentation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._tasks import TASKS, Task

Augmentation = Callable[[jax.Array, Any], Any]


class Meaning(NamedTuple):
    """What a training step knows of its targets. Elsewhere, their dtype and shape must tell."""

    task: Task | None = None
    classes: int | None = None
    ignore_label: int | None = None


@jax.tree_util.register_pytree_node_class
class Batch(tuple[jax.Array, Any]):
    """The pair (images, targets), which also carries their `meaning` through a user's function."""

    meaning: Meaning

    def __new__(cls, images: jax.Array, targets: PyTree, meaning: Meaning) -> Batch:
        batch = super().__new__(cls, (images, targets))
        batch.meaning = meaning
        return batch

    @classmethod
    def of(cls, given: PyTree, meaning: Meaning | None = None) -> Batch:
        """Check a pair of images and targets."""
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise DTypeError(f"an augmentation takes and gives a pair (images, targets), got {type(given).__name__}")
        images, targets = jnp.asarray(given[0]), None if given[1] is None else jnp.asarray(given[1])
        if images.ndim != 4:
            raise ArgumentError(f"an augmentation takes and gives NCHW images, got shape {images.shape}")
        if targets is not None and targets.shape[:1] != images.shape[:1]:
            raise ArgumentError(f"images {images.shape} and targets {targets.shape} differ in their batch")
        return cls(images, targets, meaning or getattr(given, "meaning", Meaning()))

    @property
    def has_labels(self) -> bool:
        """Whether the targets are class numbers, of images or of pixels."""
        targets, task = self[1], self.meaning.task
        whole = targets is not None and targets.dtype.kind in "iub" and targets.ndim in (1, 3)
        return whole and (task is None or task.picks_one or task.name == "features")

    @property
    def has_pictures(self) -> bool:
        """Whether the targets must move with the images."""
        images, targets = self
        task = self.meaning.task or TASKS["segmentation" if self.has_labels else "features"]
        if targets is None or task.are_pictures(targets, images.shape[2:]):
            return targets is not None
        if targets.ndim == 4 and targets.shape[1:3] == images.shape[2:]:
            raise ArgumentError(f"targets {targets.shape} look channels-last, so transpose them with (0, 3, 1, 2)")
        return False

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Meaning]:
        return tuple(self), self.meaning

    @classmethod
    def tree_unflatten(cls, meaning: Meaning, pair: tuple[PyTree, PyTree]) -> Batch:
        return cls(*pair, meaning)


def as_dtype_of(values: jax.Array, like: jax.Array) -> jax.Array:
    """Cast floats back to an array's dtype. Integers are rounded, and never wrap."""
    if jnp.issubdtype(like.dtype, jnp.integer):
        limits = jnp.iinfo(like.dtype)
        values = jnp.rint(values).clip(float(limits.min), float(limits.max))
    return values.astype(like.dtype)

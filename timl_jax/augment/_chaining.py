"""What all steps share, and `chain`."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from timl_jax._errors import DTypeError
from timl_jax.augment._batch import Augmentation, Batch, Meaning


@dataclasses.dataclass(frozen=True)
class AugmentStep:
    """A built-in augmentation. It is a value, so equal steps share one compilation."""

    def __call__(self, key: PRNGKeyArray, batch: PyTree) -> PyTree:
        """Augment (images, targets), or NCHW images alone, or one CHW image."""
        if not _is_key(key):
            raise DTypeError(f"an augmentation takes one random key and then a batch; got {type(key).__name__} first")
        if isinstance(batch, tuple | list):
            result = self.on_whole(key, Batch.of(batch))
            return result if isinstance(batch, Batch) else tuple(result)
        if not hasattr(batch, "ndim"):
            raise DTypeError(f"a batch is a pair (images, targets), or an array of images; got {type(batch).__name__}")
        return self(key, batch[None])[0] if batch.ndim == 3 else self(key, (batch, None))[0]

    @property
    def is_per_image(self) -> bool:
        """Whether each image's result is free of the others, so that a device needs only its own."""
        return True

    def on_whole(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        """Augment a whole batch."""
        return _compiled(self, key, batch)

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        """Augment with one key an image."""
        raise NotImplementedError


@functools.partial(jax.jit, static_argnums=0)
def _compiled(step: AugmentStep, key: PRNGKeyArray, batch: Batch) -> Batch:
    return step.apply(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(batch[0]))), batch)


def _is_key(key: jax.Array) -> bool:
    if not hasattr(key, "dtype"):
        return False
    return key.ndim == 0 if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key.shape == (2,)


def uniform_draws(keys: PRNGKeyArray, count: int) -> jax.Array:
    """Draw `count` numbers in [0, 1) for each image, as (count, images)."""
    return jax.vmap(lambda key: jax.random.uniform(key, (count,), jnp.float32), out_axes=1)(keys)


def augmented(step: Augmentation, key: PRNGKeyArray, images: jax.Array, targets: PyTree, meaning: Meaning) -> Batch:
    """Run any function of (key, batch), and check what it gives."""
    return Batch.of(step(key, Batch(images, targets, meaning)), meaning)


@dataclasses.dataclass(frozen=True)
class Chain(AugmentStep):
    """Steps in order."""

    steps: tuple[Augmentation, ...]

    @property
    def is_per_image(self) -> bool:
        return all(isinstance(step, AugmentStep) and step.is_per_image for step in self.steps)

    def on_whole(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        if self.is_per_image:
            return super().on_whole(key, batch)
        for place, step in enumerate(self.steps):
            batch = augmented(step, jax.random.fold_in(key, place), batch[0], batch[1], batch.meaning)
        return batch

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        for place, step in enumerate(self.steps):
            assert isinstance(step, AugmentStep)
            batch = step.apply(jax.vmap(jax.random.fold_in, (0, None))(keys, place), batch)
        return batch


def checked_step(step: object) -> Augmentation:
    """Refuse what is not a function of (key, batch), such as `flip` in place of `flip()`."""
    if not callable(step):
        raise DTypeError(
            f"an augmentation is a function of (key, batch), such as timl.augment.photos(); got {step!r:.80}"
        )
    if getattr(sys.modules["timl_jax.augment"], name := getattr(step, "__name__", ""), None) is step:
        raise DTypeError(f"timl.augment.{name} makes a step, so call it: {name}()")
    return step


def chain(*steps: Augmentation) -> AugmentStep:
    """Apply steps in order, each with a key of its own. Any function of (key, batch) is a step.

    >>> invert = lambda key, batch: (255 - batch[0], batch[1])
    >>> timl.augment.chain(timl.augment.flip(1.0), invert)(jax.random.key(0), jnp.array([[[0, 55]]]))
    Array([[[200, 255]]], dtype=int32)
    """
    return Chain(tuple(map(checked_step, steps)))

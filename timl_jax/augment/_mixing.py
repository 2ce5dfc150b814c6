"""Steps that mix each example with another of its batch."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.augment._batch import Batch, as_dtype_of
from timl_jax.augment._chaining import AugmentStep, uniform_draws
from timl_jax.augment._looks import boxes
from timl_jax.ops import along


def mixup(alpha: float = 0.2, *, num_classes: int | None = None) -> AugmentStep:
    """Blend each image with another, and their targets alike. Labels become probabilities.

    The two shares are drawn from Beta(alpha, alpha), and an image keeps the larger. Outside `fit` and
    `make_train_step`, integer labels need `num_classes`.

    >>> batch = jnp.ones((4, 1, 8, 8)), jnp.array([0, 1, 1, 0])
    >>> images, targets = timl.augment.mixup(num_classes=2)(jax.random.key(0), batch)
    >>> targets.shape
    (4, 2)
    """
    return Mix(_checked_alpha(alpha), None if num_classes is None else _checks.integer("num_classes", num_classes))


def cutmix(alpha: float = 1.0, *, num_classes: int | None = None) -> AugmentStep:
    """Paste a rectangle of another image into each. Masks are pasted too, and other targets are blended by its area.

    Its share of the image, and `num_classes`, are as for `mixup`.

    >>> images = jnp.arange(32.0).reshape(2, 1, 4, 4)
    >>> images, targets = timl.augment.cutmix(num_classes=3)(jax.random.key(0), (images, jnp.array([0, 2])))
    >>> targets.shape
    (2, 3)
    """
    return dataclasses.replace(mixup(alpha, num_classes=num_classes), pastes=True)  # type: ignore[call-arg]


def _checked_alpha(alpha: float) -> float:
    return float(_checks.within("alpha", alpha, 1e-3, 1e3))


@dataclasses.dataclass(frozen=True)
class Mix(AugmentStep):
    """See `mixup` and `cutmix`."""

    alpha: float
    num_classes: int | None
    pastes: bool = False

    @property
    def is_per_image(self) -> bool:
        return False

    def apply(self, keys: PRNGKeyArray, batch: Batch) -> Batch:
        (images, targets), split = batch, jax.vmap(jax.random.split, out_axes=1)(keys)
        draws, count = uniform_draws(split[0], 3), len(images)
        others = (jnp.arange(count) + 1 + (draws[0] * (count - 1)).astype(jnp.int32)) % max(count, 1)
        share = jax.vmap(lambda key: jax.random.beta(key, self.alpha, self.alpha, dtype=jnp.float32))(split[1])
        share = jnp.minimum(share, 1 - share)
        lengths = jnp.sqrt(jnp.stack([share, share]))

        def pasted(x: jax.Array) -> jax.Array:
            return jnp.where(boxes(x, draws[1:], lengths), x[others], x)

        def blended(x: jax.Array, share: jax.Array) -> jax.Array:
            x = _checks.widened(x)
            return x + along(share, 0, x.ndim) * (x[others] - x)

        if self.pastes:
            images, share = pasted(images), boxes(images, draws[1:], lengths).mean((1, 2, 3))
        else:
            images = as_dtype_of(blended(images, share), images)
        if self.pastes and batch.has_pictures:
            targets = pasted(targets)
        elif targets is not None:
            targets = blended(self._probabilities(batch) if batch.has_labels else targets, share)
        return Batch(images, targets, batch.meaning)

    def _probabilities(self, batch: Batch) -> jax.Array:
        """Give labels as one-hot floats. An ignored one is all zeros, and any other that is out of range is NaN."""
        labels, classes = batch[1].astype(jnp.int32), self.num_classes or batch.meaning.classes
        if classes is None:
            raise ArgumentError("mixing turns integer labels into probabilities; pass num_classes=, or float targets")
        rows = jax.nn.one_hot(labels, classes, dtype=jnp.float32, axis=1)
        rows = jnp.where(rows.any(1, keepdims=True), rows, jnp.nan)
        ignored = batch.meaning.ignore_label
        return rows if ignored is None else jnp.where((labels == ignored)[:, None], 0, rows)

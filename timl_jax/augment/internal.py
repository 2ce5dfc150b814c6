"""What the other packages use of `augment`, beside its public names. It may change in any release."""

from timl_jax.augment._batch import Augmentation, Batch, Meaning
from timl_jax.augment._chaining import AugmentStep, augmented, checked_step

__all__ = ["AugmentStep", "Augmentation", "Batch", "Meaning", "augmented", "checked_step"]

"""Random changes to training images: pure `(key, batch) -> batch` steps, which `chain` joins.

A batch is a pair of raw NCHW images and their targets, or the images alone. Each image gets its own draws, and a
mask follows its image. The steps need no range of pixels, and keep the images' shape and dtype.
"""

from timl_jax.augment._chaining import chain
from timl_jax.augment._geometry import flip, resized_crop, rotate, shift
from timl_jax.augment._looks import color, erase
from timl_jax.augment._mixing import cutmix, mixup
from timl_jax.augment._presets import photos

__all__ = ["chain", "color", "cutmix", "erase", "flip", "mixup", "photos", "resized_crop", "rotate", "shift"]

"""Ready-made chains."""

from timl_jax.augment._geometry import flip, resized_crop
from timl_jax.augment._looks import color
from timl_jax.augment._step import Step, chain


def photos() -> Step:
    """Crop a little, mirror half of the images, and vary their colours. It suits scenes and objects, but not text."""
    return chain(resized_crop((0.7, 1.0)), flip(), color(0.15, contrast=0.15, saturation=0.15))

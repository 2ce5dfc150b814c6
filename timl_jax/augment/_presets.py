"""Ready-made chains."""

from timl_jax.augment._chaining import AugmentStep, chain
from timl_jax.augment._geometry import flip, resized_crop
from timl_jax.augment._looks import color


def photos() -> AugmentStep:
    """Vary the colours, mirror half of the images, and crop a little. It suits scenes and objects, but not text.

    >>> batch = jnp.zeros((2, 3, 16, 16), jnp.uint8), jnp.array([0, 1])
    >>> images, labels = timl.augment.photos()(jax.random.key(0), batch)
    >>> images.shape, images.dtype.name
    ((2, 3, 16, 16), 'uint8')
    """
    return chain(color(0.1, contrast=0.1, saturation=0.1), flip(), resized_crop((0.85, 1.0)))

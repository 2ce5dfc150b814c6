"""What the other packages use of `layers`, beside its public names. It may change in any release."""

from timl_jax.layers._activations import Pointwise
from timl_jax.layers._contract import REGISTRY, Arrays, example_shape, image_size, layout_of, only
from timl_jax.layers._fused import Fused
from timl_jax.layers._packed import PackedConv, Unlinked

__all__ = [
    "REGISTRY",
    "Arrays",
    "Fused",
    "PackedConv",
    "Pointwise",
    "Unlinked",
    "example_shape",
    "image_size",
    "layout_of",
    "only",
]

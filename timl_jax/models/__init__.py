"""Ready-made nets, and `pretrained` ones. A net's function takes `input_shape` and `num_classes`, and gives logits."""

from collections.abc import Callable

from timl_jax.models._classic import alexnet, cifar10_full, cifar10_quick, lenet, resnet9, separable, small, unet, vgg
from timl_jax.models._convnext import convnext_tiny
from timl_jax.models._mobile import efficientnet_b0, mobilenet_v3_large, mobilenet_v3_small
from timl_jax.models._pretrained import PRETRAINED as PRETRAINED
from timl_jax.models._pretrained import pretrained
from timl_jax.models._resnet import resnet18, resnet50
from timl_jax.net import Net

__all__ = [
    "alexnet",
    "cifar10_full",
    "cifar10_quick",
    "convnext_tiny",
    "efficientnet_b0",
    "lenet",
    "mobilenet_v3_large",
    "mobilenet_v3_small",
    "pretrained",
    "resnet9",
    "resnet18",
    "resnet50",
    "separable",
    "small",
    "unet",
    "vgg",
]

BY_NAME: dict[str, Callable[..., Net]] = {name: globals()[name] for name in __all__ if name != "pretrained"}

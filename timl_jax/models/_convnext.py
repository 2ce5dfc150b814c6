"""ConvNeXt, with timm's layer names."""

import functools
from collections.abc import Sequence

from timl_jax import init
from timl_jax import layers as L
from timl_jax.interop.internal import IMAGENET_SHAPE
from timl_jax.net import Net

_conv = functools.partial(L.Conv, weight_init=init.gaussian(0.02))
_norm = functools.partial(L.LayerNorm, eps=1e-6)


def convnext_tiny(input_shape: Sequence[int] = IMAGENET_SHAPE, num_classes: int = 1000) -> Net:
    """Build ConvNeXt-Tiny. An image under 32 pixels a side is padded where it would otherwise run out.

    >>> timl.models.convnext_tiny((3, 128, 128), 5).output_shape
    (5,)
    """
    side = min(input_shape[1:], default=0)
    layers = [_conv(96, 4, stride=4, padding="same" if side < 4 else 0, name="stem.0"), _norm(name="stem.1")]
    for stage, depth in enumerate((3, 3, 9, 3)):
        if stage:
            name, short = f"stages.{stage}.downsample", side < 4 << stage
            layers += [
                _norm(name=f"{name}.0"),
                _conv(96 << stage, 2, stride=2, padding="same" if short else 0, name=f"{name}.1"),
            ]
        for block in range(depth):
            layers += _block(f"stages.{stage}.blocks.{block}", layers[-1].name, 96 << stage)
    head = [L.GlobalMeanPool(name="head.pool"), _norm(name="head.norm"), L.Dense(num_classes, name="head.fc")]
    return Net(input_shape, [*layers, *head])


def _block(name: str, source: str, channels: int) -> list[L.Layer]:
    return [
        _conv(channels, 7, padding=3, groups=channels, name=f"{name}.conv_dw"),
        _norm(name=f"{name}.norm"),
        _conv(4 * channels, 1, name=f"{name}.mlp.fc1"),
        L.Gelu(name=f"{name}.mlp.act"),
        _conv(channels, 1, name=f"{name}.mlp.fc2"),
        L.Scale(bias=False, start=1e-6, name=f"{name}.gamma"),
        L.Add(name=name, inputs=[f"{name}.gamma", source]),
    ]

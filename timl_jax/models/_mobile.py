"""MobileNetV3 and EfficientNet, which are both stacks of inverted residual blocks. Layers have timm's names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from timl_jax import init
from timl_jax import layers as L
from timl_jax.interop.internal import IMAGENET_SHAPE
from timl_jax.net import Net

MakeLayer = Callable[..., L.Layer]


class _Bottleneck(NamedTuple):
    """Widen to `hidden` channels, convolve each, gate them through `squeezed` if that is not 0, and narrow."""

    window: int
    stride: int
    hidden: int
    filters: int
    squeezed: int
    activation: MakeLayer = L.HardSwish


def mobilenet_v3_small(input_shape: Sequence[int] = IMAGENET_SHAPE, num_classes: int = 1000) -> Net:
    """Build MobileNetV3-Small.

    >>> timl.models.mobilenet_v3_small((3, 128, 128), 5).output_shape
    (5,)
    """
    stages = [
        [_Bottleneck(3, 2, 16, 16, 8, L.Relu)],
        [_Bottleneck(3, 2, 72, 24, 0, L.Relu), _Bottleneck(3, 1, 88, 24, 0, L.Relu)],
        [_Bottleneck(5, 2, 96, 40, 24), *[_Bottleneck(5, 1, 240, 40, 64)] * 2],
        [_Bottleneck(5, 1, 120, 48, 32), _Bottleneck(5, 1, 144, 48, 40)],
        [_Bottleneck(5, 2, 288, 96, 72), *[_Bottleneck(5, 1, 576, 96, 144)] * 2],
    ]
    return _mobilenet(input_shape, num_classes, stages, 1024)


def mobilenet_v3_large(input_shape: Sequence[int] = IMAGENET_SHAPE, num_classes: int = 1000) -> Net:
    """Build MobileNetV3-Large.

    >>> timl.models.mobilenet_v3_large((3, 128, 128), 5).output_shape
    (5,)
    """
    stages = [
        [_Bottleneck(3, 1, 16, 16, 0, L.Relu)],
        [_Bottleneck(3, 2, 64, 24, 0, L.Relu), _Bottleneck(3, 1, 72, 24, 0, L.Relu)],
        [_Bottleneck(5, 2, 72, 40, 24, L.Relu), *[_Bottleneck(5, 1, 120, 40, 32, L.Relu)] * 2],
        [_Bottleneck(3, 2, 240, 80, 0), _Bottleneck(3, 1, 200, 80, 0), *[_Bottleneck(3, 1, 184, 80, 0)] * 2],
        [_Bottleneck(3, 1, 480, 112, 120), _Bottleneck(3, 1, 672, 112, 168)],
        [_Bottleneck(5, 2, 672, 160, 168), *[_Bottleneck(5, 1, 960, 160, 240)] * 2],
    ]
    return _mobilenet(input_shape, num_classes, stages, 1280)


def efficientnet_b0(input_shape: Sequence[int] = IMAGENET_SHAPE, num_classes: int = 1000) -> Net:
    """Build EfficientNet-B0.

    >>> timl.models.efficientnet_b0((3, 128, 128), 5).output_shape
    (5,)
    """
    stages, channels = [[_Bottleneck(3, 1, 32, 16, 8, L.Silu)]], 16
    plan = [(3, 2, 24, 2), (5, 2, 40, 2), (3, 2, 80, 3), (5, 1, 112, 3), (5, 2, 192, 4), (3, 1, 320, 1)]
    for window, stride, filters, depth in plan:
        first = _Bottleneck(window, stride, 6 * channels, filters, channels // 4, L.Silu)
        stages.append([first, *[_Bottleneck(window, 1, 6 * filters, filters, filters // 4, L.Silu)] * (depth - 1)])
        channels = filters
    layers = [*_body(stages, L.Silu, (L.Silu, L.Sigmoid)), *_conv_norm("", "conv_head", 2, 1280, activation=L.Silu)]
    return Net(input_shape, [*layers, L.GlobalMeanPool(name="global_pool"), L.Dense(num_classes, name="classifier")])


def _mobilenet(
    input_shape: Sequence[int], num_classes: int, stages: Sequence[Sequence[_Bottleneck]], features: int
) -> Net:
    layers = [
        *_body(stages, L.HardSwish, (L.Relu, L.HardSigmoid)),
        *_conv_norm(f"blocks.{len(stages)}.0.", "conv", 1, stages[-1][-1].hidden, activation=L.HardSwish),
        L.GlobalMeanPool(keepdims=True, name="global_pool"),
        L.Conv(features, 1, name="conv_head"),
        L.HardSwish(name="act2"),
        L.Dense(num_classes, name="classifier"),
    ]
    return Net(input_shape, layers)


def _body(stages: Sequence[Sequence[_Bottleneck]], activation: MakeLayer, gate: Sequence[MakeLayer]) -> list[L.Layer]:
    """Give the stem and the blocks. `gate` is the two activations of each squeeze-and-excite."""
    channels = stages[0][0].hidden
    layers = _conv_norm("", "conv_stem", 1, channels, 3, 2, activation=activation)
    for stage, blocks in enumerate(stages):
        for place, block in enumerate(blocks):
            layers += _inverted_residual(f"blocks.{stage}.{place}.", layers[-1].name, channels, block, gate)
            channels = block.filters
    return layers


def _inverted_residual(
    prefix: str, source: str, channels: int, block: _Bottleneck, gate: Sequence[MakeLayer]
) -> list[L.Layer]:
    hidden, widens = block.hidden, block.hidden != channels
    layers = _conv_norm(prefix, "conv_pw", 1, hidden, activation=block.activation) if widens else []
    layers += _conv_norm(prefix, "conv_dw", 1 + widens, hidden, block.window, block.stride, hidden, block.activation)
    if block.squeezed:
        layers += [
            L.GlobalMeanPool(keepdims=True, name=f"{prefix}se.pool"),
            L.Conv(block.squeezed, 1, name=f"{prefix}se.conv_reduce"),
            gate[0](name=f"{prefix}se.act1"),
            L.Conv(hidden, 1, weight_init=init.xavier(), name=f"{prefix}se.conv_expand"),
            gate[1](name=f"{prefix}se.gate"),
            L.Multiply(name=f"{prefix}se", inputs=[layers[-1].name, f"{prefix}se.gate"]),
        ]
    layers += _conv_norm(prefix, "conv_pwl" if widens else "conv_pw", 2 + widens, block.filters)
    if block.stride == 1 and block.filters == channels:
        layers.append(L.Add(name=f"{prefix}add", inputs=[layers[-1].name, source]))
    return layers


def _conv_norm(
    prefix: str,
    name: str,
    number: int,
    filters: int,
    window: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: MakeLayer | None = None,
) -> list[L.Layer]:
    conv = L.Conv(filters, window, stride=stride, padding=window // 2, groups=groups, bias=False, name=prefix + name)
    layers = [conv, L.BatchNorm(name=f"{prefix}bn{number}")]
    return [*layers, activation(name=f"{prefix}bn{number}.act")] if activation else layers

"""ResNets, with torchvision's layer names."""

from collections.abc import Sequence
from typing import overload

from timl_jax import layers as L
from timl_jax._files import PathLike
from timl_jax.interop.internal import IMAGENET_SHAPE, load_imagenet_weights
from timl_jax.model import Model
from timl_jax.net import Net


@overload
def resnet18(input_shape: Sequence[int] = ..., num_classes: int = ...) -> Net: ...
@overload
def resnet18(input_shape: Sequence[int] = ..., num_classes: int = ..., *, weights: PathLike) -> Model: ...
def resnet18(
    input_shape: Sequence[int] = IMAGENET_SHAPE, num_classes: int = 1000, *, weights: PathLike | None = None
) -> Net | Model:
    """Build ResNet-18, with torchvision's layer names.

    With `weights`, a safetensors file under torchvision's or timm's names, it returns a `Model` that has the
    preprocessing of timm's ResNets. If the file has another number of classes, the head is new.

    >>> timl.models.resnet18((3, 128, 128), 5).output_shape
    (5,)
    """
    net = _resnet(input_shape, num_classes, (2, 2, 2, 2), bottleneck=False)
    return net if weights is None else load_imagenet_weights(net, weights)


@overload
def resnet50(input_shape: Sequence[int] = ..., num_classes: int = ...) -> Net: ...
@overload
def resnet50(input_shape: Sequence[int] = ..., num_classes: int = ..., *, weights: PathLike) -> Model: ...
def resnet50(
    input_shape: Sequence[int] = IMAGENET_SHAPE, num_classes: int = 1000, *, weights: PathLike | None = None
) -> Net | Model:
    """Build ResNet-50, with the stride on the 3x3 convolution. `weights` is as for `resnet18`.

    >>> timl.models.resnet50((3, 128, 128), 5).output_shape
    (5,)
    """
    net = _resnet(input_shape, num_classes, (3, 4, 6, 3), bottleneck=True)
    return net if weights is None else load_imagenet_weights(net, weights)


def _resnet(input_shape: Sequence[int], num_classes: int, depths: Sequence[int], bottleneck: bool) -> Net:
    layers: list[L.Layer] = [
        L.Conv(64, 7, stride=2, padding=3, bias=False, name="conv1"),
        L.BatchNorm(name="bn1"),
        L.Relu(name="relu"),
        L.MaxPool(3, stride=2, padding=1, ceil_mode=False, name="maxpool"),
    ]
    channels = 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            convs = (
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                if bottleneck
                else [(width, 3, stride), (width, 3, 1)]
            )
            layers += _residual_block(f"layer{stage + 1}.{block}", layers[-1].name, channels, stride, convs)
            channels = convs[-1][0]
    return Net(input_shape, [*layers, L.GlobalMeanPool(name="avgpool"), L.Dense(num_classes, name="fc")])


def _residual_block(
    name: str, source: str, channels: int, stride: int, convs: Sequence[tuple[int, int, int]]
) -> list[L.Layer]:
    layers: list[L.Layer] = []
    for number, (filters, window, step) in enumerate(convs, 1):
        layers += [
            L.Conv(filters, window, stride=step, padding=window // 2, bias=False, name=f"{name}.conv{number}"),
            L.BatchNorm(name=f"{name}.bn{number}"),
            L.Relu(name=f"{name}.relu{number}"),
        ]
    layers.pop()
    branch = layers[-1].name
    if stride != 1 or channels != filters:
        layers.append(L.Conv(filters, 1, stride=stride, bias=False, name=f"{name}.downsample.0", inputs=source))
        layers.append(L.BatchNorm(name=f"{name}.downsample.1"))
        source = layers[-1].name
    return [*layers, L.Add(name=f"{name}.add", inputs=[branch, source]), L.Relu(name=name)]

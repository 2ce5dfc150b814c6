"""Small nets to train from scratch, Caffe's examples, and a U-Net."""

from collections.abc import Sequence

from timl_jax import init
from timl_jax import layers as L
from timl_jax.net import Net

_MNIST, _CIFAR = (1, 28, 28), (3, 32, 32)


def small(input_shape: Sequence[int] = _MNIST, num_classes: int = 10) -> Net:
    """Build a compact 3x3 net for images of any size: it pools until they are at most 4 pixels a side.

    >>> timl.models.small((3, 50, 70), 5).output_shape
    (5,)
    """
    layers: list[L.Layer] = []
    side, stage = max(input_shape[1:]), 0
    while side > 4 or stage < 2:
        stride = 2 if stage == 0 and side > 64 else 1
        layers += _conv_norm_relu(min(32 << stage, 128), stride=stride)
        if side > 4:
            layers.append(L.MaxPool(2))
        side, stage = -(-side // (2 * stride)), stage + 1
    return Net(input_shape, [*layers, L.Dropout(0.2), L.Dense(num_classes)])


def lenet(input_shape: Sequence[int] = _MNIST, num_classes: int = 10) -> Net:
    """Build Caffe's LeNet.

    >>> timl.models.lenet().output_shape
    (10,)
    """
    layers = [
        L.Conv(20, 5, weight_init=init.xavier(), name="conv1"),
        L.MaxPool(2, name="pool1"),
        L.Conv(50, 5, weight_init=init.xavier(), name="conv2"),
        L.MaxPool(2, name="pool2"),
        L.Dense(500, name="ip1"),
        L.Relu(name="relu1"),
        L.Dense(num_classes, name="ip2"),
    ]
    return Net(input_shape, layers)


def cifar10_quick(input_shape: Sequence[int] = _CIFAR, num_classes: int = 10) -> Net:
    """Build Caffe's cifar10_quick, initialised for normalised input.

    >>> timl.models.cifar10_quick().output_shape
    (10,)
    """
    return Net(input_shape, [*_cifar10_stages([], []), L.Dense(64, name="ip1"), L.Dense(num_classes, name="ip2")])


def cifar10_full(input_shape: Sequence[int] = _CIFAR, num_classes: int = 10) -> Net:
    """Build Caffe's cifar10_full, initialised for normalised input.

    >>> timl.models.cifar10_full().output_shape
    (10,)
    """
    norms = [[L.LRN(3, alpha=5e-5, within_channel=True, name=name)] for name in ("norm1", "norm2")]
    return Net(input_shape, [*_cifar10_stages(*norms), L.Dense(num_classes, name="ip1")])


def _cifar10_stages(after_first: Sequence[L.Layer], after_second: Sequence[L.Layer]) -> list[L.Layer]:
    return [
        L.Conv(32, 5, padding=2, name="conv1"),
        L.MaxPool(3, stride=2, name="pool1"),
        L.Relu(name="relu1"),
        *after_first,
        L.Conv(32, 5, padding=2, name="conv2"),
        L.Relu(name="relu2"),
        L.MeanPool(3, stride=2, name="pool2"),
        *after_second,
        L.Conv(64, 5, padding=2, name="conv3"),
        L.Relu(name="relu3"),
        L.MeanPool(3, stride=2, name="pool3"),
    ]


def alexnet(input_shape: Sequence[int] = (3, 227, 227), num_classes: int = 1000) -> Net:
    """Build Caffe's AlexNet, with its groups and its LRN, initialised for normalised input.

    >>> timl.models.alexnet((3, 227, 227), 5).output_shape
    (5,)
    """
    layers = [
        *(L.Conv(96, 11, stride=4), L.Relu(), L.LRN(name="norm1"), L.MaxPool(3, stride=2, name="pool1")),
        *(
            L.Conv(256, 5, padding=2, groups=2),
            L.Relu(),
            L.LRN(name="norm2"),
            L.MaxPool(3, stride=2, name="pool2"),
        ),
        *(L.Conv(384, 3, padding=1), L.Relu()),
        *(L.Conv(384, 3, padding=1, groups=2), L.Relu()),
        *(L.Conv(256, 3, padding=1, groups=2), L.Relu(), L.MaxPool(3, stride=2, name="pool5")),
        *(L.Dense(4096, name="fc6"), L.Relu(), L.Dropout()),
        *(L.Dense(4096, name="fc7"), L.Relu(), L.Dropout()),
        L.Dense(num_classes, name="fc8"),
    ]
    return Net(input_shape, layers)


def vgg(input_shape: Sequence[int] = _CIFAR, num_classes: int = 10) -> Net:
    """Build a small VGG: three stages of two 3x3 convolutions with batch normalisation.

    >>> timl.models.vgg().output_shape
    (10,)
    """
    layers: list[L.Layer] = []
    for filters in (32, 64, 128):
        layers += [*_conv_norm_relu(filters), *_conv_norm_relu(filters), L.MaxPool(2)]
    return Net(input_shape, [*layers, L.Dropout(0.3), L.Dense(num_classes)])


def separable(input_shape: Sequence[int] = _CIFAR, num_classes: int = 10) -> Net:
    """Build a small depthwise-separable net, in the manner of MobileNet.

    >>> timl.models.separable().output_shape
    (10,)
    """
    layers, channels = _conv_norm_relu(32), 32
    for filters, stride in [(64, 2), (64, 1), (128, 2), (128, 1), (256, 2)]:
        layers += [*_conv_norm_relu(channels, stride=stride, groups=channels), *_conv_norm_relu(filters, 1)]
        channels = filters
    return Net(input_shape, [*layers, L.GlobalMeanPool(), L.Dense(num_classes)])


def resnet9(input_shape: Sequence[int] = _CIFAR, num_classes: int = 10) -> Net:
    """Build the nine-layer residual net for small images.

    >>> timl.models.resnet9().output_shape
    (10,)
    """

    def residual(filters: int, name: str) -> list[L.Layer]:
        branch = [*_conv_norm_relu(filters), *_conv_norm_relu(filters)[:-1], L.Relu(name=f"{name}.branch")]
        return [
            L.MaxPool(2, name=f"{name}.pool"),
            *branch,
            L.Add(name=name, inputs=[f"{name}.pool", f"{name}.branch"]),
        ]

    layers = [
        *_conv_norm_relu(64),
        *(*_conv_norm_relu(128), *residual(128, "res1")),
        *(*_conv_norm_relu(256), L.MaxPool(2)),
        *(*_conv_norm_relu(512), *residual(512, "res2")),
    ]
    return Net(input_shape, [*layers, L.GlobalMeanPool(), L.Dense(num_classes)])


def unet(input_shape: Sequence[int] = (3, 128, 128), num_classes: int = 2) -> Net:
    """Build a U-Net of four levels, which scores each pixel of an image of any size.

    >>> timl.models.unet((3, 50, 70), 4).output_shape
    (4, 50, 70)
    """

    def level(filters: int, name: str) -> list[L.Layer]:
        return [*_conv_norm_relu(filters), *_conv_norm_relu(filters)[:-1], L.Relu(name=name)]

    layers = level(32, "down0")
    for depth in (1, 2, 3):
        layers += [L.MaxPool(2), *level(32 << depth, f"down{depth}")]
    for depth in (2, 1, 0):
        # Narrowing the channels before the resizing saves three quarters of that work.
        layers += [*_conv_norm_relu(32 << depth, 1)[:-1], L.Relu(name=f"up{depth}.narrow")]
        layers += [L.Resize(method="bilinear", name=f"up{depth}.resize", inputs=[layers[-1].name, f"down{depth}"])]
        layers += [L.Concat(inputs=[f"down{depth}", layers[-1].name]), *level(32 << depth, f"up{depth}")]
    return Net(input_shape, [*layers, L.Conv(num_classes, 1, weight_init=init.xavier(), name="head")])


def _conv_norm_relu(filters: int, window: int = 3, *, stride: int = 1, groups: int = 1) -> list[L.Layer]:
    conv = L.Conv(filters, window, stride=stride, padding=window // 2, groups=groups, bias=False)
    return [conv, L.BatchNorm(), L.Relu()]

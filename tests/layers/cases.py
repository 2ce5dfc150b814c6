"""Short nets on one image, each with its meaning in float64 NumPy and, where PyTorch has the layer, in PyTorch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import timl_jax as timl
from tests import reference
from tests.helpers import normal
from tests.nets import busy_weights
from timl_jax import layers as L

SHAPE = (6, 7, 9)
X = 3 * normal(4, *SHAPE)
erf = np.vectorize(math.erf)


class Case(NamedTuple):
    """`meaning` takes the images and the last layer's weights. `pytorch` first takes `torch.nn.functional`."""

    layers: list
    meaning: Callable
    pytorch: Callable | None = None

    @property
    def model(self):
        net = timl.Net(SHAPE, self.layers)
        return timl.Model(net, *busy_weights(net), task="features")

    @property
    def weights(self):
        (params, state), name = self.model.weights, self.model.net.layers[-1].name
        return params.get(name, {}) | state.get(name, {})


def each(values):
    return values[:, None, None]


def standardized(x, groups, axes, scale=None, bias=None):
    grouped = x.reshape(len(x), groups, -1, *x.shape[2:])
    y = (grouped - grouped.mean(axes, keepdims=True)) / np.sqrt(grouped.var(axes, keepdims=True) + 1e-5)
    return y.reshape(x.shape) if scale is None else y.reshape(x.shape) * each(scale) + each(bias)


def resized(x, size, position):
    """Read the image between its pixels, at `position(output pixel, old side, new side)`."""
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        places = [position(pixel, old, new) for pixel in range(new)]
        x = np.apply_along_axis(lambda line, places=places: np.interp(places, range(len(line)), line), axis, x)
    return x


def floor(pixel, old, new):
    return pixel * old // new


def centres(pixel, old, new):
    return (pixel + 0.5) * old / new - 0.5


def padded(mode, torch_mode):
    return Case(
        [L.Pad(((1, 2), (3, 0)), mode=mode)],
        lambda x: np.pad(x, ((0, 0), (0, 0), (1, 2), (3, 0)), mode),
        lambda F, x: F.pad(x, (3, 0, 1, 2), torch_mode),
    )


GATE = L.GlobalMeanPool(keepdims=True, name="gate")
PART = L.Crop((4, 5), name="part")

CASES = {
    "Relu6": Case([L.Relu6()], lambda x: x.clip(0, 6), lambda F, x: F.relu6(x)),
    "Silu": Case([L.Silu()], lambda x: x / (1 + np.exp(-x)), lambda F, x: F.silu(x)),
    "Gelu": Case([L.Gelu()], lambda x: x * (1 + erf(x / 2**0.5)) / 2, lambda F, x: F.gelu(x)),
    "Gelu, tanh": Case(
        [L.Gelu(approximate=True)],
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        lambda F, x: F.gelu(x, approximate="tanh"),
    ),
    "HardSigmoid": Case([L.HardSigmoid()], lambda x: (x + 3).clip(0, 6) / 6, lambda F, x: F.hardsigmoid(x)),
    "HardSwish": Case([L.HardSwish()], lambda x: x * (x + 3).clip(0, 6) / 6, lambda F, x: F.hardswish(x)),
    "Elu": Case([L.Elu(0.7)], lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), lambda F, x: F.elu(x, 0.7)),
    "LogSoftmax": Case([L.LogSoftmax()], lambda x: np.log(reference.softmax(x, 1)), lambda F, x: F.log_softmax(x, 1)),
    "GroupNorm": Case(
        [L.GroupNorm(2)],
        lambda x, **weights: standardized(x, 2, (2, 3, 4), **weights),
        lambda F, x, scale, bias: F.group_norm(x, 2, scale, bias),
    ),
    "GroupNorm, each channel": Case(
        [L.GroupNorm(6, affine=False)], lambda x: standardized(x, 6, (2, 3, 4)), lambda F, x: F.instance_norm(x)
    ),
    "LayerNorm": Case(
        [L.LayerNorm()],
        lambda x, **weights: standardized(x, 1, 2, **weights),
        lambda F, x, scale, bias: F.layer_norm(x.movedim(1, -1), [6], scale, bias).movedim(-1, 1),
    ),
    "Resize, twice": Case([L.Resize(2)], lambda x: resized(x, (14, 18), floor), lambda F, x: F.interpolate(x, None, 2)),
    "Resize, nearest": Case(
        [L.Resize(size=(17, 6))], lambda x: resized(x, (17, 6), floor), lambda F, x: F.interpolate(x, (17, 6))
    ),
    "Resize, nearest centres": Case(
        [L.Resize(size=(10, 5), alignment="centers")],
        lambda x: resized(x, (10, 5), lambda pixel, old, new: (2 * pixel + 1) * old // (2 * new)),
        lambda F, x: F.interpolate(x, (10, 5), mode="nearest-exact"),
    ),
    "Resize, bilinear": Case(
        [L.Resize(size=(17, 6), method="bilinear")],
        lambda x: resized(x, (17, 6), centres),
        lambda F, x: F.interpolate(x, (17, 6), mode="bilinear"),
    ),
    "Resize, a factor that leaves a fraction": Case(
        [L.Resize(1.5, method="bilinear")],
        lambda x: resized(x, (10, 13), lambda pixel, old, new: (pixel + 0.5) / 1.5 - 0.5),
        lambda F, x: F.interpolate(x, None, 1.5, mode="bilinear"),
    ),
    "Resize, corners of a second input": Case(
        [PART, L.Resize(method="bilinear", alignment="corners", inputs=["part", "input"])],
        lambda x: resized(x[..., 1:5, 2:7], (7, 9), lambda pixel, old, new: pixel * (old - 1) / (new - 1)),
        lambda F, x: F.interpolate(x[..., 1:5, 2:7], (7, 9), mode="bilinear", align_corners=True),
    ),
    "Pad, constant": padded("constant", "constant"),
    "Pad, reflect": padded("reflect", "reflect"),
    "Pad, edge": padded("edge", "replicate"),
    "Pad, wrap": padded("wrap", "circular"),
    "Pad, channels": Case(
        [L.Pad(channels=(1, 2), value=-2)], lambda x: np.pad(x, ((0, 0), (1, 2), (0, 0), (0, 0)), constant_values=-2)
    ),
    "Crop": Case([PART, L.Crop(offset=(3, 0), inputs=["input", "part"])], lambda x: x[..., 3:7, :5]),
    "Slice": Case([L.Slice(1, -1)], lambda x: x[:, 1:-1]),
    "Slice, backward": Case([L.Slice(None, 1, -2, axis=2)], lambda x: x[..., :1:-2]),
    "Gather": Case([L.Gather([4, 0, 0, 6], axis=1)], lambda x: x[:, :, [4, 0, 0, 6]]),
    "Transpose": Case([L.Transpose((2, 0, 1))], lambda x: x.transpose(0, 3, 1, 2)),
    "Reshape": Case([L.Reshape((-1, 21))], lambda x: x.reshape(len(x), 18, 21)),
    "ChannelShuffle": Case(
        [L.ChannelShuffle(2)], lambda x: x[:, [0, 3, 1, 4, 2, 5]], lambda F, x: F.channel_shuffle(x, 2)
    ),
    "Multiply, a gate": Case([GATE, L.Multiply(inputs=["gate", "input"])], lambda x: x * x.mean((2, 3), keepdims=True)),
    "Multiply, a mask": Case(
        [L.Slice(2, 3, name="mask"), L.Multiply(inputs=["input", "mask"])], lambda x: x * x[:, 2:3]
    ),
    "Add, a gate": Case([GATE, L.Add(inputs=["input", "gate"])], lambda x: x + x.mean((2, 3), keepdims=True)),
    "Maximum, a gate": Case(
        [GATE, L.Maximum(inputs=["input", "gate"])], lambda x: np.maximum(x, x.mean((2, 3), keepdims=True))
    ),
    "Concat, columns": Case(
        [L.Slice(3, axis=2, name="right"), L.Concat(axis=2, inputs=["right", "input"])],
        lambda x: np.concatenate([x[..., 3:], x], 3),
    ),
    "MatMul": Case([L.Transpose((0, 2, 1), name="turned"), L.MatMul(inputs=["input", "turned"])], lambda x: x @ x.mT),
    "Function": Case(
        [L.Function("erf"), L.Function("exp"), L.Power(shift=-3), L.Function("abs"), L.Function("log")],
        lambda x: np.log(3 - np.exp(erf(x))),
    ),
    "Power": Case([L.Power(2), L.Power(-0.5, scale=2, shift=1)], lambda x: 1 / np.sqrt(2 * x * x + 1)),
    "Clip": Case([L.Clip(high=1.5)], lambda x: np.minimum(x, 1.5), lambda F, x: x.clamp(max=1.5)),
    "Quantize": Case([L.Quantize(0.0625, -20)], lambda x: np.rint(x * 16).clip(-108, 147) / 16),
    "Affine": Case([L.Affine((6, 1, 9))], lambda x, scale, shift: x * scale + shift),
    "Reduce, max": Case([L.Reduce("max", [0])], lambda x: x.max(1, keepdims=True)),
    "Reduce, min": Case([L.Reduce("min", [0, 1, 2], keepdims=False)], lambda x: x.min((1, 2, 3))[:, None]),
    "Reduce, sum": Case([L.Reduce("sum", [1], keepdims=False)], lambda x: x.sum(2)),
    "Reduce, norm": Case([L.Reduce("norm", [1, 2])], lambda x: np.linalg.norm(x, axis=(2, 3), keepdims=True)),
}

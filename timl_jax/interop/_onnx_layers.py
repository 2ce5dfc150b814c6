"""Each built-in layer as ONNX nodes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from timl_jax import _checks
from timl_jax import layers as L
from timl_jax._checks import Shape
from timl_jax._windows import Windows
from timl_jax.ops.reductions import divisors

Op = Callable[..., str]


@dataclasses.dataclass(frozen=True)
class Site:
    """A layer's place in the graph.

    Attributes:
        op: adds a node, from its type, its inputs (names, or constants) and its attributes, and names its output.
        weights: the layer's parameters and state.
        shape: one example's shape at the first input, and `out` at the output.
    """

    op: Op
    inputs: Sequence[str]
    weights: dict[str, np.ndarray]
    shape: Shape
    out: Shape

    @property
    def x(self) -> str:
        """The first input."""
        return self.inputs[0]

    def per_channel(self, name: str) -> np.ndarray:
        """Give a weight in the shape that broadcasts over channels."""
        return self.weights[name].reshape(-1, *[1] * (len(self.shape) - 1))

    def reshaped(self, x: str, shape: Sequence[int]) -> str:
        """Reshape each example."""
        return self.op("Reshape", x, np.array([0, *shape], np.int64))


def _geometry(windows: Windows) -> dict[str, Any]:
    """Give the windows' attributes. Padding up to the last window stands in for `ceil_mode`."""
    pads = [slide.before for slide in windows] + [max(slide.overhang, 0) for slide in windows]
    return {"kernel_shape": windows.window, "strides": [slide.stride for slide in windows], "pads": pads}


def _convolution(layer: Any, site: Site) -> str:
    windows = layer.problem(site.shape).windows
    weights = [site.weights[name] for name in ("weight", "bias") if name in site.weights]
    options = _geometry(windows) | {"dilations": [slide.dilation for slide in windows], "group": layer.groups}
    if isinstance(layer, L.Conv):
        return site.op("Conv", site.x, *weights, **options)
    return site.op("ConvTranspose", site.x, *weights, **options, output_padding=[max(-s.overhang, 0) for s in windows])


def _dense(layer: L.Dense, site: Site) -> str:
    x = site.reshaped(site.x, [*site.shape[: layer.axis], math.prod(site.shape[layer.axis :])])
    y = site.op("MatMul", x, site.weights["weight"].T)
    return site.op("Add", y, site.weights["bias"]) if layer.bias else y


def _mean_pool(layer: L.MeanPool, site: Site) -> str:
    windows = layer.windows(site.shape)
    y = site.op("AveragePool", site.x, count_include_pad=1, **_geometry(windows))
    correction = math.prod(windows.window) / np.outer(*(divisors(slide, layer.count_padding) for slide in windows))
    return y if (correction == 1).all() else site.op("Mul", y, correction)


def _batch_norm(layer: L.BatchNorm, site: Site) -> str:
    mean, variance = site.weights["mean"], site.weights["variance"]
    scale, bias = site.weights.get("scale", np.ones_like(mean)), site.weights.get("bias", np.zeros_like(mean))
    return site.op("BatchNormalization", site.x, scale, bias, mean, variance, epsilon=float(layer.eps))


def _scale(layer: L.Scale, site: Site) -> str:
    y = site.op("Mul", site.x, site.per_channel("scale"))
    return site.op("Add", y, site.per_channel("bias")) if layer.bias else y


def _lrn(layer: L.LRN, site: Site) -> str:
    op, size = site.op, layer.size
    # ONNX has no LRN within a channel, and ONNX Runtime none of even size; both are a pooling of squares.
    sides, squares = ((size - 1) // 2, size // 2), op("Mul", site.x, site.x)
    if layer.within_channel:
        windows = Windows.over(site.shape[1:], size, padding=(sides, sides))
    else:
        planes = (1, site.shape[0], math.prod(site.shape[1:]))
        windows, squares = (
            Windows.over(planes[1:], (size, 1), padding=(sides, (0, 0))),
            site.reshaped(squares, planes),
        )
    mean = site.reshaped(op("AveragePool", squares, count_include_pad=1, **_geometry(windows)), site.shape)
    return op(
        "Mul", site.x, op("Pow", op("Add", op("Mul", mean, float(layer.alpha)), float(layer.k)), -float(layer.beta))
    )


def _add(layer: L.Add, site: Site) -> str:
    scaled = [site.op("Mul", x, float(c)) for x, c in zip(site.inputs, layer.coefficients, strict=False)]
    return _chain("Add", site.op, scaled or site.inputs)


def _chain(kind: str, op: Op, inputs: Sequence[str]) -> str:
    return functools.reduce(functools.partial(op, kind), inputs)


def _upsample(layer: L.Upsample, site: Site) -> str:
    scales = np.array([1, 1, *_checks.pair("factor", layer.factor)], np.float32)
    options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return site.op("Resize", site.x, "", scales, **options)


def _unary(kind: str, **attributes: Any) -> Callable[[Any, Site], str]:
    return lambda layer, site: site.op(kind, site.x, **attributes)


EXPORTERS: dict[type, Callable[[Any, Site], str]] = {
    L.Add: _add,
    L.BatchNorm: _batch_norm,
    L.Concat: lambda layer, site: site.op("Concat", *site.inputs, axis=1),
    L.Conv: _convolution,
    L.ConvTranspose: _convolution,
    L.Dense: _dense,
    L.Dropout: _unary("Identity"),
    L.Flatten: _unary("Flatten"),
    L.GlobalMeanPool: lambda layer, site: site.op("Flatten", site.op("GlobalAveragePool", site.x)),
    L.LeakyRelu: lambda layer, site: site.op("LeakyRelu", site.x, alpha=float(layer.slope)),
    L.Linear: _unary("Identity"),
    L.LRN: _lrn,
    L.Maximum: lambda layer, site: site.op("Max", *site.inputs),
    L.MaxPool: lambda layer, site: site.op("MaxPool", site.x, **_geometry(layer.windows(site.shape))),
    L.MeanPool: _mean_pool,
    L.Multiply: lambda layer, site: _chain("Mul", site.op, site.inputs),
    L.NoisyRelu: _unary("Relu"),
    L.PRelu: lambda layer, site: site.op("PRelu", site.x, site.per_channel("slope")),
    L.Relu: _unary("Relu"),
    L.Reshape: lambda layer, site: site.reshaped(site.x, site.out),
    L.Scale: _scale,
    L.Sigmoid: _unary("Sigmoid"),
    L.Softmax: _unary("Softmax", axis=1),
    L.Softplus: _unary("Softplus"),
    L.Tanh: _unary("Tanh"),
    L.Upsample: _upsample,
}

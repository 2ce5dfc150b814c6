"""The layers that multiply by weights."""

import dataclasses
import math

import jax
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks, init
from timl_jax._checks import IntOrPair, Shape
from timl_jax._errors import ArgumentError
from timl_jax._windows import Padding, Windows
from timl_jax.init import Initializer
from timl_jax.layers._contract import Arrays, Context, Layer, checked_axis, example_shape, image_size, only, per_channel
from timl_jax.layers._onnx_graph import OnnxGraph, geometry
from timl_jax.ops import Problem, channels_first, channels_last, convolve

_HE, _XAVIER, _ZERO = init.he(), init.xavier(), init.constant()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Weighted(Layer):
    bias: bool = True
    weight_init: Initializer = _HE
    bias_init: Initializer = _ZERO

    def _draw(self, key: PRNGKeyArray, weight_shape: Shape, outputs: int) -> tuple[Arrays, Arrays]:
        weight_key, bias_key = jax.random.split(key)
        biases = {"bias": self.bias_init(bias_key, (outputs,))} if self.bias else {}
        return {"weight": self.weight_init(weight_key, weight_shape)} | biases, {}

    def _biased(self, params: Arrays, y: Array) -> Array:
        return y + per_channel(params["bias"], y) if self.bias else y

    def _weights(self, params: Arrays) -> list[Array]:
        return [params["weight"], params["bias"]] if self.bias else [params["weight"]]


@dataclasses.dataclass(frozen=True)
class _Convolution(_Weighted):
    filters: int
    window: IntOrPair
    _: dataclasses.KW_ONLY
    stride: IntOrPair = 1
    padding: Padding = 0
    dilation: IntOrPair = 1
    groups: int = 1

    def problem(self, shape: Shape) -> Problem:
        """Describe the convolution that this layer runs on an input of `shape`, or is the transpose of."""
        raise NotImplementedError

    def _check_groups(self, shape: Shape) -> None:
        groups = _checks.integer("groups", self.groups)
        if _checks.integer("filters", self.filters) % groups or shape[0] % groups:
            raise ArgumentError(f"groups={groups} must divide its {shape[0]} channels and {self.filters} filters")

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return self._draw(key, self.problem(shapes[0]).shapes["w"], self.filters)

    def multiply_adds(self, *shapes: Shape) -> int:
        problem = self.problem(shapes[0])
        return math.prod(problem.shapes["w"] + problem.windows.out)

    def _node(self, kind: str, params: Arrays, graph: OnnxGraph, x: str, **options: object) -> str:
        windows = self.problem(graph.shapes[0]).windows
        options |= geometry(windows) | {"dilations": [slide.dilation for slide in windows], "group": self.groups}
        return graph.op(kind, x, *self._weights(params), **options)


@dataclasses.dataclass(frozen=True)
class Conv(_Convolution, layout="NHWC"):
    """A convolution with `filters` outputs, as `conv2d`. Its parameters are `weight` (OIHW) and `bias`.

    >>> L.Conv(16, 3, stride=2, padding=1).shape((3, 32, 32))
    (16, 16, 16)
    """

    def problem(self, shape: Shape) -> Problem:
        windows = Windows.over(image_size(shape), self.window, self.stride, self.padding, self.dilation)
        self._check_groups(shape)
        return Problem(windows, shape[0], self.filters, self.groups)

    def shape(self, *shapes: Shape) -> Shape:
        return self.problem(only(shapes)).shapes["y"]

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, weight = inputs[0], params["weight"].astype(inputs[0].dtype)
        problem = self.problem(example_shape(x))
        return self._biased(params, convolve(x, weight, result="y", problem=problem, method=context.conv_method)), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return self._node("Conv", params, graph, inputs[0])


@dataclasses.dataclass(frozen=True)
class ConvTranspose(_Convolution, layout="NHWC"):
    """A transposed convolution, as `conv2d_transpose`. Its `weight` is (in, out / groups, rows, cols).

    >>> L.ConvTranspose(8, 2, stride=2).shape((16, 10, 10))
    (8, 20, 20)
    """

    output_padding: IntOrPair = dataclasses.field(default=0, kw_only=True)

    def problem(self, shape: Shape) -> Problem:
        options = self.window, self.stride, self.padding, self.dilation, self.output_padding
        windows = Windows.producing(_checks.pair("the image size", image_size(shape)), *options)
        self._check_groups(shape)
        return Problem(windows, self.filters, shape[0], self.groups)

    def shape(self, *shapes: Shape) -> Shape:
        return self.problem(only(shapes)).shapes["x"]

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        y, weight = inputs[0], params["weight"].astype(inputs[0].dtype)
        problem = self.problem(example_shape(y))
        return self._biased(params, convolve(weight, y, result="x", problem=problem, method=context.conv_method)), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        extra = [max(slide.after - slide.overhang, 0) for slide in self.problem(graph.shapes[0]).windows]
        return self._node("ConvTranspose", params, graph, inputs[0], output_padding=extra)


@dataclasses.dataclass(frozen=True)
class Dense(_Weighted, layout="NHWC"):
    """A fully connected layer. Its parameters are `weight` (features, inputs) and `bias`.

    It flattens each example in CHW order, from `axis` on.

    >>> params, state = L.Dense(10).init(jax.random.key(0), (4, 5, 5))
    >>> params["weight"].shape
    (10, 100)
    """

    features: int
    _: dataclasses.KW_ONLY
    axis: int = 0
    weight_init: Initializer = _XAVIER

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        return (*shape[: checked_axis(self.axis, shape)], _checks.integer("features", self.features))

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return self._draw(key, (self.features, math.prod(shapes[0][self.axis :])), self.features)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, weight = channels_first(inputs[0]), params["weight"].astype(inputs[0].dtype)
        # As a convolution of single pixels, it shares the products that are tuned for those.
        pixels = jax.lax.collapse(x, self.axis + 1)[..., None, None, :]
        problem = Problem(Windows.over((1, 1), 1), weight.shape[1], self.features)
        y = convolve(pixels, weight[..., None, None], result="y", problem=problem, method="dense")
        return channels_last(self._biased(params, y[..., 0, 0, :])), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        x, shape = inputs[0], graph.shapes[0]
        if self.axis == 0:
            return graph.op("Gemm", x if len(shape) == 1 else graph.op("Flatten", x), *self._weights(params), transB=1)
        y = graph.op("MatMul", graph.reshape(x, [*shape[: self.axis], params["weight"].shape[1]]), params["weight"].T)
        return graph.op("Add", y, params["bias"]) if self.bias else y

    def multiply_adds(self, *shapes: Shape) -> int:
        return self.features * math.prod(shapes[0])

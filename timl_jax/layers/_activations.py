"""Activation layers."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from timl_jax._checks import Shape
from timl_jax.layers._contract import Arrays, Context, Unary, per_channel
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import FUSIBLE, finish, linear, relu, sigmoid, softmax, softplus, tanh


class Pointwise(Unary, layout="NHWC"):
    """A layer that applies one fixed function to each value."""

    node: ClassVar[str]

    def function(self, x: Array) -> Array:
        """Give the layer's output."""
        raise NotImplementedError

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return self.function(inputs[0]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op(self.node, inputs[0])


@dataclasses.dataclass(frozen=True)
class Relu(Pointwise):
    """`max(x, 0)`.

    >>> L.Relu().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[0., 2.]], dtype=float32)
    """

    node = "Relu"

    def function(self, x: Array) -> Array:
        return relu(x)


@dataclasses.dataclass(frozen=True)
class Sigmoid(Pointwise):
    """`1 / (1 + exp(-x))`.

    >>> y, _ = L.Sigmoid().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[0.269 0.881]]
    """

    node = "Sigmoid"

    def function(self, x: Array) -> Array:
        return sigmoid(x)


@dataclasses.dataclass(frozen=True)
class Tanh(Pointwise):
    """`tanh(x)`.

    >>> y, _ = L.Tanh().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[-0.762  0.964]]
    """

    node = "Tanh"

    def function(self, x: Array) -> Array:
        return tanh(x)


@dataclasses.dataclass(frozen=True)
class Softplus(Pointwise):
    """`log(1 + exp(x))`.

    >>> y, _ = L.Softplus().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[0.313 2.127]]
    """

    node = "Softplus"

    def function(self, x: Array) -> Array:
        return softplus(x)


@dataclasses.dataclass(frozen=True)
class Linear(Pointwise):
    """The identity, which is TIML's linear activation. The fully connected layer is `Dense`.

    >>> L.Linear().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[-1.,  2.]], dtype=float32)
    """

    node = "Identity"

    def function(self, x: Array) -> Array:
        return linear(x)


@dataclasses.dataclass(frozen=True)
class Relu6(Pointwise):
    """`min(max(x, 0), 6)`.

    >>> L.Relu6().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0, 7.0]]))[0]
    Array([[0., 2., 6.]], dtype=float32)
    """

    def function(self, x: Array) -> Array:
        return FUSIBLE["relu6"](x)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Clip", inputs[0], 0, 6)


@dataclasses.dataclass(frozen=True)
class Silu(Pointwise):
    """`x · sigmoid(x)`, which is also called swish.

    >>> y, _ = L.Silu().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[-0.269  1.762]]
    """

    def function(self, x: Array) -> Array:
        return finish(x, activation="silu")

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Mul", inputs[0], graph.op("Sigmoid", inputs[0]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gelu(Pointwise):
    """`x · Φ(x)`, with `Φ` the normal distribution or, if `approximate`, the usual tanh in its place.

    >>> y, _ = L.Gelu().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[-0.159  1.954]]
    """

    approximate: bool = False

    def function(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=True) if self.approximate else finish(x, activation="gelu")

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        op, x = graph.op, inputs[0]
        if graph.opset >= 20:
            return op("Gelu", x, approximate="tanh" if self.approximate else "none")
        if self.approximate:
            cubic = op("Add", x, op("Mul", op("Pow", x, 3), 0.044715))
            step = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            step = op("Erf", op("Div", x, math.sqrt(2)))
        return op("Mul", op("Mul", x, op("Add", step, 1)), 0.5)


@dataclasses.dataclass(frozen=True)
class HardSigmoid(Pointwise):
    """`slope · x + offset`, kept between 0 and 1.

    >>> L.HardSigmoid().apply({}, {}, L.Context(), jnp.array([[-4.0, 0.0, 4.0]]))[0]
    Array([[0. , 0.5, 1. ]], dtype=float32)
    """

    slope: float = 1 / 6
    offset: float = 0.5

    def function(self, x: Array) -> Array:
        y = self.slope * x + self.offset
        return jnp.where(y <= 0, 0, jnp.where(y >= 1, 1, y))

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        # OpenCV takes any product with this node's output for a hard swish, whatever the other factor is.
        return graph.op(
            "Identity", graph.op("HardSigmoid", inputs[0], alpha=float(self.slope), beta=float(self.offset))
        )


@dataclasses.dataclass(frozen=True)
class HardSwish(Pointwise):
    """`x · relu6(x + 3) / 6`.

    >>> y, _ = L.HardSwish().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[-0.333  1.667]]
    """

    def function(self, x: Array) -> Array:
        return FUSIBLE["hard_swish"](x)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        if graph.opset >= 14:
            return graph.op("HardSwish", inputs[0])
        return graph.op("Mul", inputs[0], graph.op("HardSigmoid", inputs[0], alpha=1 / 6, beta=0.5))


@dataclasses.dataclass(frozen=True)
class Elu(Pointwise):
    """`x` where it is positive, and `alpha · (exp(x) - 1)` elsewhere.

    >>> y, _ = L.Elu().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[-0.632  2.   ]]
    """

    alpha: float = 1.0

    def function(self, x: Array) -> Array:
        return jax.nn.elu(x, self.alpha)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Elu", inputs[0], alpha=float(self.alpha))


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Pointwise):
    """`x` where it is positive, and `slope · x` elsewhere.

    >>> L.LeakyRelu(0.5).apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[-0.5,  2. ]], dtype=float32)
    """

    slope: float = 0.01

    def function(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.slope * x)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("LeakyRelu", inputs[0], alpha=float(self.slope))


@dataclasses.dataclass(frozen=True)
class PRelu(Unary, layout="NHWC"):
    """A leaky ReLU whose parameter `slope` is trained: one a channel, or one in all if `shared`.

    >>> layer = L.PRelu(0.25)
    >>> layer.apply(*layer.init(jax.random.key(0), (2,)), L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[-0.25,  2.  ]], dtype=float32)
    """

    slope: float = 0.25
    shared: bool = dataclasses.field(default=False, kw_only=True)

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return {"slope": jnp.full(1 if self.shared else shapes[0][0], self.slope, jnp.float32)}, {}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jnp.where(inputs[0] > 0, inputs[0], per_channel(params["slope"], inputs[0]) * inputs[0]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("PRelu", inputs[0], graph.per_channel(params["slope"]))


@dataclasses.dataclass(frozen=True)
class Softmax(Unary, layout="NHWC"):
    """Probabilities over the channels. A net needs none at its end: `predict` applies one if it lacks it.

    >>> L.Softmax().apply({}, {}, L.Context(), jnp.zeros((1, 2)))[0]
    Array([[0.5, 0.5]], dtype=float32)
    """

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return softmax(inputs[0], axis=-1), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.over_channels("Softmax", inputs[0])


@dataclasses.dataclass(frozen=True)
class LogSoftmax(Unary, layout="NHWC"):
    """The logarithm of `Softmax`. As class scores, it means the same as its input.

    >>> y, _ = L.LogSoftmax().apply({}, {}, L.Context(), jnp.zeros((1, 2)))
    >>> print(np.asarray(y).round(3))
    [[-0.693 -0.693]]
    """

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jax.nn.log_softmax(inputs[0]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.over_channels("LogSoftmax", inputs[0])

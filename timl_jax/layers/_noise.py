"""The layers that draw random numbers in training."""

import dataclasses
from collections.abc import Callable

import jax
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax.layers._contract import Arrays, Context, Layer, Unary, only
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import dropout, noisy_relu, relu


@dataclasses.dataclass(frozen=True)
class NoisyRelu(Unary, layout="NHWC"):
    """`noisy_relu` in training, and ReLU at test.

    >>> L.NoisyRelu().apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[0., 2.]], dtype=float32)
    """

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        if not context.train:
            return relu(inputs[0]), state
        return _each_example(noisy_relu, context, inputs[0]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("Relu", inputs[0])


@dataclasses.dataclass(frozen=True)
class Dropout(Layer, layout="NHWC"):
    """`dropout` in training, and the identity at test.

    >>> y, _ = L.Dropout(0.5).apply({}, {}, L.Context(train=True, seed=jax.random.key(0)), jnp.ones((1, 100)))
    >>> np.unique(y)
    array([0., 2.], dtype=float32)
    """

    rate: float = 0.5

    def shape(self, *shapes: Shape) -> Shape:
        _checks.within("rate", self.rate, 0, 1)
        return only(shapes)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        if not context.train:
            return inputs[0], state
        return _each_example(lambda key, x: dropout(key, x, self.rate).output, context, inputs[0]), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return inputs[0]


def _each_example(draw: Callable[[PRNGKeyArray, Array], Array], context: Context, x: Array) -> Array:
    return jax.vmap(draw)(context.keys(len(x)), x)

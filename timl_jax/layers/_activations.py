"""Activation layers, and dropout."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax.layers._contract import Arrays, Context, Layer, Unary, only, per_channel
from timl_jax.ops import activations
from timl_jax.ops.dropout import dropout


class _Pointwise(Unary, layout="NHWC"):
    function: ClassVar[Callable[[Array], Array]]

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return type(self).function(inputs[0]), state


@dataclasses.dataclass(frozen=True)
class Relu(_Pointwise):
    """`max(x, 0)`."""

    function = activations.relu


@dataclasses.dataclass(frozen=True)
class Sigmoid(_Pointwise):
    """`1 / (1 + exp(-x))`."""

    function = activations.sigmoid


@dataclasses.dataclass(frozen=True)
class Tanh(_Pointwise):
    """`tanh(x)`."""

    function = activations.tanh


@dataclasses.dataclass(frozen=True)
class Softplus(_Pointwise):
    """`log(1 + exp(x))`."""

    function = activations.softplus


@dataclasses.dataclass(frozen=True)
class Linear(_Pointwise):
    """The identity, which is TIML's linear activation. The fully connected layer is `Dense`."""

    function = activations.linear


@dataclasses.dataclass(frozen=True)
class Softmax(Unary, layout="NHWC"):
    """Probabilities over the channels. A net needs none at its end: `predict` applies one if it lacks it."""

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return activations.softmax(inputs[0], axis=-1), state


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Unary, layout="NHWC"):
    """`x` where it is positive, and `slope · x` elsewhere."""

    slope: float = 0.01

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jnp.where(inputs[0] > 0, inputs[0], self.slope * inputs[0]), state


@dataclasses.dataclass(frozen=True)
class PRelu(Unary, layout="NHWC"):
    """A leaky ReLU whose parameter `slope` is trained: one a channel, or one in all if `shared`."""

    slope: float = 0.25
    shared: bool = dataclasses.field(default=False, kw_only=True)

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return {"slope": jnp.full(1 if self.shared else shapes[0][0], self.slope, jnp.float32)}, {}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jnp.where(inputs[0] > 0, inputs[0], per_channel(params["slope"], inputs[0]) * inputs[0]), state


@dataclasses.dataclass(frozen=True)
class NoisyRelu(Unary, layout="NHWC"):
    """`noisy_relu` in training, and ReLU at test."""

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        if not context.train:
            return activations.relu(inputs[0]), state
        return _each_example(activations.noisy_relu, context, inputs[0]), state


@dataclasses.dataclass(frozen=True)
class Dropout(Layer, layout="NHWC"):
    """`dropout` in training, and the identity at test."""

    rate: float = 0.5

    def shape(self, *shapes: Shape) -> Shape:
        _checks.within("rate", self.rate, 0, 1)
        return only(shapes)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        if not context.train:
            return inputs[0], state
        return _each_example(lambda key, x: dropout(key, x, self.rate).output, context, inputs[0]), state


def _each_example(draw: Callable[[PRNGKeyArray, Array], Array], context: Context, x: Array) -> Array:
    return jax.vmap(draw)(context.keys(len(x)), x)

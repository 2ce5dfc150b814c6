"""Activation layers, and dropout."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax.layers._contract import Arrays, BuiltIn, Context, per_channel
from timl_jax.ops import activations
from timl_jax.ops.dropout import dropout


class _Pointwise(BuiltIn):
    function: ClassVar[Callable[[Array], Array]]

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return type(self).function(inputs[0])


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
class Softmax(BuiltIn):
    """Probabilities over the channels. A net needs none at its end: `predict` applies one if it lacks it."""

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return activations.softmax(inputs[0], axis=-1)


@dataclasses.dataclass(frozen=True)
class LeakyRelu(BuiltIn):
    """`x` where it is positive, and `slope · x` elsewhere."""

    slope: float = 0.01

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return jnp.where(inputs[0] > 0, inputs[0], self.slope * inputs[0])


@dataclasses.dataclass(frozen=True)
class PRelu(BuiltIn):
    """A leaky ReLU whose parameter `slope` is trained: one a channel, or one in all if `shared`."""

    slope: float = 0.25
    shared: bool = dataclasses.field(default=False, kw_only=True)

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return {"slope": jnp.full(1 if self.shared else shapes[0][0], self.slope, jnp.float32)}, {}

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return jnp.where(inputs[0] > 0, inputs[0], per_channel(params["slope"], inputs[0]) * inputs[0])


@dataclasses.dataclass(frozen=True)
class NoisyRelu(BuiltIn):
    """`noisy_relu` in training, and ReLU at test."""

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        if not context.train:
            return activations.relu(inputs[0])
        return _each_example(activations.noisy_relu, context, inputs[0])


@dataclasses.dataclass(frozen=True)
class Dropout(BuiltIn):
    """`dropout` in training, and the identity at test."""

    rate: float = 0.5

    def output_shape(self, shape: Shape) -> Shape:
        _checks.within("rate", self.rate, 0, 1)
        return shape

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        if not context.train:
            return inputs[0]
        return _each_example(lambda key, x: dropout(key, x, self.rate).output, context, inputs[0])


def _each_example(draw: Callable[[PRNGKeyArray, Array], Array], context: Context, x: Array) -> Array:
    return jax.vmap(draw)(context.keys(len(x)), x)

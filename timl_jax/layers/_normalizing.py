"""Normalisation layers."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax.layers._contract import Arrays, BuiltIn, Context, image_size, per_channel
from timl_jax.ops.batch_norm import Population, batch_norm, moments
from timl_jax.ops.fusion import stored
from timl_jax.ops.layout import NHWC
from timl_jax.ops.lrn import Neighbours, normalize


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(BuiltIn):
    """Batch normalisation, over the real examples on all devices.

    Its state is the running `mean` and unbiased `variance`, of which each step keeps the share `momentum`.
    If `affine`, its parameters are `scale` and `bias`.
    """

    eps: float = 1e-5
    momentum: float = 0.9
    affine: bool = True

    def output_shape(self, shape: Shape) -> Shape:
        _checks.within("eps", self.eps, 0)
        _checks.within("momentum", self.momentum, 0, 1)
        return shape

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        params = Scale().init(key, *shapes)[0] if self.affine else {}
        return params, {"mean": jnp.zeros(shapes[0][0], jnp.float32), "variance": jnp.ones(shapes[0][0], jnp.float32)}

    def forward(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, mean, variance = inputs[0], state["mean"], state["variance"]
        if context.train:
            x = stored(x)
            wide, population = _checks.widened(x), Population(x.ndim - 1, 0, context.axis_name)
            mean, variance = moments(wide, context.mask, population)
            count = population.size(wide, context.mask)
            batch = lax.stop_gradient({"mean": mean, "variance": variance * count / jnp.maximum(count - 1, 1)})
            state = {
                name: (self.momentum * old + (1 - self.momentum) * batch[name]).astype(old.dtype)
                for name, old in state.items()
            }
        invstd = lax.rsqrt(_checks.widened(variance) + self.eps)
        return batch_norm(x, mean, stored(invstd), params.get("scale"), params.get("bias"), channel_axis=-1), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale(BuiltIn):
    """Multiply each channel by its parameter `scale`, and add its `bias`."""

    bias: bool = True

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        biases = {"bias": jnp.zeros(shapes[0][0], jnp.float32)} if self.bias else {}
        return {"scale": jnp.ones(shapes[0][0], jnp.float32)} | biases, {}

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        y = inputs[0] * per_channel(params["scale"], inputs[0])
        return y + per_channel(params["bias"], y) if self.bias else y


@dataclasses.dataclass(frozen=True)
class LRN(BuiltIn):
    """Local response normalisation, as `lrn`."""

    size: int = 5
    _: dataclasses.KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    within_channel: bool = False

    def output_shape(self, shape: Shape) -> Shape:
        image_size(shape)
        _checks.integer("size", self.size)
        return shape

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        neighbours = Neighbours.of(self.size, self.within_channel, NHWC)
        return normalize(inputs[0], neighbours, self.alpha, self.beta, self.k).output

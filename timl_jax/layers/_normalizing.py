"""Normalisation layers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._windows import MAX_PADDING
from timl_jax.layers._contract import Arrays, Context, Layer, Unary, image_size, only, per_channel
from timl_jax.ops.finish import finish, finish_by_batch
from timl_jax.ops.layout import NHWC
from timl_jax.ops.lrn import Neighbours, normalized
from timl_jax.ops.moments import Population


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer, layout="NHWC"):
    """Batch normalisation, over the real examples on all devices.

    Its state is the running `mean` and unbiased `variance`, of which each step keeps the share `momentum`.
    If `affine`, its parameters are `scale` and `bias`.
    """

    eps: float = 1e-5
    momentum: float = 0.9
    affine: bool = True

    def shape(self, *shapes: Shape) -> Shape:
        _checks.within("eps", self.eps, 0)
        _checks.within("momentum", self.momentum, 0, 1)
        return only(shapes)

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        params = Scale().init(key, *shapes)[0] if self.affine else {}
        return params, {"mean": jnp.zeros(shapes[0][0], jnp.float32), "variance": jnp.ones(shapes[0][0], jnp.float32)}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return normalize(self, params, state, context, inputs[0])


def normalize(
    layer: BatchNorm, params: Arrays, state: Arrays, context: Context, x: Array, shift: Any = 0, **steps: Any
) -> tuple[Array, Arrays]:
    """Normalise `x + shift`, which has one value a channel, and take any later `steps` of `finish` in the same pass."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    scale = params["scale"].astype(wide) if layer.affine else jnp.ones(x.shape[-1], wide)
    offset = params["bias"].astype(wide) if layer.affine else jnp.zeros(x.shape[-1], wide)
    if not context.train:
        gain = scale * lax.rsqrt(_checks.widened(state["variance"]) + layer.eps)
        return finish(
            x, mean=state["mean"].astype(wide) - shift, gain=gain, offset=offset, in_place=True, **steps
        ), state
    mask = None if context.mask is None else jnp.asarray(context.mask, bool)
    y, mean, variance = finish_by_batch(
        x, scale, offset, eps=layer.eps, mask=mask, axis_name=context.axis_name, **steps
    )
    count = Population(x.ndim - 1, context.axis_name).size(x, mask)
    batch = lax.stop_gradient({"mean": mean + shift, "variance": variance * count / jnp.maximum(count - 1, 1)})
    kept = layer.momentum
    return y, {name: (kept * old + (1 - kept) * batch[name]).astype(old.dtype) for name, old in state.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale(Unary, layout="NHWC"):
    """Multiply each channel by its parameter `scale`, and add its `bias`."""

    bias: bool = True

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        biases = {"bias": jnp.zeros(shapes[0][0], jnp.float32)} if self.bias else {}
        return {"scale": jnp.ones(shapes[0][0], jnp.float32)} | biases, {}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        y = inputs[0] * per_channel(params["scale"], inputs[0])
        return y + per_channel(params["bias"], y) if self.bias else y, state


@dataclasses.dataclass(frozen=True)
class LRN(Layer, layout="NHWC"):
    """Local response normalisation, as `lrn`."""

    size: int = 5
    _: dataclasses.KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    within_channel: bool = False

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        image_size(shape)
        _checks.within("size", _checks.integer("size", self.size), 1, MAX_PADDING)
        return shape

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        neighbours = Neighbours.of(self.size, self.within_channel, NHWC)
        return normalized(inputs[0], neighbours, self.alpha, self.beta, self.k), state

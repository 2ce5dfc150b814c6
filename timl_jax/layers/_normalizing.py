"""Normalisation layers."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax._windows import MAX_PADDING, Windows
from timl_jax.layers._contract import Arrays, Context, Layer, Unary, image_size, only, per_channel
from timl_jax.layers._onnx_graph import OnnxGraph, mean_pool_node
from timl_jax.ops import NHWC, Neighbours, Population, finish, finish_by_batch, group_norm, layer_norm, lrn_over


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer, layout="NHWC"):
    """Batch normalisation, over the real examples on all devices.

    Its state is the running `mean` and unbiased `variance`, of which each step keeps the share `momentum`.
    If `affine`, its parameters are `scale` and `bias`.

    >>> layer = L.BatchNorm(momentum=0.5)
    >>> y, state = layer.apply(*layer.init(jax.random.key(0), (1,)), L.Context(train=True), jnp.array([[1.0], [7.0]]))
    >>> print(np.ravel(y).round(3), state["mean"])
    [-1.  1.] [2.]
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

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        terms = *_scale_and_bias(params, len(state["mean"])), state["mean"], state["variance"]
        return graph.op("BatchNormalization", inputs[0], *terms, epsilon=float(self.eps))


def _scale_and_bias(params: Arrays, channels: int) -> tuple[jax.Array, jax.Array]:
    return params.get("scale", np.ones(channels, np.float32)), params.get("bias", np.zeros(channels, np.float32))


def normalize(
    layer: BatchNorm, params: Arrays, state: Arrays, context: Context, x: Array, shift: ArrayLike = 0, **steps: Any
) -> tuple[Array, Arrays]:
    """Normalise `x + shift`, which has one value a channel, and take any later `steps` of `finish` in the same pass."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    scale, offset = (jnp.asarray(each, wide) for each in _scale_and_bias(params, x.shape[-1]))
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
    """Multiply each channel by its parameter `scale`, which is `start` at first, and add its `bias`.

    >>> layer = L.Scale(start=3.0)
    >>> layer.apply(*layer.init(jax.random.key(0), (2,)), L.Context(), jnp.array([[-1.0, 2.0]]))[0]
    Array([[-3.,  6.]], dtype=float32)
    """

    bias: bool = True
    start: float = 1.0

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        biases = {"bias": jnp.zeros(shapes[0][0], jnp.float32)} if self.bias else {}
        return {"scale": jnp.full(shapes[0][0], self.start, jnp.float32)} | biases, {}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        y = inputs[0] * per_channel(params["scale"], inputs[0])
        return y + per_channel(params["bias"], y) if self.bias else y, state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        y = graph.op("Mul", inputs[0], graph.per_channel(params["scale"]))
        return graph.op("Add", y, graph.per_channel(params["bias"])) if self.bias else y


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ExampleNorm(Layer):
    eps: float = 1e-5
    affine: bool = True

    def shape(self, *shapes: Shape) -> Shape:
        _checks.within("eps", self.eps, 0)
        return only(shapes)

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return Scale().init(key, *shapes) if self.affine else ({}, {})


@dataclasses.dataclass(frozen=True)
class GroupNorm(_ExampleNorm, layout="NHWC"):
    """Normalise each of `groups` groups of channels of each example. If `affine`, it has a `scale` and a `bias`.

    >>> y, _ = L.GroupNorm(2, affine=False).apply({}, {}, L.Context(), jnp.array([[0.0, 4.0, 10.0, 30.0]]))
    >>> print(np.asarray(y).round(3))
    [[-1.  1. -1.  1.]]
    """

    groups: int

    def shape(self, *shapes: Shape) -> Shape:
        if only(shapes)[0] % _checks.integer("groups", self.groups):
            raise ArgumentError(f"groups={self.groups} must divide its {shapes[0][0]} channels")
        return super().shape(*shapes)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return group_norm(inputs[0], *_scale_and_bias(params, inputs[0].shape[-1]), self.groups, self.eps), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        shape, options = graph.shapes[0], {"epsilon": float(self.eps)}
        if self.groups == shape[0] and len(shape) > 1:
            return graph.op("InstanceNormalization", inputs[0], *_scale_and_bias(params, shape[0]), **options)
        grouped = graph.reshape(inputs[0], [self.groups, math.prod(shape) // self.groups])
        y = graph.reshape(
            graph.op("InstanceNormalization", grouped, *_scale_and_bias({}, self.groups), **options), shape
        )
        return Scale().to_onnx(params, state, graph, y) if self.affine else y


@dataclasses.dataclass(frozen=True)
class LayerNorm(_ExampleNorm, layout="NHWC"):
    """Normalise the channels of each pixel, as in ConvNeXt. If `affine`, it has a `scale` and a `bias`.

    >>> y, _ = L.LayerNorm(affine=False).apply({}, {}, L.Context(), jnp.array([[-1.0, 2.0]]))
    >>> print(np.asarray(y).round(3))
    [[-1.  1.]]
    """

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return layer_norm(inputs[0], *_scale_and_bias(params, inputs[0].shape[-1]), self.eps), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        op, rank = graph.op, len(graph.shapes[0]) + 1
        scale, bias = _scale_and_bias(params, graph.shapes[0][0])
        # Runtimes know this pattern only along the last axis.
        x = op("Transpose", inputs[0], perm=[0, *range(2, rank), 1]) if rank > 2 else inputs[0]
        if graph.opset >= 17:
            y = op("LayerNormalization", x, scale, bias, axis=-1, epsilon=float(self.eps))
        else:
            centred = op("Sub", x, graph.reduce("ReduceMean", x, [-1]))
            variance = graph.reduce("ReduceMean", op("Pow", centred, 2), [-1])
            y = op("Add", op("Mul", op("Div", centred, op("Sqrt", op("Add", variance, self.eps))), scale), bias)
        return op("Transpose", y, perm=[0, rank - 1, *range(1, rank - 1)]) if rank > 2 else y


@dataclasses.dataclass(frozen=True)
class LRN(Layer, layout="NHWC"):
    """Local response normalisation, as `lrn`.

    >>> L.LRN(1, alpha=1.0, beta=0.5, k=7.0).apply({}, {}, L.Context(), jnp.full((1, 1, 1, 1), 3.0))[0]
    Array([[[[0.75]]]], dtype=float32)
    """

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
        return lrn_over(inputs[0], neighbours, self.alpha, self.beta, self.k), state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        op, x, shape, size = graph.op, inputs[0], graph.shapes[0], self.size
        if size % 2 and not self.within_channel and min(self.alpha, self.beta) > 0:
            return op("LRN", x, size=size, alpha=float(self.alpha), beta=float(self.beta), bias=float(self.k))
        # ONNX has no LRN within a channel, and ONNX Runtime none of even size; both are a pooling of squares.
        sides, squares = ((size - 1) // 2, size // 2), op("Mul", x, x)
        if self.within_channel:
            windows = Windows.over(shape[1:], size, padding=(sides, sides))
        else:
            planes = (1, shape[0], math.prod(shape[1:]))
            windows, squares = Windows.over(planes[1:], (size, 1), padding=(sides, 0)), graph.reshape(squares, planes)
        mean = mean_pool_node(graph, squares, windows, count_padding=True)
        mean = mean if self.within_channel else graph.reshape(mean, shape)
        return op("Mul", x, op("Pow", op("Add", op("Mul", mean, self.alpha), self.k), -self.beta))

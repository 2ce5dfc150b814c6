"""The layers that multiply by weights."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from timl_jax import _checks, init
from timl_jax._checks import IntOrPair, Shape
from timl_jax._errors import ArgumentError
from timl_jax.init import Initializer
from timl_jax.layers._contract import Arrays, BuiltIn, Context, image_size, per_channel
from timl_jax.ops.conv.primitive import convolve
from timl_jax.ops.conv.problem import Problem
from timl_jax.ops.fusion import stored
from timl_jax.ops.windows import Padding, Windows

_HE, _XAVIER, _ZERO = init.he(), init.xavier(), init.constant()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Weighted(BuiltIn):
    bias: bool = True
    weight_init: Initializer = _HE
    bias_init: Initializer = _ZERO

    def _draw(self, key: PRNGKeyArray, weight_shape: Shape, outputs: int) -> tuple[Arrays, Arrays]:
        weight_key, bias_key = jax.random.split(key)
        biases = {"bias": self.bias_init(bias_key, (outputs,))} if self.bias else {}
        return {"weight": self.weight_init(weight_key, weight_shape)} | biases, {}

    def _biased(self, params: Arrays, y: Array) -> Array:
        return y + per_channel(params["bias"], y) if self.bias else y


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


@dataclasses.dataclass(frozen=True)
class Conv(_Convolution):
    """A convolution with `filters` outputs, as `conv2d`. Its parameters are `weight` (OIHW) and `bias`."""

    def problem(self, shape: Shape) -> Problem:
        windows = Windows.over(image_size(shape), self.window, self.stride, self.padding, self.dilation)
        self._check_groups(shape)
        return Problem(windows, shape[0], self.filters, self.groups)

    def output_shape(self, shape: Shape) -> Shape:
        return self.problem(shape).shapes["y"]

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        x, weight = inputs[0], params["weight"].astype(inputs[0].dtype)
        problem = self.problem(x.shape[:-1])
        return self._biased(params, convolve(x, weight, result="y", problem=problem, method=context.conv_method))


@dataclasses.dataclass(frozen=True)
class ConvTranspose(_Convolution):
    """A transposed convolution, as `conv2d_transpose`. Its `weight` is (in, out / groups, rows, cols)."""

    output_padding: IntOrPair = dataclasses.field(default=0, kw_only=True)

    def problem(self, shape: Shape) -> Problem:
        options = self.window, self.stride, self.padding, self.dilation, self.output_padding
        windows = Windows.producing(_checks.pair("the image size", image_size(shape)), *options)
        self._check_groups(shape)
        return Problem(windows, self.filters, shape[0], self.groups)

    def output_shape(self, shape: Shape) -> Shape:
        return self.problem(shape).shapes["x"]

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        y, weight = inputs[0], params["weight"].astype(inputs[0].dtype)
        problem = self.problem(y.shape[:-1])
        return self._biased(params, convolve(weight, y, result="x", problem=problem, method=context.conv_method))


@dataclasses.dataclass(frozen=True)
class Dense(_Weighted):
    """A fully connected layer. Its parameters are `weight` (features, inputs) and `bias`.

    It flattens each example in CHW order, from `axis` on.
    """

    features: int
    _: dataclasses.KW_ONLY
    axis: int = 0
    weight_init: Initializer = _XAVIER

    def output_shape(self, shape: Shape) -> Shape:
        if _checks.integer("axis", self.axis, 0) >= len(shape):
            raise ArgumentError(f"axis {self.axis} is not an axis of its input {shape}")
        return (*shape[: self.axis], _checks.integer("features", self.features))

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        return self._draw(key, (self.features, math.prod(shapes[0][self.axis :])), self.features)

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        x = jax.lax.collapse(inputs[0], self.axis, inputs[0].ndim - 1)
        y = _product(params["weight"].astype(x.dtype), stored(jnp.moveaxis(x, self.axis, 0)))
        return jnp.moveaxis(self._biased(params, y), 0, self.axis)

    def multiply_adds(self, *shapes: Shape) -> int:
        return self.features * math.prod(shapes[0])


@jax.custom_jvp
def _product(weight: Array, x: Array) -> Array:
    return jnp.tensordot(weight, x, 1, precision="highest")


@_product.defjvp
def _product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (weight, x), (weight_tangent, x_tangent) = primals, tangents
    # Written with the features last, the gradient in x transposes the batch and not the far larger weights.
    last = jnp.tensordot(stored(jnp.moveaxis(x_tangent, 0, -1)), weight, (-1, 1), precision="highest")
    return _product(weight, x), jnp.tensordot(weight_tangent, x, 1, precision="highest") + jnp.moveaxis(
        stored(last), -1, 0
    )

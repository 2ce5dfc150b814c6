"""Layers that rearrange values."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers._contract import Arrays, BuiltIn, Context, image_size
from timl_jax.ops.layout import channels_first, channels_last


@dataclasses.dataclass(frozen=True)
class Flatten(BuiltIn):
    """Each example as a vector, in CHW order."""

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return lax.collapse(channels_first(inputs[0]), 1)


@dataclasses.dataclass(frozen=True)
class Reshape(BuiltIn):
    """Each example in the shape `to`, in CHW order."""

    to: Sequence[int]

    def output_shape(self, shape: Shape) -> Shape:
        if math.prod(_checks.integer("a size", size) for size in self.to) != math.prod(shape):
            raise ArgumentError(f"its input {shape} does not fill the shape {self.to}")
        return tuple(self.to)

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return channels_last(channels_first(inputs[0]).reshape(len(inputs[0]), *self.to))


@dataclasses.dataclass(frozen=True)
class Upsample(BuiltIn):
    """Each pixel repeated `factor` times down and across."""

    factor: IntOrPair = 2

    def output_shape(self, shape: Shape) -> Shape:
        (height, width), (down, across) = image_size(shape), _checks.pair("factor", self.factor)
        return shape[0], height * down, width * across

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        down, across = _checks.pair("factor", self.factor)
        return jnp.repeat(jnp.repeat(inputs[0], across, 2), down, 1)

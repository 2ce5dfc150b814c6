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
from timl_jax.layers._contract import Arrays, Context, Layer, image_size, only
from timl_jax.ops.layout import channels_first, channels_last


@dataclasses.dataclass(frozen=True)
class Flatten(Layer, layout="NHWC"):
    """Each example as a vector, in CHW order."""

    def shape(self, *shapes: Shape) -> Shape:
        return (math.prod(only(shapes)),)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return lax.collapse(channels_first(inputs[0]), 1), state


@dataclasses.dataclass(frozen=True)
class Reshape(Layer, layout="NHWC"):
    """Each example in the shape `to`, in CHW order."""

    to: Sequence[int]

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        if math.prod(_checks.integer("a size", size) for size in self.to) != math.prod(shape):
            raise ArgumentError(f"its input {shape} does not fill the shape {self.to}")
        return tuple(self.to)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return channels_last(channels_first(inputs[0]).reshape(len(inputs[0]), *self.to)), state


@dataclasses.dataclass(frozen=True)
class Upsample(Layer, layout="NHWC"):
    """Each pixel repeated `factor` times down and across."""

    factor: IntOrPair = 2

    def shape(self, *shapes: Shape) -> Shape:
        shape = only(shapes)
        (height, width), (down, across) = image_size(shape), _checks.pair("factor", self.factor)
        return shape[0], height * down, width * across

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        down, across = _checks.pair("factor", self.factor)
        return jnp.repeat(jnp.repeat(inputs[0], across, 2), down, 1), state

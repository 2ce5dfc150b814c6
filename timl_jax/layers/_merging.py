"""Layers that join several inputs."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers._contract import Arrays, Context, Layer


class _Elementwise(Layer):
    def shape(self, *shapes: Shape) -> Shape:
        if len(shapes) < 2 or len(set(shapes)) > 1:
            raise ArgumentError(f"it takes two or more inputs of one shape, got {list(shapes)}")
        return shapes[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Add(_Elementwise, layout="NHWC"):
    """The sum of its inputs, each times its coefficient if any are given."""

    coefficients: Sequence[float] = ()

    def shape(self, *shapes: Shape) -> Shape:
        if len(self.coefficients) not in (0, len(shapes)):
            raise ArgumentError(f"it has {len(self.coefficients)} coefficients for {len(shapes)} inputs")
        return super().shape(*shapes)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return functools.reduce(
            jnp.add, map(jnp.multiply, self.coefficients, inputs) if self.coefficients else inputs
        ), state


@dataclasses.dataclass(frozen=True)
class Multiply(_Elementwise, layout="NHWC"):
    """The product of its inputs."""

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return functools.reduce(jnp.multiply, inputs), state


@dataclasses.dataclass(frozen=True)
class Maximum(_Elementwise, layout="NHWC"):
    """The largest of its inputs."""

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return functools.reduce(jnp.maximum, inputs), state


@dataclasses.dataclass(frozen=True)
class Concat(Layer, layout="NHWC"):
    """The channels of its inputs, one after another."""

    def shape(self, *shapes: Shape) -> Shape:
        if len({shape[1:] for shape in shapes}) > 1:
            raise ArgumentError(f"its inputs may differ only in their channels, got {list(shapes)}")
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return jnp.concatenate(inputs, -1), state

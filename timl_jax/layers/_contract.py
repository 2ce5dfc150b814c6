"""The contract that every layer keeps, built in or not."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.ops.layout import along, channels_first, channels_last

Arrays = dict[str, Any]

REGISTRY: dict[str, type["Layer"]] = {}


@dataclasses.dataclass(frozen=True)
class Context:
    """What a layer may know about the call that runs it.

    Attributes:
        train: whether to train. It is false for a frozen layer.
        seed: the layer's key, the same on every device. Draw from `keys`.
        mask: which examples are real and not padding, or None if all are.
        axis_name: the device axis that the batch is split over, or None.
        dtype: the dtype to compute in. The inputs have it already.
        conv_method: the net's convolution method.
    """

    train: bool = False
    seed: PRNGKeyArray | None = None
    mask: Bool[Array, "batch"] | None = None
    axis_name: Hashable | None = None
    dtype: DTypeLike = jnp.float32
    conv_method: str = "auto"

    def keys(self, examples: int) -> PRNGKeyArray:
        """Give one random key an example. They do not depend on how the batch is split between devices."""
        if self.seed is None:
            raise ArgumentError("it draws random numbers in training; pass key= to apply")
        first = 0 if self.axis_name is None else lax.axis_index(self.axis_name) * examples
        return jax.vmap(jax.random.fold_in, (None, 0))(self.seed, first + jnp.arange(examples))


@dataclasses.dataclass(frozen=True)
class Layer:
    """The base of all layers. A subclass is a frozen dataclass whose fields are numbers, strings or tuples.

    Defining a subclass registers it, so that a saved net can name it. Only `apply` must be written.

    Attributes:
        name: the layer's key in `params`, `state` and `inputs`. By default its type and a number: "conv1".
        inputs: the names of the earlier layers that it reads, or "input". By default the layer before it.
    """

    name: str = dataclasses.field(default="", kw_only=True)
    inputs: str | Sequence[str] = dataclasses.field(default=(), kw_only=True)

    def __init_subclass__(cls) -> None:
        REGISTRY[cls.type_name()] = cls

    @classmethod
    def type_name(cls) -> str:
        """Give the class's name in saved files. The prefix keeps users' names apart from built-in ones."""
        return cls.__name__ if cls.__module__.startswith(__package__) else f"user.{cls.__name__}"

    def shape(self, *shapes: Shape) -> Shape:
        """Give one example's output shape from its input shapes, or raise if they do not fit."""
        return shapes[0]

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        """Give the parameters, which are trained, and the state, which `apply` updates: two dicts of arrays."""
        return {}, {}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        """Give the output and the new state. Inputs and output have the batch first: NCHW."""
        raise ArgumentError(f"{type(self).__name__} must define apply")

    def multiply_adds(self, *shapes: Shape) -> int:
        """Count one example's multiply-adds with weights, for `Net.summary`."""
        return 0


class BuiltIn(Layer):
    """A layer that computes with the channels last, so that a net moves that axis only at its edges."""

    def forward(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        """Do the work of `apply`, with the channels last."""
        return self.compute(params, context, *inputs), state

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        """Give the output of a layer that has no state."""
        raise NotImplementedError

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        output, state = self.forward(params, state, context, *map(channels_last, inputs))
        return channels_first(output), state

    def shape(self, *shapes: Shape) -> Shape:
        if len(shapes) != 1:
            raise ArgumentError(f"it takes one input, got {len(shapes)}; join them with Add or Concat")
        return self.output_shape(shapes[0])

    def output_shape(self, shape: Shape) -> Shape:
        """Do the work of `shape` for a layer with one input."""
        return shape


def image_size(shape: Shape) -> Shape:
    """Return the (height, width) of a layer's input, which must be an image."""
    if len(shape) != 3:
        raise ArgumentError(f"it takes images (channels, height, width), but its input is {shape}")
    return shape[1:]


def example_shape(x: Array) -> Shape:
    """Give the shape that a net lists for a channels-last batch."""
    return (x.shape[-1], *x.shape[1:-1])


def per_channel(values: Array, x: Array) -> Array:
    """Fit one value a channel to a channels-last array."""
    return along(values.astype(x.dtype), x.ndim - 1, x.ndim)

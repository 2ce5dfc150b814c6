"""The contract that every layer keeps, built in or not."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.ops import Layout, along, channels_first, channels_last

Arrays = dict[str, Any]

# Every class of each type name, the oldest first.
REGISTRY: dict[str, list[type[Layer]]] = {}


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
        layout: where the inputs have their channels. Inside `apply`, it is what the layer's class declares.

    >>> L.Context(train=True, seed=jax.random.key(0)).keys(4).shape
    (4,)
    """

    train: bool = False
    seed: PRNGKeyArray | None = None
    mask: Bool[Array, "batch"] | None = None
    axis_name: Hashable | None = None
    dtype: DTypeLike = jnp.float32
    conv_method: str = "auto"
    layout: Layout = "NCHW"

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
    It sees NCHW, unless the class that defines it says `class Mine(Layer, layout="NHWC")`. A net keeps the channels
    last, so that saves two transposes. Shapes always have the channels first.

    Attributes:
        name: the layer's key in `params`, `state` and `inputs`. By default its type and a number: "conv1".
        inputs: the names of the earlier layers that it reads, or "input". By default the layer before it.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class Times(L.Layer):
    ...     factor: float
    ...
    ...     def apply(self, params, state, context, x):
    ...         return self.factor * x, state
    >>> net = timl.Net((1, 1, 2), [Times(3.0)])
    >>> net.apply(*net.init(jax.random.key(0)), jnp.ones((1, 1, 1, 2)))[0]
    Array([[[[3., 3.]]]], dtype=float32)
    """

    name: str = dataclasses.field(default="", kw_only=True)
    inputs: str | Sequence[str] = dataclasses.field(default=(), kw_only=True)

    def __init_subclass__(cls, layout: Layout = "NCHW") -> None:
        _checks.choice("layout", layout, ("NCHW", "NHWC"))
        REGISTRY.setdefault(cls.type_name(), []).append(cls)
        if layout == "NHWC":
            cls.apply = _with_channels_last(cls.apply)  # type: ignore[method-assign]

    @classmethod
    def type_name(cls) -> str:
        """Give the class's name in saved files. The prefix keeps users' names apart from built-in ones."""
        return cls.__name__ if cls.__module__.startswith("timl_jax.layers.") else f"user.{cls.__name__}"

    def shape(self, *shapes: Shape) -> Shape:
        """Give one example's output shape from its input shapes, or raise if they do not fit."""
        return shapes[0]

    def init(self, key: PRNGKeyArray, *shapes: Shape) -> tuple[Arrays, Arrays]:
        """Give the parameters, which are trained, and the state, which `apply` updates: two dicts of arrays."""
        return {}, {}

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        """Give the output and the new state. Inputs and output have the batch first, in `context.layout`."""
        raise ArgumentError(f"{type(self).__name__} must define apply")

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        """Add the nodes that compute what `apply` does at test, and give the output's name. Weights are NumPy's."""
        raise ArgumentError("it has no ONNX form; give its class a to_onnx method")

    def multiply_adds(self, *shapes: Shape) -> int:
        """Count one example's multiply-adds with weights, for `Net.summary`."""
        return 0


def layout_of(layer: Layer) -> Layout:
    """Give the layout that a layer's `apply` is written for."""
    return getattr(layer.apply, "layout", "NCHW")


def _with_channels_last(apply: Callable[..., tuple[Array, Arrays]]) -> Callable[..., tuple[Array, Arrays]]:
    """Mark an `apply` that is written for NHWC, and let a caller that has NCHW use it too."""

    @functools.wraps(apply)
    def call(self: Layer, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        if context.layout == "NHWC":
            return apply(self, params, state, context, *inputs)
        y, state = apply(self, params, state, dataclasses.replace(context, layout="NHWC"), *map(channels_last, inputs))
        return channels_first(y), state

    vars(call).update(layout="NHWC")
    return call


def only(shapes: Sequence[Shape]) -> Shape:
    """Return the shape of a layer's one input."""
    if len(shapes) != 1:
        raise ArgumentError(f"it takes one input, got {len(shapes)}; join them with Add or Concat")
    return shapes[0]


class Unary(Layer):
    """A layer with one input, whose shape its output has."""

    def shape(self, *shapes: Shape) -> Shape:
        return only(shapes)


def image_size(shape: Shape) -> Shape:
    """Return the (height, width) of a layer's input, which must be an image."""
    if len(shape) != 3:
        raise ArgumentError(f"it takes images (channels, height, width), but its input is {shape}")
    return shape[1:]


def checked_axis(axis: int, shape: Shape) -> int:
    """Return an axis of one example."""
    if _checks.integer("axis", axis, 0) >= len(shape):
        raise ArgumentError(f"axis {axis} is not an axis of its input {shape}")
    return axis


def array_axis(axis: int, x: Array) -> int:
    """Give the place of an example's axis in a channels-last batch."""
    return axis or x.ndim - 1


def example_shape(x: Array) -> Shape:
    """Give the shape that a net lists for a channels-last batch."""
    return (*x.shape[1:][-1:], *x.shape[1:-1])


def per_channel(values: Array, x: Array) -> Array:
    """Fit one value a channel to a channels-last array."""
    return along(values.astype(x.dtype), x.ndim - 1, x.ndim)

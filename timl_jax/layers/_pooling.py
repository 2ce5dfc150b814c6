"""Pooling layers."""

import dataclasses

from jaxtyping import Array

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Shape
from timl_jax.layers._contract import Arrays, BuiltIn, Context, example_shape, image_size
from timl_jax.ops.layout import NHWC
from timl_jax.ops.pooling import window_maxima, window_means
from timl_jax.ops.windows import Padding, Windows


@dataclasses.dataclass(frozen=True)
class _Pool(BuiltIn):
    window: IntOrPair
    _: dataclasses.KW_ONLY
    stride: IntOrPair | None = None
    padding: Padding = 0
    ceil_mode: bool = True

    def windows(self, shape: Shape) -> Windows:
        """Place the windows on an input of `shape`."""
        return Windows.pooling(image_size(shape), self.window, self.stride, self.padding, self.ceil_mode)

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self.windows(shape).out)


@dataclasses.dataclass(frozen=True)
class MaxPool(_Pool):
    """The maximum of each window, as `max_pool`."""

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return window_maxima(inputs[0], self.windows(example_shape(inputs[0])), NHWC)


@dataclasses.dataclass(frozen=True)
class MeanPool(_Pool):
    """The mean of each window, as `mean_pool`."""

    count_padding: bool = dataclasses.field(default=True, kw_only=True)

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return window_means(inputs[0], self.windows(example_shape(inputs[0])), NHWC, self.count_padding)


@dataclasses.dataclass(frozen=True)
class GlobalMeanPool(BuiltIn):
    """The mean of each channel: from (channels, height, width) to (channels,)."""

    def output_shape(self, shape: Shape) -> Shape:
        image_size(shape)
        return shape[:1]

    def compute(self, params: Arrays, context: Context, *inputs: Array) -> Array:
        return _checks.widened(inputs[0]).mean((1, 2)).astype(inputs[0].dtype)

"""Pooling layers."""

import dataclasses

from jaxtyping import Array

from timl_jax._checks import IntOrPair, Shape
from timl_jax._windows import Padding, Windows
from timl_jax.kernels import Pool
from timl_jax.layers._contract import Arrays, Context, Layer, example_shape, image_size, only
from timl_jax.layers._onnx_graph import OnnxGraph, geometry, mean_pool_node
from timl_jax.ops import image_means, pooled


@dataclasses.dataclass(frozen=True)
class _Pool(Layer, layout="NHWC"):
    window: IntOrPair
    _: dataclasses.KW_ONLY
    stride: IntOrPair | None = None
    padding: Padding = 0
    ceil_mode: bool = True

    def windows(self, shape: Shape) -> Windows:
        """Place the windows on an input of `shape`."""
        return Windows.pooling(image_size(shape), self.window, self.stride, self.padding, self.ceil_mode)

    def pool(self, shape: Shape) -> Pool:
        """Describe the pooling of an input of `shape`."""
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        return (only(shapes)[0], *self.windows(shapes[0]).out)

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        return pooled(inputs[0], self.pool(example_shape(inputs[0])), "NHWC"), state


@dataclasses.dataclass(frozen=True)
class MaxPool(_Pool):
    """The maximum of each window, as `max_pool`.

    >>> L.MaxPool(2).apply({}, {}, L.Context(), jnp.arange(6.0).reshape(1, 1, 2, 3))[0]
    Array([[[[4., 5.]]]], dtype=float32)
    """

    def pool(self, shape: Shape) -> Pool:
        return Pool("max", self.windows(shape))

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return graph.op("MaxPool", inputs[0], **geometry(self.windows(graph.shapes[0])))


@dataclasses.dataclass(frozen=True)
class MeanPool(_Pool):
    """The mean of each window, as `mean_pool`.

    >>> L.MeanPool(2).apply({}, {}, L.Context(), jnp.arange(4.0).reshape(1, 1, 2, 2))[0]
    Array([[[[1.5]]]], dtype=float32)
    """

    count_padding: bool = dataclasses.field(default=True, kw_only=True)

    def pool(self, shape: Shape) -> Pool:
        return Pool("mean", self.windows(shape), self.count_padding)

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        return mean_pool_node(graph, inputs[0], self.windows(graph.shapes[0]), self.count_padding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GlobalMeanPool(Layer, layout="NHWC"):
    """The mean of each channel: from (channels, height, width) to (channels,), or with `keepdims` (channels, 1, 1).

    >>> L.GlobalMeanPool().apply({}, {}, L.Context(), jnp.arange(8.0).reshape(1, 2, 2, 2))[0]
    Array([[1.5, 5.5]], dtype=float32)
    """

    keepdims: bool = False

    def shape(self, *shapes: Shape) -> Shape:
        image_size(shape := only(shapes))
        return (shape[0], 1, 1) if self.keepdims else shape[:1]

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        means = image_means(inputs[0])
        return means[:, None, None] if self.keepdims else means, state

    def to_onnx(self, params: Arrays, state: Arrays, graph: OnnxGraph, *inputs: str) -> str:
        y = graph.op("GlobalAveragePool", inputs[0])
        return y if self.keepdims else graph.op("Flatten", y)

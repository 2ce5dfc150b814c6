"""What a layer writes its ONNX form with."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from timl_jax._checks import Shape
from timl_jax._windows import Windows


@dataclasses.dataclass(frozen=True)
class OnnxGraph:
    """The graph that is being written, as one layer sees it. Its values go by name, and are NCHW.

    Attributes:
        op: `op(type, *inputs, **attributes)` adds a node and gives the name of its output. An input is a name, or a
            number or an array, which becomes a constant. A list or an array of signed integers is int64, one of
            booleans or of int8 keeps its type, and any other, or a Python number, is float32.
        opset: the version of the operators.
        shapes: one example's shape at each of the layer's inputs.

    >>> graph = L.OnnxGraph(lambda kind, *inputs: f"{kind}({', '.join(inputs)})", 13, [(3, 8, 8)])
    >>> L.Relu().to_onnx({}, {}, graph, "x")
    'Relu(x)'
    """

    op: Callable[..., str]
    opset: int
    shapes: Sequence[Shape]

    def per_channel(self, values: np.ndarray) -> np.ndarray:
        """Shape one value a channel so that it broadcasts over the first input."""
        return values.reshape(-1, *[1] * (len(self.shapes[0]) - 1))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        """Reshape each example."""
        return self.op("Reshape", x, [0, *shape])

    def reduce(self, kind: str, x: str, axes: Sequence[int], keepdims: bool = True) -> str:
        """Add a node such as "ReduceMean", whose axes are an input or an attribute according to the opset."""
        if self.opset >= (13 if kind == "ReduceSum" else 18):
            return self.op(kind, x, list(axes), keepdims=int(keepdims))
        return self.op(kind, x, axes=list(axes), keepdims=int(keepdims))

    def over_channels(self, kind: str, x: str) -> str:
        """Add a "Softmax" or a "LogSoftmax" over the channels of a value that has the first input's shape."""
        rank = len(self.shapes[0]) + 1
        if self.opset >= 13 or rank == 2:
            return self.op(kind, x, axis=1)
        # Older ones work on all the axes from `axis` on.
        swap = [0, rank - 1, *range(2, rank - 1), 1]
        return self.op("Transpose", self.op(kind, self.op("Transpose", x, perm=swap), axis=rank - 1), perm=swap)

    def take(self, x: str, places: Sequence[int], axis: int, size: int) -> str:
        """Choose some of the `size` places along an axis, by the plainest node that can."""
        first, step = places[0], places[1] - places[0] if len(places) > 1 else 1
        if step < 1 or not np.array_equal(places, first + step * np.arange(len(places))):
            return self.op("Gather", x, np.array(places, np.int64), axis=axis)
        return x if len(places) == size else self.op("Slice", x, [first], [places[-1] + 1], [axis], [step])


def geometry(windows: Windows) -> dict[str, Any]:
    """Give the windows' attributes. Padding up to the last window stands in for `ceil_mode`."""
    pads = [slide.before for slide in windows] + [max(slide.overhang, slide.after) for slide in windows]
    return {"kernel_shape": windows.window, "strides": [slide.stride for slide in windows], "pads": pads}


def mean_pool_node(graph: OnnxGraph, x: str, windows: Windows, count_padding: bool) -> str:
    """Average each window. Padding that counts is a node of its own, since OpenCV 4 ignores `count_include_pad`."""
    attributes, counted = geometry(windows), [s.before for s in windows] + [s.after for s in windows]
    if count_padding and any(counted):
        x = graph.op("Pad", x, [0, 0, *counted[:2], 0, 0, *counted[2:]])
        attributes["pads"] = np.subtract(attributes["pads"], counted).tolist()
    return graph.op("AveragePool", x, **attributes)

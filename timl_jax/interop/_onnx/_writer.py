"""An ONNX graph as it is written."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from timl_jax._checks import Shape
from timl_jax._extras import require
from timl_jax.layers import OnnxGraph
from timl_jax.layers.internal import Arrays

if TYPE_CHECKING:
    import onnx


class Writer:
    """Nodes and constants, each named after the layer that adds it."""

    def __init__(self, opset: int) -> None:
        self.opset, self.nodes, self._constants = opset, list[Any](), list[Any]()
        self._onnx = require("onnx", "onnx")

    def graph(self, owner: str, shapes: Sequence[Shape], weights: Arrays | None = None) -> OnnxGraph:
        """Give a layer's view. Its weights keep their names, as in PyTorch: `conv1.weight`."""
        names = {id(array): f"{owner}.{part}" for part, array in (weights or {}).items()}
        return OnnxGraph(functools.partial(self._node, owner, names), self.opset, shapes)

    def model(self, inputs: Mapping[str, Shape], outputs: Mapping[str, tuple[str, Shape]]) -> onnx.ModelProto:
        """Finish the graph. Each output is the value that it shows, and one example's shape."""
        helper, versions = self._onnx.helper, [self._onnx.helper.make_opsetid("", self.opset)]

        def port(name: str, shape: Shape) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, self._onnx.TensorProto.FLOAT, ["batch", *shape])

        ends = [helper.make_node("Identity", [x], [name], f"{name}/output") for name, (x, _) in outputs.items()]
        ports = [port(*each) for each in inputs.items()], [port(name, shape) for name, (_, shape) in outputs.items()]
        graph = helper.make_graph([*self.nodes, *ends], "timl-jax", *ports, self._constants)
        oldest = helper.find_min_ir_version_for(versions)
        return helper.make_model(graph, opset_imports=versions, ir_version=oldest, producer_name="timl-jax")

    def _node(self, owner: str, weights: dict[int, str], kind: str, *inputs: object, **attributes: object) -> str:
        name = f"{owner}/{kind}_{len(self.nodes)}"
        names = [
            each if isinstance(each, str) else self._constant(each, weights.pop(id(each), f"{name}/{place}"))
            for place, each in enumerate(inputs)
        ]
        self.nodes.append(self._onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _constant(self, value: object, name: str) -> str:
        array = np.asarray(value)
        if array.dtype not in (np.int8, bool):  # int8 is the type of a quantiser's zero
            array = array.astype(np.int64 if array.dtype.kind == "i" and not isinstance(value, int) else np.float32)
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name

"""Exporting a model to ONNX."""

import json
from typing import Any

import jax
import numpy as np

from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._extras import require
from timl_jax._files import PathLike, replacing
from timl_jax.data._transform import source_pixels
from timl_jax.interop._onnx_layers import EXPORTERS, Op, Site
from timl_jax.model.model import Model
from timl_jax.net.graph import INPUT

_OPSET, _IR_VERSION = 22, 10
MAX_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the graph


def export_onnx(model: Model, path: PathLike) -> None:
    """Write an ONNX file, at opset 22, that gives what `model.predict` gives.

    Its input "input" is raw float32 NCHW pixels of `model.raw_shape`, with any batch size. Each output has its
    head's name. The metadata entry "class_names" is a JSON list.
    """
    onnx = require("onnx", "onnx")
    if not isinstance(model, Model):
        raise DTypeError(f"export_onnx takes a Model and then a path, got {type(model).__name__}")
    net, (params, state) = model.net, jax.device_get(model.weights)
    if 4 * sum(leaf.size for leaf in jax.tree.leaves((params, state))) > MAX_BYTES:
        raise ArgumentError("the weights are past the 2 GiB that one ONNX file can hold")
    graph = _Graph(onnx)
    values = {INPUT: _transform(graph.op, model)}
    for layer in net.layers:
        if type(layer) not in EXPORTERS:
            raise ArgumentError(
                f"layer {layer.name!r} ({type(layer).__name__}) is not built in, so it has no ONNX form"
            )
        weights = params.get(layer.name, {}) | state.get(layer.name, {})
        inputs = [values[source] for source in layer.inputs]
        site = Site(graph.op, inputs, weights, net.input_shapes(layer)[0], net.shapes[layer.name])
        values[layer.name] = EXPORTERS[type(layer)](layer, site)
    for head in net.heads:
        y = values[head]
        if head in model.heads.scores:
            y = graph.op("Softmax", y, axis=1) if model.heads.task.picks_one else graph.op("Sigmoid", y)
        graph.nodes.append(onnx.helper.make_node("Identity", [y], [head]))

    def port(name: str, shape: Any) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    outputs = [port(head, net.shapes[head]) for head in net.heads]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "timl-jax", [port(INPUT, model.raw_shape)], outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="timl-jax",
    )
    if model.class_names is not None:
        onnx.helper.set_model_props(proto, {"class_names": json.dumps(model.class_names)})
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


class _Graph:
    def __init__(self, onnx: Any) -> None:
        self.onnx, self.nodes, self.constants = onnx, list[Any](), list[Any]()

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        output = f"/{kind}:{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"/constant:{len(self.constants)}"
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name


def _transform(op: Op, model: Model) -> str:
    transform, (channels, *size), x = model.transform, model.raw_shape, INPUT
    if transform.bgr:
        x = op("Gather", x, np.arange(channels)[::-1], axis=1)
    for kind, value in (("Sub", transform.mean), ("Mul", transform.scale)):
        if value is not None:
            x = op(kind, x, value[:, None, None] if value.ndim == 1 else value)
    starts, _ = transform.offsets((size[0], size[1]))
    for axis in range(2):
        pixels = source_pixels(starts[axis], model.net.input_shape[1 + axis], size[axis])
        pixels = pixels[::-1] if axis == 1 and transform.mirror == "always" else pixels
        if not np.array_equal(pixels, np.arange(size[axis])):
            x = op("Gather", x, pixels, axis=2 + axis)
    return x

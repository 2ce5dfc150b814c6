"""Exporting a model to ONNX."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._extras import require
from timl_jax._files import PathLike, check_writable, replacing
from timl_jax.data import Dataset
from timl_jax.data.internal import source_pixels
from timl_jax.interop._onnx import _quantize
from timl_jax.interop._onnx._hooks import check_hook
from timl_jax.interop._onnx._metadata import model_metadata
from timl_jax.interop._onnx._writer import Writer
from timl_jax.layers import OnnxGraph, Quantize
from timl_jax.model import Model
from timl_jax.net import INPUT, blaming, is_users

if TYPE_CHECKING:
    import onnx

OPSET = 13
MAX_WEIGHT_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the graph


def export_onnx(
    model: Model,
    path: PathLike,
    *,
    opset: int = OPSET,
    batch_size: int | None = None,
    logits: bool = False,
    int8: Dataset | None = None,
) -> None:
    """Write an ONNX file that gives what `model.predict` gives.

    Its input "input" is raw float32 NCHW pixels of `model.raw_shape`. Each output has its head's name. The metadata
    entry "class_names" is a JSON list.

    Args:
        opset: from 11 to 22. The file has the oldest IR version that goes with it, which for 13 is 7.
        batch_size: a fixed one, which many edge toolchains need. By default it is free.
        logits: whether to give the class scores, and not probabilities.
        int8: images to calibrate on, of which up to 512 are used. The weights and the activations are then 8-bit
            integers, and the input and the outputs stay float32.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.interop.export_onnx(model, "net.onnx", batch_size=1)
    >>> import onnx
    >>> [each.name for each in onnx.load("net.onnx").graph.input]
    ['input']
    """
    if not isinstance(model, Model):
        raise DTypeError(f"export_onnx takes a Model and then a path, got {type(model).__name__}")
    check_writable(path)
    content = serialized(model, opset=opset, batch_size=batch_size, logits=logits, int8=int8)
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def serialized(model: Model, *, opset: int, batch_size: int | None, logits: bool, int8: Dataset | None) -> bytes:
    """Give the bytes that `export_onnx` writes."""
    onnx = require("onnx", "onnx")
    _checks.within("opset", _checks.integer("opset", opset), 11, 22)
    if int8 is not None and opset < 13:
        raise ArgumentError(f"int8 has a scale for each filter, which needs opset 13 or later; got {opset}")
    batch_size = None if batch_size is None else _checks.integer("batch_size", batch_size)
    if 4 * sum(leaf.size for leaf in jax.tree.leaves(model.weights)) > MAX_WEIGHT_BYTES:
        raise ArgumentError("the weights are past the 2 GiB that one ONNX file can hold")
    if int8 is not None and any(isinstance(layer, Quantize) for layer in model.net.layers):
        raise ArgumentError("this model came from an int8 file; make int8 from the model that it was made from")
    images = None if int8 is None else _quantize.calibration_images(model, int8)
    proto, in_float = _graph(model, opset, logits)
    if images is not None:
        proto = _quantize.quantized(proto, model, images, in_float)
    for port in (*proto.graph.input, *proto.graph.output) if batch_size else ():
        port.type.tensor_type.shape.dim[0].dim_value = batch_size
    onnx.helper.set_model_props(proto, model_metadata(model))
    return proto.SerializeToString()


def _graph(model: Model, opset: int, logits: bool) -> tuple[onnx.ModelProto, list[str]]:
    """Give the graph, and the names of the nodes before and after the net's own work."""
    heads, (params, state), writer = model.heads, jax.device_get(model.weights), Writer(opset)
    net = heads.logits if heads.task.has_classes else model.net
    values = {INPUT: _transform(writer.graph(INPUT, [model.raw_shape]), model)}
    first = len(writer.nodes)
    for layer in net.layers:
        own, shapes = (params.get(layer.name, {}), state.get(layer.name, {})), net.input_shapes(layer)
        with blaming(layer):
            if is_users(layer):
                check_hook(layer, *own, shapes, opset)
            graph = writer.graph(layer.name, shapes, own[0] | own[1])
            values[layer.name] = layer.to_onnx(*own, graph, *(values[source] for source in layer.inputs))
    last, outputs = len(writer.nodes), {}
    for head in net.heads:
        y, graph = values[head], writer.graph(head, [net.shapes[head]])
        if logits and head in heads.averaged:
            y = graph.op("Log", y)
        elif not logits and heads.task.has_classes and (head in heads.scores or head in heads.finished):
            y = graph.over_channels("Softmax", y) if heads.task.picks_one else graph.op("Sigmoid", y)
        outputs[head] = y, net.shapes[head]
    around = [node.name for node in (*writer.nodes[:first], *writer.nodes[last:])]
    return writer.model({INPUT: model.raw_shape}, outputs), around


def _transform(graph: OnnxGraph, model: Model) -> str:
    transform, (channels, *size), x = model.transform, model.raw_shape, INPUT
    if transform.bgr:
        x = graph.take(x, range(channels)[::-1], 1, channels)
    for kind, value in (("Sub", transform.mean), ("Mul", transform.scale)):
        if value is not None:
            x = graph.op(kind, x, value.reshape(1, -1, *value.shape[1:] or (1, 1)) if value.ndim else value)
    starts, _ = transform.offsets((size[0], size[1]))
    for axis in range(2):
        pixels = source_pixels(starts[axis], model.net.input_shape[1 + axis], size[axis])
        pixels = np.flip(pixels) if axis == 1 and transform.mirror == "always" else pixels
        x = graph.take(x, pixels.tolist(), 2 + axis, size[axis])
    return x

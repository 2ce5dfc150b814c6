"""ONNX files to import, and ONNX Runtime's opinion of them."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from tests.helpers import normal, onnx_runtime

ZOO = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


def run(path, x):
    """Give a file's outputs by name."""
    options = onnx_runtime().SessionOptions()
    options.log_severity_level = 3
    session = onnx_runtime().InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {session.get_inputs()[0].name: x})
    return {port.name: y for port, y in zip(session.get_outputs(), outputs, strict=True)}


def graph(body, opset=13, shape="N,4,6,8", outputs="y", **constants):
    """Parse nodes from `x` to `y`. A constant is drawn if it is a tuple, which is its shape."""
    ports = ", ".join(f"float[] {name}" for name in outputs.split())
    proto = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> net (float[{shape}] x) => ({ports}) {{ {body} }}'
    )
    for seed, (name, value) in enumerate(constants.items(), 1):
        array = normal(*value, seed=seed) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype("f") if array.dtype == float else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def with_drawn_weights(path):
    """Give a zoo graph, whose weights are constants, with weights that keep its values in range and no last softmax."""
    proto, rng = onnx.load(path), np.random.default_rng(0)
    nodes, known = list(proto.graph.node), {e.name: onnx.numpy_helper.to_array(e) for e in proto.graph.initializer}
    factors = {name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[1::3]}
    multiplied = {node.input[1] for node in nodes if node.op_type == "Mul"}
    factors |= {node.input[0] for node in nodes if node.output[0] in multiplied}
    for node in (node for node in nodes if node.op_type == "ConstantOfShape"):
        shape = known[node.input[0]].tolist()
        fan_in = np.prod(shape) / max(shape[0], shape[-2] * (shape[0] == 1)) if len(shape) > 1 else 3000
        weight = rng.random(shape, "f") - 0.5
        weight = weight / 2 + 1 if node.output[0] in factors else weight * np.float32(np.sqrt(24 / fan_in))
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, node.output[0]))
        proto.graph.node.remove(node)
    if (last := proto.graph.node[-1]).op_type == "Softmax":
        last.CopyFrom(onnx.helper.make_node("Identity", last.input, last.output))
    proto.ir_version = 4
    return proto

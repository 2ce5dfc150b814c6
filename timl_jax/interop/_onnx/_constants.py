"""Folding the nodes that do not depend on the image's values: shape arithmetic, and work on weights."""

import math
from collections.abc import Sequence

import numpy as np

from timl_jax._errors import ArgumentError
from timl_jax._extras import require
from timl_jax.interop._onnx._parsing import MAX_CONSTANT_VALUES, Node, OnnxFile

# These read only their input's shape.
OF_SHAPES = frozenset({"Shape", "Size"})
# The time that each takes is in proportion to its inputs and outputs, but for MatMul.
FOLDED = OF_SHAPES | frozenset(
    """Abs Add And BatchNormalization Cast CastLike Ceil Clip Concat Constant ConstantOfShape Cos CumSum
    DequantizeLinear Div Equal Exp Expand Flatten Floor Gather Greater GreaterOrEqual Identity If Less LessOrEqual
    Log MatMul Max Min Mod Mul Neg Not Or Pad Pow QuantizeLinear Range Reciprocal ReduceL2 ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum Relu Reshape Round ScatterND Sigmoid Sign Sin Slice Softmax Split Sqrt Squeeze
    Sub Tanh Tile Transpose Unsqueeze Where""".split()
)


class ConstantFolder:
    """Computes the constants of one file, up to a limit on them all."""

    def __init__(self, file: OnnxFile) -> None:
        self._file, self._onnx, self._left = file, require("onnx", "onnx"), 2 * MAX_CONSTANT_VALUES

    def fold(self, node: Node) -> Sequence[np.ndarray]:
        """Give a node's outputs."""
        if node.kind in OF_SHAPES:
            sizes = np.array(node.inputs[0].shape, np.int64)
            return [np.array(sizes.prod()) if node.kind == "Size" else sizes[node.get("start") : node.get("end")]]
        if node.kind == "Identity":
            return node.inputs
        if node.kind == "Constant":
            return [self._attribute(node, None)]
        if node.kind == "ConstantOfShape":  # it takes no memory until it is used
            shape = _within(node.array(0).tolist(), MAX_CONSTANT_VALUES)
            return [np.broadcast_to(self._attribute(node, np.float32(0)).reshape(()), shape)]
        given = {name: x for name, x in zip(node.proto.input, node.inputs, strict=True) if name}
        for shape in self._output_shapes(node, given):
            passes = 1 + node.inputs[0].shape[-1] // 16 if node.kind == "MatMul" else 1
            self._left -= passes * math.prod(_within(shape, min(self._left // passes, MAX_CONSTANT_VALUES)))
        self._left -= sum(x.size for x in given.values()) // 4
        if node.kind == "BatchNormalization":
            return [_normalized(node)]
        # ONNX's reference has the quantisers only from opset 19, where they mean the same.
        opset = max(node.opset, 19) if node.kind.endswith("uantizeLinear") else node.opset
        outputs = [self._onnx.ValueInfoProto(name=name) for name in node.proto.output if name]
        graph = self._onnx.helper.make_graph([node.proto], "", [], outputs)
        evaluator = require("onnx.reference", "onnx").ReferenceEvaluator(graph, opsets={"": opset})
        with np.errstate(all="ignore"):
            return [*map(np.asarray, evaluator.run(None, given))]

    def _attribute(self, node: Node, default: object) -> np.ndarray:
        value = next(map(self._onnx.helper.get_attribute_value, node.proto.attribute), default)
        if isinstance(value, self._onnx.TensorProto):
            return self._file.array(value)
        value = np.asarray(value)
        return value.astype(np.float32) if value.dtype == np.float64 else value

    def _output_shapes(self, node: Node, given: dict[str, np.ndarray]) -> list[list[int]]:
        onnx = self._onnx
        types = {
            name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        }
        small = {name: onnx.numpy_helper.from_array(np.array(x)) for name, x in given.items() if x.size <= 1024}
        schema = onnx.defs.get_schema(node.kind, node.opset)
        found = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, small).values()
        shapes = [each.tensor_type.shape.dim for each in found if each.tensor_type.HasField("shape")]
        if not shapes or not all(size.HasField("dim_value") for shape in shapes for size in shape):
            raise ArgumentError("the shape of its output is not known beforehand, which is not supported")
        return [[size.dim_value for size in shape] for shape in shapes]


def _normalized(node: Node) -> np.ndarray:
    """This is how PyTorch standardises weights. ONNX's reference mistakes the mode before opset 14."""
    x, axes = node.inputs[0], (0, *range(2, node.inputs[0].ndim))
    scale, bias, mean, variance = (np.expand_dims(each, axes) for each in node.inputs[1:])
    if node.trains:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + node.get("epsilon")) * scale + bias


def _within(shape: Sequence[int], limit: int) -> Sequence[int]:
    if math.prod(shape) > limit:
        raise ArgumentError(f"with its output {list(shape)}, the constants pass the limit of {MAX_CONSTANT_VALUES:,}")
    return shape

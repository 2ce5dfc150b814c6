"""Following a graph's nodes: each is folded into a constant, or becomes layers."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from timl_jax._errors import ArgumentError, FileError
from timl_jax.interop._onnx._arithmetic_nodes import ARITHMETIC
from timl_jax.interop._onnx._constants import FOLDED, OF_SHAPES, ConstantFolder
from timl_jax.interop._onnx._draft import Draft
from timl_jax.interop._onnx._parsing import Node, OnnxFile, branches, needed_nodes, operator_of, reads, supported
from timl_jax.interop._onnx._shaping_nodes import SHAPING
from timl_jax.interop._onnx._values import OnnxValue, Raveled
from timl_jax.interop._onnx._weighted_nodes import WEIGHTED

if TYPE_CHECKING:
    import onnx

CONVERTERS = ARITHMETIC | SHAPING | WEIGHTED


def unsupported(graph: onnx.GraphProto, live: Iterable[str]) -> Iterator[str]:
    """Name the operator of each node that can be neither folded nor converted, given the values that vary."""
    live = set(live)
    for node in needed_nodes(graph):
        kind = operator_of(node)
        varies = kind not in OF_SHAPES and not live.isdisjoint(reads(node))
        if kind not in (CONVERTERS if varies else FOLDED) and (kind != "If" or not live.isdisjoint(node.input)):
            yield kind
        for branch in branches(node).values():
            yield from unsupported(branch, live.union(each.name for each in branch.input))
        live.update(node.output if varies else ())


class Interpreter:
    """The values of a file by name: arrays, and `OnnxValue`s in a draft."""

    def __init__(self, file: OnnxFile, draft: Draft, values: dict[str, Any]) -> None:
        self._file, self._draft, self._values, self._folder = file, draft, values, ConstantFolder(file)
        self._weights: dict[str, Any] = {}

    def run(self, graph: onnx.GraphProto) -> list[Any]:
        """Give a graph's outputs."""
        self._weights |= {each.name: each for each in graph.initializer}
        for proto in needed_nodes(graph):
            node = Node(proto, [self._value(name) if name else None for name in proto.input], self._file.opset)
            try:
                self._values |= zip(proto.output, self._outputs(node), strict=False)
            except FileError, MemoryError:
                raise
            except Exception as error:  # a malformed node may fail in any way, in ONNX's own code too
                cause = str(error) if isinstance(error, ArgumentError) else f"it is malformed: {error}"
                name = proto.name or proto.output[0]
                raise ArgumentError(f"node {name!r} ({node.kind}): {' '.join(cause.split()):.300}") from None
        return [self._value(each.name) for each in graph.output]

    def _value(self, name: str) -> Any:
        if name not in self._values:
            if name not in self._weights:
                raise ArgumentError(f"it reads {name!r}, which nothing writes or which is an unsupported side output")
            self._values[name] = self._file.array(self._weights[name])
        return self._values[name]

    def _outputs(self, node: Node) -> Iterable[Any]:
        if any(isinstance(each, Raveled) for each in node.inputs):
            supported(node.kind == "Gather", "mixing the examples of a batch")
        if node.kind == "If":
            return self.run(branches(node.proto)["then_branch" if node.array(0).item() else "else_branch"])
        if node.kind in OF_SHAPES or not any(isinstance(each, OnnxValue) for each in node.inputs):
            supported(node.kind in FOLDED, "this operator on constants")
            return self._folder.fold(node)
        self._draft.label = self._label(node.proto)
        found = CONVERTERS[node.kind](node)
        return found if isinstance(found, list) else [found]

    def _label(self, node: onnx.NodeProto) -> str:
        """Name a layer as PyTorch does: after its weights, or else after the module in the node's name."""
        for name in node.input:
            if name in self._weights and (found := re.fullmatch(r"(.+)\.(weight|bias|scale|slope)", name)):
                return found[1]
        found = re.fullmatch(rf"(.+)/{node.op_type}(_\d+)?", node.name)
        if found is None:
            return "" if node.name.startswith(("node_", "/")) else node.name
        if not found[1].startswith("/"):
            return found[1]
        # "/layer1/layer1.0/conv1" is the module "layer1.0.conv1".
        parts = found[1].split("/")[1:]
        return ".".join(a for a, b in zip(parts, [*parts[1:], ""], strict=True) if not b.startswith(f"{a}."))

"""Reading an ONNX file: its nodes in order, with their options by name, and its weights."""

import dataclasses
import functools
import graphlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from timl_jax._errors import ArgumentError
from timl_jax._extras import require
from timl_jax._files import PathLike, reading

if TYPE_CHECKING:
    import onnx

OLDEST_OPSET = 7
MAX_NODES, MAX_FILE_BYTES, MAX_CONSTANT_VALUES = 20_000, 2**31, 2**29
_STANDARD = ("", "ai.onnx")


@dataclasses.dataclass(frozen=True)
class OnnxFile:
    """A parsed file, and its path."""

    proto: onnx.ModelProto
    path: Path

    @classmethod
    def read(cls, path: PathLike) -> OnnxFile:
        """Parse a file, without its external data."""
        onnx, damaged = require("onnx", "onnx"), require("google.protobuf.message", "onnx").DecodeError
        with reading(path, "an ONNX model", damaged, ValueError) as resolved:
            if resolved.stat().st_size > MAX_FILE_BYTES:
                raise ValueError("it is past the 2 GiB that one can hold")
            proto = onnx.load_model_from_string(resolved.read_bytes())
            if not (
                proto.graph.input and proto.graph.output and any(e.domain in _STANDARD for e in proto.opset_import)
            ):
                raise ValueError("it lacks a graph or its opset")
        return cls(proto, resolved)

    @functools.cached_property
    def opset(self) -> int:
        """The version of the standard operators."""
        version = next(each.version for each in self.proto.opset_import if each.domain in _STANDARD)
        newest = require("onnx", "onnx").defs.onnx_opset_version()
        if not OLDEST_OPSET <= version <= newest:
            advice = "export it again with a newer one" if version < OLDEST_OPSET else "upgrade the onnx package"
            raise ArgumentError(f"its opset {version} is not from {OLDEST_OPSET} to {newest}; {advice}")
        return version

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Read a weight, from the file itself or from one in its folder."""
        onnx = require("onnx", "onnx")
        if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > MAX_CONSTANT_VALUES:
            limit = f"the limit of {MAX_CONSTANT_VALUES:,} values"
            raise ArgumentError(f"the weight {tensor.name!r} has the shape {list(tensor.dims)}, past {limit}")
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            return onnx.numpy_helper.to_array(tensor)
        except ArgumentError:
            raise
        except ValueError, TypeError, LookupError, OverflowError:
            raise ArgumentError(f"the weight {tensor.name!r} is truncated or corrupt") from None

    def _external(self, tensor: onnx.TensorProto, dtype: np.dtype) -> np.ndarray:
        entries = {each.key: each.value for each in tensor.external_data}
        location, shape = entries["location"], tuple(tensor.dims)
        # A hub's cache links the model and its data alike into another folder, so a link may lead there too.
        data, folders = self.path.parent / location, (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(Path(os.path.realpath(data)).is_relative_to(folder) for folder in folders):
            raise ArgumentError(f"the weight {tensor.name!r} is in {location!r}, which is outside the model's folder")
        with reading(data, "the model's external data") as resolved:
            offset, count = int(entries.get("offset", 0)), math.prod(shape)
            if not 0 <= offset <= resolved.stat().st_size - count * dtype.itemsize:
                raise ArgumentError(f"its external data {location!r} is truncated: it ends before {tensor.name!r}")
            return np.fromfile(resolved, dtype, count, offset=offset).reshape(shape)


def operator_of(node: onnx.NodeProto) -> str:
    """Give a node's operator, with its domain if that is not the standard one."""
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def branches(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """Give the graphs inside a node, by the names of their attributes."""
    return {each.name: each.g for each in node.attribute if each.HasField("g")}


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Name the values from outside that a node reads, in its branches too."""
    yield from filter(None, node.input)
    for graph in branches(node).values():
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        inner = (name for each in graph.node for name in reads(each))
        yield from (name for name in (*inner, *(each.name for each in graph.output)) if name not in own)


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """List the nodes that lead to a graph's outputs, each after those that it reads, and otherwise in file order."""
    if len(nodes := list(graph.node)) > MAX_NODES:
        raise ArgumentError(f"it has {len(nodes):,} nodes, past the limit of {MAX_NODES:,}")
    writers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if writers.setdefault(name, place) != place:
                raise ArgumentError(f"two of its nodes write {name!r}")
    sources: dict[int, set[int]] = {}
    waiting = [writers[each.name] for each in graph.output if each.name in writers]
    while waiting:
        if (place := waiting.pop()) not in sources:
            sources[place] = {writers[name] for name in reads(nodes[place]) if name in writers}
            waiting += sources[place]
    if all(source < place for place, each in sources.items() for source in each):
        return [nodes[place] for place in sorted(sources)]
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        raise ArgumentError(f"its graph has a cycle through {nodes[error.args[1][0]].output[0]!r}") from None


@dataclasses.dataclass(frozen=True)
class Node:
    """A node with the values of its inputs, of which one that is left out is None."""

    proto: onnx.NodeProto
    inputs: Sequence[Any]
    opset: int

    @property
    def kind(self) -> str:
        """Its operator."""
        return self.proto.op_type

    @property
    def trains(self) -> bool:
        """Whether a batch normalisation is in training mode, which older opsets tell by its further outputs."""
        return bool(self.get("training_mode", any(self.proto.output[1:])))

    def get(self, name: str, default: Any = None) -> Any:
        """Give an option as Python values, whether this opset has it as an input or as an attribute."""
        value = self._options.get(name)
        if isinstance(value, np.ndarray):
            return value.tolist() if value.size else default
        if not isinstance(value, bytes | int | float | list | None):
            raise ArgumentError(f"its {name} depends on the image, which is not supported")
        if value is None:
            return default
        return value.decode() if isinstance(value, bytes) else value

    def array(self, place: int) -> Any:
        """Give an input that must be a constant, or None if it is left out."""
        value = self.inputs[place] if place < len(self.inputs) else None
        if not isinstance(value, np.ndarray | None):
            raise ArgumentError(f"its input {self.proto.input[place]!r} depends on the image, which is not supported")
        return value

    @functools.cached_property
    def _options(self) -> Mapping[str, Any]:
        onnx = require("onnx", "onnx")
        schema, value = onnx.defs.get_schema(self.kind, self.opset), onnx.helper.get_attribute_value
        if unknown := [each.name for each in self.proto.attribute if each.name not in schema.attributes]:
            raise ArgumentError(f"it has no attribute {unknown[0]!r} at opset {self.opset}")
        defaults = {
            name: value(each.default_value) for name, each in schema.attributes.items() if each.default_value.type
        }
        named = {port.name: each for port, each in zip(schema.inputs, self.inputs, strict=False)}
        return defaults | {each.name: value(each) for each in self.proto.attribute} | named


# From a node that reads an `OnnxValue` to the `OnnxValue` that it gives, or a list of them.
Converter = Callable[[Node], Any]


def supported(condition: object, what: str) -> None:
    """Refuse a use of an operator unless a condition holds."""
    if not condition:
        raise ArgumentError(f"{what} is not supported")

"""Loading an ONNX file as a model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from timl_jax import _checks, _tasks
from timl_jax import layers as L
from timl_jax._checks import Shape
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, FormatError, cure
from timl_jax._files import PathLike
from timl_jax._tasks import TaskName
from timl_jax.data import Transform
from timl_jax.interop._onnx._arithmetic_nodes import ARITHMETIC
from timl_jax.interop._onnx._draft import Draft
from timl_jax.interop._onnx._interpret import Interpreter, unsupported
from timl_jax.interop._onnx._metadata import read_metadata
from timl_jax.interop._onnx._parsing import OnnxFile, needed_nodes
from timl_jax.interop._onnx._simplify import simplify
from timl_jax.interop._onnx._values import OnnxValue
from timl_jax.layers.internal import Arrays
from timl_jax.model import Model, unsaid_task
from timl_jax.net import INPUT, Net

if TYPE_CHECKING:
    import onnx

_CHANNELS_FIRST, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def load_onnx(
    path: PathLike,
    *,
    mean: npt.ArrayLike | None = None,
    scale: npt.ArrayLike = 1.0,
    bgr: bool = False,
    input_shape: Sequence[int] | None = None,
    task: TaskName | None = None,
) -> Model:
    """Read a convolutional net as a model of built-in layers, whose `apply` gives what the file gives.

    A file that uses operators with no such layers is refused, with all of them named.

    Args:
        mean: for `predict` and `fit`, which give the net `(pixel - mean) · scale` for pixels in 0..255. Each is a
            number or one a channel. A file from `export_onnx` does that itself, and takes neither.
        bgr: whether the net takes BGR. You always give it RGB, and `mean` and `scale` are in the net's order.
        input_shape: (channels, height, width) or (height, width), if the file leaves it open or to override it.
        task: by default the one that `export_onnx` recorded. In other files, one score a class is classification,
            a last softmax or sigmoid says the task, and any other output is "features": `predict` leaves it as it is.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.interop.export_onnx(model, "net.onnx")
    >>> timl.interop.load_onnx("net.onnx").predict(np.zeros((3, 1, 8, 8), np.uint8)).shape
    (3, 10)
    """
    _checks.choice("task", task, (None, *_tasks.TASKS))
    factor = None if isinstance(scale, int | float) and scale == 1 else scale
    file = OnnxFile.read(path)
    try:
        own = read_metadata({each.key: each.value for each in file.proto.metadata_props})
        net, params, state = _net(file, input_shape, is_own=own is not None)
        options, framing = own or _defaults(net)
        if mean is not None or factor is not None:
            if own and net.rescales_input:
                options_name = cure("mean and scale", "--mean and --scale")
                raise ArgumentError(f"it takes raw pixels and normalises them itself; leave out {options_name}")
            framing |= {"pixel_max": 255, "pixel_range": None}
        transform = Transform(mean=mean, scale=factor, bgr=bgr, **framing)
        for name in ("mean", "scale"):
            if (value := getattr(transform, name)) is not None and value.ndim and len(value) != net.input_shape[0]:
                raise ArgumentError(f"the {name} has {len(value)} channels, but the net takes {net.input_shape[0]}")
        if task is not None:
            options.update(task=task, cost=None)
        return Model(net, params, state, transform, **options)
    except (ValueError, TypeError) as error:
        if isinstance(error, FormatError):
            raise
        raise FormatError(f"cannot load {path}: {' '.join(str(error).split())}") from None


def _net(file: OnnxFile, asked: Sequence[int] | None, is_own: bool) -> tuple[Net, Arrays, Arrays]:
    graph = file.proto.graph
    weights = {each.name for each in graph.initializer}
    ports = [each for each in graph.input if each.name not in weights]
    if kinds := sorted(set(unsupported(graph, [each.name for each in ports]))):
        raise ArgumentError(f"it uses operators that are not supported: {ascii(', '.join(kinds))[1:-1]:.2000}")
    if len(ports) != 1:
        raise ArgumentError(f"it must have one input, the images, but has {listing([e.name for e in ports]) or 'none'}")
    sizes = [each.dim_value if each.dim_value > 0 else None for each in ports[0].type.tensor_type.shape.dim]
    if len(sizes) != 4:
        raise ArgumentError(f"its input must be images (batch, channels, height, width), not {tuple(sizes)}")
    order = _CHANNELS_LAST if not is_own and _has_channels_last(graph, ports[0].name, sizes) else _CHANNELS_FIRST
    own, wanted = _input_shapes([sizes[order.index(axis)] for axis in (1, 2, 3)], asked)
    draft = Draft(own)
    image = OnnxValue(draft, INPUT, order, (), sizes[0] or 1).at(INPUT)
    found = Interpreter(file, draft, {ports[0].name: image}).run(graph)
    draft.label = ""
    outputs = {port.name: _head(port.name, y, order) for port, y in zip(graph.output, found, strict=True)}
    simplify(draft, outputs)
    draft.shapes[INPUT] = wanted
    main = list(outputs)[-1] if is_own else _main_output(draft, outputs)
    try:
        return draft.finish({name: outputs[name] for name in sorted(outputs, key=main.__eq__)})
    except ArgumentError as error:
        if wanted == own:
            raise
        advice = "export it at this size, or with a free height and width"
        raise ArgumentError(f"it was made for {own}, and at {wanted}, {error}; {advice}") from None


def _main_output(draft: Draft, outputs: Mapping[str, str]) -> str:
    """Name the first output that no layer with weights goes on from, as a classifier does from an embedding."""
    inner = set[str]()
    for key, layer in reversed(draft.layers.items()):
        if key in inner or draft.weights[key]:
            inner.update(layer.inputs)
    return next(name for name, key in outputs.items() if key not in inner)


def _has_channels_last(graph: onnx.GraphProto, name: str, sizes: Sequence[int | None]) -> bool:
    """Tell whether the first node that minds the axes takes NHWC to NCHW, as in TensorFlow's exports."""
    alike = {name}
    for node in needed_nodes(graph):
        if alike.isdisjoint(node.input) or node.op_type == "Shape":
            continue
        if node.op_type == "Transpose":
            return any(list(each.ints) == [0, 3, 1, 2] for each in node.attribute)
        if node.op_type not in (*ARITHMETIC, "Pad"):
            return node.op_type == "Reshape" and sizes[3] == 1 != sizes[1]
        alike.update(node.output)
    return False


def _input_shapes(stated: Sequence[int | None], asked: Sequence[int] | None) -> tuple[Shape, Shape]:
    """Give the shape to follow the graph at, whose constants may be for the stated one, and the net's own."""
    if asked is not None and (not isinstance(asked, Sequence) or len(asked) not in (2, 3)):
        raise ArgumentError(f"input_shape must be (channels, height, width) or (height, width), got {asked!r}")
    wanted = [*stated[: 3 - len(asked or ())], *(asked or ())]
    if None in wanted:
        advice = cure("pass input_shape=(channels, height, width)", "pass --size")
        raise ArgumentError(f"it does not state its input's size; {advice}")
    shape = tuple(_checks.integer("input_shape", size) for size in wanted)
    return tuple(own or size for own, size in zip(stated, shape, strict=True)), shape


def _head(name: str, y: object, input_order: Shape) -> str:
    if not isinstance(y, OnnxValue):
        raise ArgumentError(f"its output {name!r} does not depend on the image")
    if y.order == input_order:
        return y.whole().key
    if y.batch_axis is None and y.shape[:1] != (1,):
        y = y.unsqueezed([0])
    if y.shape[0] != y.batch:
        raise ArgumentError(f"its output {name!r} has the shape {y.shape}, which does not start with the batch")
    return y.arranged().whole().key


def _defaults(net: Net) -> tuple[dict[str, Any], dict[str, Any]]:
    """A side output of another width than the main one's is no second opinion on it, so it has no cost."""
    others = {head: 0 for head in net.heads if net.shapes[head][0] != net.output_shape[0]}
    return {"task": _task(net), "head_weights": others}, {"resize": True, "interpolation": "bilinear"}


def _task(net: Net) -> TaskName:
    main, task = net.heads[-1], unsaid_task(net)
    if main in net.endings(L.Sigmoid):
        return "multi_label"
    says = main in net.endings(L.Softmax) | net.endings(L.LogSoftmax)
    # Scores come straight from a layer with weights. A backbone's features come from a sum or a normalisation.
    last = next((layer for layer in net.leading_to(main) if layer.name in net.weight_shapes[0]), None)
    scores = task.name == "classification" and (isinstance(last, L.Dense | L.Conv) or _is_vector_norm(net, last))
    return task.name if says or scores else "features"


def _is_vector_norm(net: Net, layer: L.Layer | None) -> bool:
    return isinstance(layer, L.BatchNorm | L.Scale) and len(net.shapes[layer.name]) == 1

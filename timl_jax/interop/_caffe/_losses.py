"""What a Caffe net's losses, scores and silences say about its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from timl_jax import _tasks
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.interop._caffe._schema import Message, kind_of
from timl_jax.layers import Flatten, Layer, Linear, Softmax
from timl_jax.net import Net

_LOSSES = {"SoftmaxWithLoss", "EuclideanLoss"}
# These only score or discard the outputs, which `fit` and `evaluate` do here.
SINKS = {*_LOSSES, "Accuracy", "Silence"}


class Sink(NamedTuple):
    """One of `SINKS`, with the names of our layers that it reads, and whether it is in the training phase."""

    layer: Message
    inputs: list[str]
    trains: bool

    @property
    def kind(self) -> str:
        """Its type."""
        return kind_of(self.layer)

    @property
    def weight(self) -> float:
        """Its share of the cost."""
        return self.layer.loss_weight[0] if self.layer.loss_weight and self.kind in _LOSSES else 1.0


def with_heads(shape: Shape, layers: Sequence[Layer], sinks: Sequence[Sink]) -> tuple[Net, dict[str, Any]]:
    """Give the net whose heads are Caffe's outputs and what its losses read, and the options of its `Model`."""
    losses = [sink for sink in sinks if sink.kind in _LOSSES]
    scoring = [sink for sink in losses if sink.trains] or losses or [sink for sink in sinks if sink.kind == "Accuracy"]
    silenced = {name for sink in sinks if sink.kind == "Silence" for name in sink.inputs}
    read = {name for layer in layers for name in layer.inputs}
    outputs = {layer.name for layer in layers} - read - silenced
    net = Net(shape, _needed(layers, outputs | {sink.inputs[0] for sink in scoring}))
    layers, weights = list(net.layers), dict.fromkeys(net.heads, 0.0)
    for sink in scoring:
        _check(sink)
        if (head := _head_for(net, sink)) is None:  # other layers go on from the blob
            head = f"{sink.inputs[0]}/output"
            layers += [] if head in weights else [Linear(name=head, inputs=sink.inputs)]
        weights[head] = weights.get(head, 0.0) + sink.weight if losses else 1.0
    kinds = {sink.kind for sink in scoring if sink.weight}
    if not scoring:  # a deploy net's softmax stands where its loss did
        weights |= dict.fromkeys(net.endings(Softmax), 1.0)
    if not any(weights.values()):
        return Net(shape, layers), {"task": "features"}
    # The last head gives the accuracy, so it is the weightiest.
    main = max(reversed(weights), key=lambda head: weights[head])
    net = Net(shape, sorted(layers, key=lambda layer: layer.name == main))
    task = _tasks.for_outputs(net.output_shape).name
    if "EuclideanLoss" in kinds:
        task = "regression" if len(kinds) == 1 else "features"
    return net, {"task": task, "ignore_label": _ignored(scoring), "head_weights": weights}


def _check(sink: Sink) -> None:
    if len(sink.inputs) > 1:
        raise ArgumentError(f"layer {sink.layer.name!r} compares two of the net's blobs, which is not supported")
    if (axis := sink.layer.softmax_param.axis) != 1:
        raise ArgumentError(f"layer {sink.layer.name!r} has axis: {axis}, which is not supported")


def _needed(layers: Sequence[Layer], outputs: set[str]) -> list[Layer]:
    """Drop the layers that lead to none of the outputs."""
    needed = set(outputs)
    for layer in reversed(layers):
        needed.update(layer.inputs if layer.name in needed else ())
    return [layer for layer in layers if layer.name in needed]


def _head_for(net: Net, sink: Sink) -> str | None:
    """Find the head whose cost a sink is: its blob, or for class scores a softmax of that."""
    if (blob := sink.inputs[0]) in net.heads:
        return blob
    if sink.kind == "EuclideanLoss":
        return None
    layers = {layer.name: layer for layer in net.layers}
    for head, softmax in net.endings(Softmax).items():
        source = layers[softmax].inputs[0]
        flattened = isinstance(layers.get(source), Flatten) and _tasks.is_vector(net.shapes[blob])
        if blob == source or (flattened and layers[source].inputs == (blob,)):
            return head
    return None


def _ignored(sinks: Sequence[Sink]) -> int | None:
    blocks = [sink.layer.accuracy_param if sink.kind == "Accuracy" else sink.layer.loss_param for sink in sinks]
    labels = {block.ignore_label if block.HasField("ignore_label") else None for block in blocks}
    if len(labels) > 1:
        raise ArgumentError("its losses do not all have the same ignore_label, which is not supported")
    return next(iter(labels), None)

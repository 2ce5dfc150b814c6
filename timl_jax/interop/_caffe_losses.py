"""What a Caffe net's losses, scores and silences say about its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from timl_jax import _tasks
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.interop._caffe_schema import kind_of
from timl_jax.layers import Layer, Linear, Softmax
from timl_jax.net.net import Net

_LOSSES = {"SoftmaxWithLoss", "EuclideanLoss"}
# These only score or discard the outputs, which `fit` and `evaluate` do here.
SINKS = {*_LOSSES, "Accuracy", "Silence"}


class Sink(NamedTuple):
    """One of `SINKS`, with the names of our layers that it reads."""

    layer: Any
    inputs: list[str]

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
    scoring = [sink for sink in sinks if sink.kind in _LOSSES] or [sink for sink in sinks if sink.kind == "Accuracy"]
    silenced = {name for sink in sinks if sink.kind == "Silence" for name in sink.inputs}
    read = {name for layer in layers for name in layer.inputs}
    outputs = {layer.name for layer in layers} - read - silenced
    net = Net(shape, _needed(layers, outputs | {sink.inputs[0] for sink in scoring}))
    if not scoring:
        all_probabilities = len(net.endings(Softmax)) == len(net.heads)
        return net, {"task": _tasks.for_outputs(net.output_shape).name if all_probabilities else "features"}
    layers, heads = list(net.layers), {}
    for sink in scoring:
        if len(sink.inputs) > 1:
            raise ArgumentError(f"layer {sink.layer.name!r} compares two of the net's blobs, which is not supported")
        if (head := _head_for(net, sink)) is None:  # other layers go on from the blob
            head = f"{sink.inputs[0]}/output"
            layers += [] if head in heads else [Linear(name=head, inputs=sink.inputs)]
        heads[head] = sink  # a loss that is written once for each phase counts once
    weights = dict.fromkeys(net.heads, 0.0) | {head: sink.weight for head, sink in heads.items()}
    # The last head gives the accuracy, so it is the weightiest.
    main = max(reversed(heads), key=lambda head: weights[head])
    net = Net(shape, sorted(layers, key=lambda layer: layer.name == main))
    kinds = {sink.kind for sink in heads.values() if sink.weight}
    task = "regression" if kinds == {"EuclideanLoss"} else "features"
    if kinds and "EuclideanLoss" not in kinds:
        task = _tasks.for_outputs(net.output_shape).name
    return net, {"task": task, "ignore_label": _ignored(sinks), "head_weights": weights if kinds else {}}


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
    inputs = {layer.name: layer.inputs for layer in net.layers}
    return next((head for head, softmax in net.endings(Softmax).items() if inputs[softmax] == (blob,)), None)


def _ignored(sinks: Sequence[Sink]) -> int | None:
    options = [each for sink in sinks for each in (sink.layer.loss_param, sink.layer.accuracy_param)]
    labels = {each.ignore_label for each in options if each.HasField("ignore_label")}
    if len(labels) > 1:
        raise ArgumentError(f"its layers ignore different labels, {sorted(labels)}, which is not supported")
    return next(iter(labels), None)

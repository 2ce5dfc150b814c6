"""Loading Caffe models."""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import numpy.typing as npt

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError, FormatError
from timl_jax._files import PathLike, as_path
from timl_jax._tasks import TaskName
from timl_jax.interop._caffe import _input, _losses
from timl_jax.interop._caffe._input import input_transform
from timl_jax.interop._caffe._layers import KINDS, as_layers, fillers, from_blobs
from timl_jax.interop._caffe._losses import SINKS, Sink
from timl_jax.interop._caffe._schema import Message, enum_name, kind_of, read_prototxt, read_weights
from timl_jax.layers import Layer
from timl_jax.layers.internal import Arrays
from timl_jax.model import Model
from timl_jax.net import INPUT, Net, blaming

Blobs = dict[str, list[np.ndarray]]

_SOURCES = {"Input", "Data", "ImageData", "MemoryData", "HDF5Data"}


def load_caffe(
    prototxt: PathLike,
    caffemodel: PathLike | None = None,
    *,
    mean: PathLike | npt.ArrayLike | None = None,
    scale: npt.ArrayLike = 1.0,
    bgr: bool | None = None,
    input_shape: Sequence[int] | None = None,
    task: TaskName | None = None,
) -> Model:
    """Read a deploy or train_test prototxt, old or new, as Caffe's test phase runs it.

    A layer or an option that would change the result and is not supported is refused by name.

    Args:
        caffemodel: the weights. Without it they are drawn from the fillers.
        mean: a `mean.binaryproto`, a number, one a channel, or an image, in the net's channel order.
            By default the data layer's.
        scale: applied after the mean. If 1, the data layer's.
        bgr: whether the net was trained on BGR, as Caffe's ImageNet nets were. You always give it RGB. A colour
            net with weights needs it, unless its data layer decodes image files.
        input_shape: (channels, height, width) or (height, width), if the prototxt does not say or to override it.
        task: by default that of the net's losses. Without any, `predict` gives what Caffe gives.

    >>> model = timl.interop.load_caffe("deploy.prototxt", "net.caffemodel", mean=128, bgr=True)
    >>> sorted(model.params["conv"])
    ['weight']
    """
    try:
        outline = _test_layers(read_prototxt(prototxt, strict=False))
        if not outline:
            raise ArgumentError("it defines no layers; for a solver, give the file that its `net` names")
        for layer in outline:
            if kind_of(layer) not in {*KINDS, *_SOURCES, *SINKS, "Split"}:
                raise ArgumentError(f"layer {layer.name!r} has the type {kind_of(layer)!r}, which is not supported")
        definition = read_prototxt(prototxt, strict=True)
        layers = _test_layers(definition)
        sources = [layer for layer in layers if kind_of(layer) in _SOURCES]
        inputs = [*definition.input, *(top for layer in sources for top in layer.top)]
        if not inputs:
            raise ArgumentError("it defines no input")
        first = next((layer for layer in layers if kind_of(layer) in KINDS), layers[0])
        image = next((blob for blob in first.bottom if blob in inputs), inputs[0])  # labels may come before it
        source = next((layer for layer in sources if image in layer.top), None)
        blobs = None if caffemodel is None else read_weights(caffemodel)
        mean = _input.read_mean(mean, source, as_path(prototxt), required=caffemodel is not None)
        stated = _input.stated_shape(definition, source, mean, _channels(first, blobs))
        shape = _input.input_shape(stated, input_shape)
        everything = (*definition.layers, *definition.layer)
        converted, originals, sinks = _build(everything, image, shape)
        net, meaning = _losses.with_heads(shape, converted, sinks)
        weights = _drawn(net, originals) if blobs is None else _loaded(net, originals, blobs)
        if shape[0] == 3:
            feeds = [(kind_of(layer), layer) for layer in everything]
            bgr = _input.is_bgr(bgr, feeds, required=caffemodel is not None)
        resized = None not in stated and len(stated) == 3 and stated[1:] != shape[1:]
        transform = input_transform(source, shape, mean, scale, bool(bgr), resized)
        meaning["task"] = task or meaning["task"]
        return Model(net, weights[0], weights[1], transform, **meaning)
    except ArgumentError as error:
        raise FormatError(f"cannot load {prototxt}{f' with {caffemodel}' if caffemodel else ''}: {error}") from None


def _channels(first: Message, blobs: Blobs | None) -> int:
    """Give the channels that the first layer's weights take, or else three."""
    if blobs and kind_of(first) == "Convolution" and first.name in blobs and blobs[first.name][0].ndim == 4:
        return blobs[first.name][0].shape[1] * first.convolution_param.group
    return 3


def _in_phase(layer: Message, phase: str = "TEST") -> bool:
    def matches(rules: Message) -> bool:
        return any(not rule.HasField("phase") or enum_name(rule, "phase") == phase for rule in rules)

    return (not layer.include or matches(layer.include)) and not matches(layer.exclude)


def _test_layers(definition: Message) -> list[Message]:
    return list(filter(_in_phase, (*definition.layers, *definition.layer)))


def _build(
    everything: Sequence[Message], image: str, shape: Shape
) -> tuple[list[Layer], dict[str, Message], list[Sink]]:
    """Follow the blobs through the test phase.

    Returns our layers, Caffe's layer for each of their names, and the sinks of either phase that read them.
    """
    layers = list(filter(_in_phase, everything))
    shared = collections.Counter(getattr(each, "name", each) for layer in layers for each in layer.param)
    if repeated := [name for name, count in shared.items() if name and count > 1]:
        raise ArgumentError(f"sharing the parameter {repeated[0]!r} between layers is not supported")
    # An in-place layer writes the blob that it reads, so a blob means the layer that wrote it last.
    writers, shapes, originals = {image: INPUT}, {INPUT: shape}, {}
    converted: list[Layer] = []
    sinks = []
    for layer in everything:
        if kind_of(layer) in SINKS:
            blobs = [writers[blob] for blob in layer.bottom if writers.get(blob, INPUT) != INPUT]
            sinks += [Sink(layer, blobs, _in_phase(layer, "TRAIN"))] if blobs else []
        if kind_of(layer) in _SOURCES | SINKS or not _in_phase(layer):
            continue
        if any(layer.loss_weight):
            raise ArgumentError(f"layer {layer.name!r} has a loss_weight but is no loss, which is not supported")
        if not layer.bottom or any(blob not in writers for blob in layer.bottom):
            raise ArgumentError(
                f"layer {layer.name!r} reads {list(layer.bottom)}, which must all come from the image {image!r}"
            )
        inputs, name = [writers[blob] for blob in layer.bottom], layer.name or kind_of(layer)
        if kind_of(layer) == "Split":
            writers |= dict.fromkeys(layer.top, inputs[0])
            continue
        try:
            parts = as_layers(layer, [shapes[source] for source in inputs])
            for place, part in enumerate(parts):
                tops = layer.top if len(parts) == 1 else [layer.top[place]]
                own = name if len(parts) == 1 else f"{name}/{tops[0]}"
                while own in shapes:
                    own += "_"
                converted.append(dataclasses.replace(part, name=own, inputs=inputs))
                shapes[own], originals[own] = part.shape(*(shapes[source] for source in inputs)), layer
                writers |= dict.fromkeys(tops, own)
        except ArgumentError as error:
            raise ArgumentError(f"layer {name!r} ({kind_of(layer)}): {error}") from None
    # A Split's other blob may still be an output.
    read = {blob for layer in everything for blob in layer.bottom}
    outputs = {writer for blob, writer in writers.items() if blob not in read}
    for sink in sinks:
        sink.inputs[:] = [name for name in sink.inputs if sink.kind != "Silence" or name not in outputs]
    return converted, originals, sinks


def _drawn(net: Net, originals: dict[str, Message]) -> tuple[Arrays, Arrays]:
    key = jax.random.key(0)
    params, state = net.init(key)
    for layer in (layer for layer in net.layers if layer.name in params):
        with blaming(layer):
            for part, initializer in fillers(originals[layer.name]).items():
                if part in params.get(layer.name, {}):
                    key, draw = jax.random.split(key)
                    params[layer.name][part] = initializer(draw, params[layer.name][part].shape)
    return params, state


def _loaded(net: Net, originals: dict[str, Message], blobs: Blobs) -> tuple[Arrays, Arrays]:
    params, state = {}, {}
    for layer in net.layers:
        expected = [shapes.get(layer.name, {}) for shapes in net.weight_shapes]
        if any(expected):
            with blaming(layer):
                params[layer.name], state[layer.name] = from_blobs(blobs.get(originals[layer.name].name, []), *expected)
    return jax.device_put(tuple({name: each for name, each in tree.items() if each} for tree in (params, state)))

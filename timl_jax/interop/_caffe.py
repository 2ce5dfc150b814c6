"""Loading Caffe models."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError, FormatError
from timl_jax._files import PathLike, as_path
from timl_jax.interop import _caffe_input
from timl_jax.interop._caffe_layers import CONVERTERS, fillers, from_blobs
from timl_jax.interop._caffe_schema import OLD_TYPES, enum_name, read_prototxt, read_weights
from timl_jax.layers import Layer
from timl_jax.layers._contract import Arrays
from timl_jax.model.model import Model
from timl_jax.net.graph import INPUT, blaming
from timl_jax.net.net import Net

_SOURCES = {"Input", "Data", "ImageData", "MemoryData", "HDF5Data"}
# These only score or discard the outputs, which `fit` and `evaluate` do here.
_SINKS = {"Accuracy", "SoftmaxWithLoss", "EuclideanLoss", "Silence"}


def load_caffe(
    prototxt: PathLike,
    caffemodel: PathLike | None = None,
    *,
    mean: Any = None,
    scale: Any = 1.0,
    bgr: bool = False,
    input_shape: Sequence[int] | None = None,
) -> Model:
    """Read a deploy or train_test prototxt, old or new, as Caffe's test phase runs it.

    A layer or an option that would change the result and is not supported is refused by name.

    Args:
        caffemodel: the weights. Without it they are drawn from the fillers.
        mean: a `mean.binaryproto`, a number, one a channel, or an image, in the net's channel order.
            By default the data layer's.
        scale: applied after the mean. If 1, the data layer's.
        bgr: whether the net was trained on BGR, as Caffe's ImageNet nets were. You always give it RGB.
        input_shape: (channels, height, width), if the prototxt does not say or to override it.
    """
    try:
        for layer in _test_layers(read_prototxt(prototxt, strict=False)):
            if _kind(layer) not in {*CONVERTERS, *_SOURCES, *_SINKS, "Split"}:
                raise ArgumentError(f"layer {layer.name!r} has the type {_kind(layer)!r}, which is not supported")
        definition = read_prototxt(prototxt, strict=True)
        layers = _test_layers(definition)
        sources = [layer for layer in layers if _kind(layer) in _SOURCES]
        inputs = [*definition.input, *(top for layer in sources for top in layer.top)]
        if not inputs or not layers:
            raise ArgumentError("it defines no net with an input; for a solver, give the file that its `net` names")
        source = None if definition.input else sources[0]
        mean = _caffe_input.read_mean(mean, source, as_path(prototxt), required=caffemodel is not None)
        shape = tuple(input_shape or _caffe_input.input_shape(definition, source, mean))
        if len(shape) != 3:
            raise ArgumentError(f"its input must be images (channels, height, width), not {shape}")
        net, originals = _build(layers, inputs[0], shape)
        weights = _drawn(net, originals) if caffemodel is None else _loaded(net, originals, caffemodel)
        classifier = any(_kind(layer).startswith("Softmax") for layer in layers)
        classifier |= len(net.output_shape) == 1 and all(_kind(layer) != "EuclideanLoss" for layer in layers)
        return Model(net, *weights, _caffe_input.transform(source, shape, mean, scale, bgr), classifier=classifier)
    except ArgumentError as error:
        raise FormatError(f"cannot load {prototxt}{f' with {caffemodel}' if caffemodel else ''}: {error}") from None


def _kind(layer: Any) -> str:
    return layer.type if isinstance(layer.type, str) else OLD_TYPES.get(name := enum_name(layer, "type"), name)


def _test_layers(definition: Any) -> list[Any]:
    def matches(rules: Any) -> bool:
        return any(not rule.HasField("phase") or enum_name(rule, "phase") == "TEST" for rule in rules)

    layers = (*definition.layers, *definition.layer)
    return [layer for layer in layers if (not layer.include or matches(layer.include)) and not matches(layer.exclude)]


def _build(layers: Sequence[Any], image: str, shape: Shape) -> tuple[Net, dict[str, Any]]:
    """Follow the blobs through the layers. Returns the net, and Caffe's layer for each of its names."""
    shared = collections.Counter(getattr(each, "name", each) for layer in layers for each in layer.param)
    if repeated := [name for name, count in shared.items() if name and count > 1]:
        raise ArgumentError(f"sharing the parameter {repeated[0]!r} between layers is not supported")
    # An in-place layer writes the blob that it reads, so a blob means the layer that wrote it last.
    writers, shapes, originals = {image: INPUT}, {INPUT: shape}, {}
    converted: list[Layer] = []
    for layer in (layer for layer in layers if _kind(layer) not in _SOURCES | _SINKS):
        if not layer.bottom or any(blob not in writers for blob in layer.bottom):
            raise ArgumentError(
                f"layer {layer.name!r} reads {list(layer.bottom)}, which must all come from the image {image!r}"
            )
        inputs, name = [writers[blob] for blob in layer.bottom], layer.name or _kind(layer)
        if _kind(layer) == "Split":
            writers |= dict.fromkeys(layer.top, inputs[0])
            continue
        while name in shapes:
            name += "_"
        try:
            ours = dataclasses.replace(CONVERTERS[_kind(layer)](layer, shapes[inputs[0]]), name=name, inputs=inputs)
            shapes[name] = ours.shape(*(shapes[source] for source in inputs))
        except ArgumentError as error:
            raise ArgumentError(f"layer {name!r} ({_kind(layer)}): {error}") from None
        converted.append(ours)
        originals[name] = layer
        writers |= dict.fromkeys(layer.top, name)
    return Net(shape, converted), originals


def _drawn(net: Net, originals: dict[str, Any]) -> tuple[Arrays, Arrays]:
    key = jax.random.key(0)
    params, state = net.init(key)
    for layer in net.layers:
        with blaming(layer):
            for part, initializer in fillers(originals[layer.name]).items():
                if part in params.get(layer.name, {}):
                    key, draw = jax.random.split(key)
                    params[layer.name][part] = initializer(draw, params[layer.name][part].shape)
    return params, state


def _loaded(net: Net, originals: dict[str, Any], caffemodel: PathLike) -> tuple[Arrays, Arrays]:
    blobs, params, state = read_weights(caffemodel), {}, {}
    for layer in net.layers:
        expected = [shapes.get(layer.name, {}) for shapes in net.weight_shapes]
        if any(expected):
            with blaming(layer):
                params[layer.name], state[layer.name] = from_blobs(blobs.get(originals[layer.name].name, []), *expected)
    return jax.device_put(tuple({name: each for name, each in tree.items() if each} for tree in (params, state)))

"""Caffe's layers as ours, and their blobs as our weights."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from timl_jax import init
from timl_jax import layers as L
from timl_jax._checks import Pair, Shape
from timl_jax._errors import ArgumentError
from timl_jax.init import Initializer
from timl_jax.interop._caffe._schema import Message, enum_name, kind_of
from timl_jax.layers.internal import Arrays, image_size, only


def _require(condition: object, option: str) -> None:
    if not condition:
        raise ArgumentError(f"{option} is not supported")


def _require_channel_axis(axis: int, shape: Shape) -> None:
    _require(axis in (1, -len(shape)), f"axis: {axis}")


def _sides(options: Message, name: str, default: int) -> Pair:
    """Read `kernel_h` and `kernel_w`, or else `kernel_size` given once or twice; likewise the others."""
    stem = name.removesuffix("_size")
    if name != "dilation" and (options.HasField(f"{stem}_h") or options.HasField(f"{stem}_w")):
        return getattr(options, f"{stem}_h"), getattr(options, f"{stem}_w")
    values = getattr(options, name) or [default]
    _require(len(values) <= 2, f"{name} for more than two dimensions")
    return values[0], values[-1]


def _convolution(kind: Callable[..., L.Layer]) -> Callable[[Message, Shape], L.Layer]:
    def convert(layer: Message, shape: Shape) -> L.Layer:
        options = layer.convolution_param
        _require_channel_axis(options.axis, shape)
        return kind(
            options.num_output,
            _sides(options, "kernel_size", 0),
            stride=_sides(options, "stride", 1),
            padding=_sides(options, "pad", 0),
            dilation=_sides(options, "dilation", 1),
            groups=options.group,
            bias=options.bias_term,
        )

    return convert


def _inner_product(layer: Message, shape: Shape) -> L.Layer:
    options = layer.inner_product_param
    _require(not options.transpose, "transpose: true")
    axis = options.axis + len(shape) if options.axis < 0 else options.axis - 1
    _require(axis >= 0, f"axis: {options.axis}")
    return L.Dense(options.num_output, axis=axis, bias=options.bias_term)


def _pooling(layer: Message, shape: Shape) -> L.Layer:
    options, method = layer.pooling_param, enum_name(layer.pooling_param, "pool")
    _require(method != "STOCHASTIC", "pool: STOCHASTIC")
    window = image_size(shape) if options.global_pooling else _sides(options, "kernel_size", 0)
    stride, padding = _sides(options, "stride", 1), _sides(options, "pad", 0)
    ceil_mode = options.ceil_mode and enum_name(options, "round_mode") == "CEIL"
    pool = (L.MaxPool if method == "MAX" else L.MeanPool)(window, stride=stride, padding=padding, ceil_mode=ceil_mode)
    if ceil_mode and not any(padding):  # Caffe then keeps a last window that starts past the image
        kept = tuple(-((slide.window - slide.size) // slide.stride) + 1 for slide in pool.windows(shape))
        _require(
            kept == pool.windows(shape).out, f"a stride {stride} above the window, which leaves the last one empty,"
        )
    return pool


def _lrn(layer: Message, shape: Shape) -> L.Layer:
    options = layer.lrn_param
    _require(options.local_size % 2, "an even local_size")
    within = enum_name(options, "norm_region") == "WITHIN_CHANNEL"
    k = 1.0 if within else options.k  # Caffe ignores k within a channel
    return L.LRN(options.local_size, alpha=options.alpha, beta=options.beta, k=k, within_channel=within)


def _eltwise(layer: Message, shape: Shape) -> L.Layer:
    operation, coefficients = enum_name(layer.eltwise_param, "operation"), tuple(layer.eltwise_param.coeff)
    _require(operation == "SUM" or not coefficients, f"coeff with operation: {operation}")
    return {"SUM": L.Add(coefficients=coefficients), "PROD": L.Multiply(), "MAX": L.Maximum()}[operation]


def _batch_norm(layer: Message, shape: Shape) -> L.Layer:
    _require(layer.batch_norm_param.use_global_stats, "use_global_stats: false, at test,")
    return L.BatchNorm(eps=layer.batch_norm_param.eps, affine=False)


def _scale(layer: Message, shape: Shape) -> L.Layer:
    _require_channel_axis(layer.scale_param.axis, shape)
    _require(layer.scale_param.num_axes == 1, f"num_axes: {layer.scale_param.num_axes}")
    return L.Scale(bias=layer.scale_param.bias_term)


def _softmax(layer: Message, shape: Shape) -> L.Layer:
    _require_channel_axis(layer.softmax_param.axis, shape)
    return L.Softmax()


def _concat(layer: Message, shape: Shape) -> L.Layer:
    options = layer.concat_param
    return L.Concat(axis=_own_axis(options.concat_dim if options.HasField("concat_dim") else options.axis, shape))


def _own_axis(axis: int, shape: Shape) -> int:
    """Give an axis of a blob, other than the batch, as one of an example."""
    _require(0 < abs(axis) <= len(shape), f"axis: {axis}")
    return axis - 1 if axis > 0 else axis + len(shape)


def _reshape(layer: Message, shape: Shape) -> L.Layer:
    options, old = layer.reshape_param, [0, *shape]
    start = options.axis if options.axis >= 0 else len(old) + 1 + options.axis
    stop = len(old) if options.num_axes == -1 else start + options.num_axes
    _require(0 <= start <= stop <= len(old), f"axis: {options.axis} with num_axes: {options.num_axes}")
    _require(0 not in options.shape.dim[len(old) - start :], "a dim of 0 past the input's axes")
    new = [*old[:start], *(size or old[start + place] for place, size in enumerate(options.shape.dim)), *old[stop:]]
    # A deploy net may write its batch of one as a number.
    _require(len(new) > 1 and new[0] in (0, 1, -1) and (new[0] != -1 or -1 not in new[1:]), "reshaping the batch")
    return L.Flatten() if new[1:] == [-1] else L.Reshape(tuple(new[1:]))


def _slice(layer: Message, shapes: Sequence[Shape]) -> list[L.Layer]:
    options, count, shape = layer.slice_param, len(layer.top), only(shapes)
    axis = _own_axis(options.slice_dim if options.HasField("slice_dim") else options.axis, shape)
    points = options.slice_point or [shape[axis] // count * place for place in range(1, count)]
    if len(points) != count - 1 or (not options.slice_point and shape[axis] % count):
        raise ArgumentError(f"it cannot cut an axis of size {shape[axis]} into its {count} tops")
    return [L.Slice(start, stop, axis=axis) for start, stop in itertools.pairwise([0, *points, None])]


def _crop(layer: Message, shapes: Sequence[Shape]) -> list[L.Layer]:
    _require(len(shapes) == 2 and len(shapes[0]) == len(shapes[1]) == 3, "a crop of other than two images")
    options, (shape, like) = layer.crop_param, shapes
    first = options.axis % 4
    offsets = [*options.offset] if len(options.offset) > 1 else [sum(options.offset)] * (4 - first)
    _require(len(offsets) == 4 - first, f"{len(offsets)} offsets for {4 - first} axes")
    batch, channel, top, left = [0] * first + offsets
    _require(not batch and not channel and (first > 1 or shape[0] == like[0]), "cropping the channels")
    _require(first < 3 or shape[1] == like[1], "cropping the columns alone")
    return [L.Crop(offset=(top, left))]


def _flatten(layer: Message, shape: Shape) -> L.Layer:
    if hasattr(layer, "flatten_param"):
        _require_channel_axis(layer.flatten_param.axis, shape)
        _require(layer.flatten_param.end_axis in (-1, len(shape)), f"end_axis: {layer.flatten_param.end_axis}")
    return L.Flatten()


_ONE_TO_ONE: dict[str, Callable[[Message, Shape], L.Layer]] = {
    "BatchNorm": _batch_norm,
    "BNLL": lambda layer, shape: L.Softplus(),
    "Concat": _concat,
    "Convolution": _convolution(L.Conv),
    "Deconvolution": _convolution(L.ConvTranspose),
    "Dropout": lambda layer, shape: L.Dropout(layer.dropout_param.dropout_ratio),
    "Eltwise": _eltwise,
    "Flatten": _flatten,
    "InnerProduct": _inner_product,
    "LRN": _lrn,
    "Pooling": _pooling,
    "PReLU": lambda layer, shape: L.PRelu(shared=layer.prelu_param.channel_shared),
    "ReLU": lambda layer, shape: L.LeakyRelu(slope) if (slope := layer.relu_param.negative_slope) else L.Relu(),
    "Reshape": _reshape,
    "Scale": _scale,
    "Sigmoid": lambda layer, shape: L.Sigmoid(),
    "Softmax": _softmax,
    "TanH": lambda layer, shape: L.Tanh(),
}
_OTHERS = {"Crop": _crop, "Slice": _slice}
KINDS = frozenset({*_ONE_TO_ONE, *_OTHERS})


def as_layers(layer: Message, shapes: Sequence[Shape]) -> list[L.Layer]:
    """Give our layer for each of the tops of one of Caffe's, which reads blobs of these shapes."""
    kind = kind_of(layer)
    return _OTHERS[kind](layer, shapes) if kind in _OTHERS else [_ONE_TO_ONE[kind](layer, shapes[0])]


_FILLERS = {
    "convolution_param": {"weight": "weight_filler", "bias": "bias_filler"},
    "inner_product_param": {"weight": "weight_filler", "bias": "bias_filler"},
    "scale_param": {"scale": "filler", "bias": "bias_filler"},
    "prelu_param": {"slope": "filler"},
}


def fillers(layer: Message) -> dict[str, Initializer]:
    """Give the initialisers that a layer states, by parameter. Caffe's default of zero weights cannot train."""
    return {
        part: _initializer(getattr(options, filler))
        for field, options in layer.ListFields()
        for part, filler in _FILLERS.get(field.name, {}).items()
        if options.HasField(filler)
    }


def _initializer(filler: Message) -> Initializer:
    known: dict[str, Callable[[], Initializer]] = {
        "constant": lambda: init.constant(filler.value),
        "gaussian": lambda: init.gaussian(filler.std, mean=filler.mean),
        "uniform": lambda: init.uniform(filler.min, filler.max),
        "xavier": init.xavier,
        "msra": init.he,
    }
    _require(filler.type in known, f"the filler {filler.type!r}")
    _require(filler.sparse < 0 and not filler.variance_norm, "a filler with sparse or variance_norm")
    return known[filler.type]()


def from_blobs(blobs: Sequence[np.ndarray], params: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
    """Give the blobs the names and the shapes of a layer's expected `params` and `state`."""
    if state and len(blobs) == 3 and blobs[2].size == 1:  # BatchNorm stores sums, and the weight that they have
        weight = blobs[2].item()
        blobs = [blob / weight if weight else np.zeros_like(blob) for blob in blobs[:2]]
    wanted = dict(sorted((params | state).items(), key=lambda part: part[0] == "bias"))
    found, shapes = [blob.shape for blob in blobs], [like.shape for like in wanted.values()]
    # Old files pad every shape to four axes with leading ones.
    if [(1,) * (4 - len(shape)) + shape for shape in found] != [(1,) * (4 - len(shape)) + shape for shape in shapes]:
        raise ArgumentError(f"it needs weights of shapes {shapes}, but the caffemodel has {found or 'none'}")
    arrays = {part: blob.reshape(like.shape) for (part, like), blob in zip(wanted.items(), blobs, strict=True)}
    return {part: arrays[part] for part in params}, {part: arrays[part] for part in state}

"""The ONNX operators that work value by value, or along axes, as layers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from timl_jax import layers as L
from timl_jax._errors import ArgumentError
from timl_jax.interop._onnx._parsing import Converter, Node, supported
from timl_jax.interop._onnx._values import OnnxValue

_FLOAT_TYPES = (1, 10, 11, 16)  # ONNX's numbers for float32, float16, float64 and bfloat16


def _pointwise(x: OnnxValue, layer: L.Layer) -> OnnxValue:
    return dataclasses.replace(x, key=x.draft.add(layer, x.key))


def _unary(make: Callable[[Node], L.Layer]) -> Converter:
    return lambda node: _pointwise(node.inputs[0], make(node))


def _always(layer: L.Layer) -> Converter:
    return _unary(lambda node: layer)


def joined(layer: L.Layer, *values: OnnxValue) -> OnnxValue:
    """Apply a layer that broadcasts its inputs."""
    shape = np.broadcast_shapes(*(each.shape for each in values))
    order = max(values, key=lambda each: (each.rank, each.batch_axis == 0, np.prod(each.example))).order
    keys = [each.with_rank(len(shape)).arranged(order).key for each in values]
    return values[0].at(values[0].draft.add(layer, *keys), order).expanded(shape)


def scaled_or_shifted(
    x: OnnxValue, scale: npt.ArrayLike | None = None, shift: npt.ArrayLike | None = None, *, fixed: bool = False
) -> OnnxValue:
    """Multiply by a constant, or add one. One value a channel is trained, unless `fixed` or on the raw image."""
    constant = np.asarray(shift if scale is None else scale, np.float32)
    x = x.expanded(constant.shape)
    values, part = x.aligned(constant), "shift" if scale is None else "scale"
    per_channel = constant.ndim > 0 and values.size == len(values) == x.example[0]
    if per_channel and not fixed and x.key in x.draft.learned:
        values = values.ravel()
        weights = {"scale": np.ones_like(values), "bias": values} if scale is None else {"scale": values}
        return dataclasses.replace(x, key=x.draft.add(L.Scale(bias=scale is None), x.key, fixed=False, **weights))
    if values.size == 1:
        number: dict[str, Any] = {part: _finite(values.item())}
        return x if (power := L.Power(**number)) == L.Power() else _pointwise(x, power)
    weights = {"scale": np.broadcast_to(1.0, values.shape), "shift": np.broadcast_to(0.0, values.shape), part: values}
    return dataclasses.replace(x, key=x.draft.add(L.Affine(values.shape), x.key, fixed=True, **weights))


def _finite(number: float) -> float:
    supported(abs(number) < 1e38, f"the constant {number}")
    return float(number)


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, OnnxValue) and isinstance(b, OnnxValue):
        return joined(L.Add(), a, b)
    if isinstance(a, OnnxValue) or isinstance(b, OnnxValue):
        return scaled_or_shifted(a, shift=b) if isinstance(a, OnnxValue) else scaled_or_shifted(b, shift=a)
    return a + b


def _subtract(a: Any, b: Any) -> OnnxValue:
    if isinstance(a, OnnxValue) and isinstance(b, OnnxValue):
        return joined(L.Add(coefficients=(1, -1)), a, b)
    return _add(a, _pointwise(b, L.Power(scale=-1)) if isinstance(b, OnnxValue) else -b.astype(np.float32))


def _multiply(a: Any, b: Any) -> OnnxValue:
    if isinstance(a, OnnxValue) and isinstance(b, OnnxValue):
        return joined(L.Multiply(), a, b)
    return scaled_or_shifted(a, scale=b) if isinstance(a, OnnxValue) else scaled_or_shifted(b, scale=a)


def _divide(a: Any, b: Any) -> OnnxValue:
    if isinstance(b, OnnxValue):
        return _multiply(a, _pointwise(b, L.Power(-1)))
    supported(b.all(), "dividing by zero")
    return _multiply(a, 1 / b.astype(np.float64))


def _number(node: Node, place: int) -> float:
    supported(node.array(place).size == 1, f"an array for its input {node.proto.input[place]!r}")
    return node.array(place).item()


def _clip(x: OnnxValue, low: float | None, high: float | None) -> OnnxValue:
    low, high = (None if each is None or abs(each) >= 1e38 else float(each) for each in (low, high))
    return _pointwise(x, {(0, None): L.Relu(), (0, 6): L.Relu6()}.get((low, high), L.Clip(low, high)))  # type: ignore[arg-type]


def _clip_node(node: Node) -> OnnxValue:
    low, high = (None if (bound := node.get(name)) is None else np.ravel(bound).item() for name in ("min", "max"))
    return _clip(node.inputs[0], low, high)


def _extreme(node: Node) -> OnnxValue:
    values, negative = [each for each in node.inputs if isinstance(each, OnnxValue)], L.Power(scale=-1)
    y = values[0]
    if len(values) > 1 and node.kind == "Max":
        y = joined(L.Maximum(), *values)
    elif len(values) > 1:
        y = _pointwise(joined(L.Maximum(), *(_pointwise(each, negative) for each in values)), negative)
    for bound in (_number(node, place) for place, each in enumerate(node.inputs) if not isinstance(each, OnnxValue)):
        y = _clip(y, bound, None) if node.kind == "Max" else _clip(y, None, bound)
    return y


def _prelu(node: Node) -> OnnxValue:
    x, slope = node.inputs[0], node.array(1)
    if slope.size > 1:
        supported(slope.size == max(slope.shape), "a slope along more than one axis")
        x = x.as_channels(int(np.argmax(slope.shape)) - slope.ndim)
    return x.through(L.PRelu(shared=slope.size == 1), slope=slope.ravel())


def _selu(node: Node) -> OnnxValue:
    return scaled_or_shifted(_pointwise(node.inputs[0], L.Elu(node.get("alpha"))), node.get("gamma"))


def _celu(node: Node) -> OnnxValue:
    return scaled_or_shifted(
        _pointwise(scaled_or_shifted(node.inputs[0], 1 / node.get("alpha")), L.Elu()), node.get("alpha")
    )


def _where(node: Node) -> OnnxValue:
    """Choose by a constant mask. Unlike in the file, a NaN shows even where it is not chosen."""
    mask, (a, b) = node.array(0), node.inputs[1:]
    parts = [_masked(each, chosen) for each, chosen in ((a, mask), (b, ~mask))]
    if all(isinstance(each, OnnxValue) for each in parts):
        return joined(L.Add(), *parts)
    x, constant = parts if isinstance(a, OnnxValue) else parts[::-1]
    return scaled_or_shifted(x, shift=constant, fixed=True) if constant.any() else x.expanded(constant.shape)


def _masked(x: Any, mask: np.ndarray) -> Any:
    return scaled_or_shifted(x, mask, fixed=True) if isinstance(x, OnnxValue) else np.where(mask, x, 0)


def _mish(node: Node) -> OnnxValue:
    return _multiply(node.inputs[0], _pointwise(_pointwise(node.inputs[0], L.Softplus()), L.Tanh()))


def _cast(node: Node) -> Any:
    x = node.inputs[0]
    if node.kind == "Cast":
        supported(node.get("to") in _FLOAT_TYPES, "a cast of the image's values to a type that is not a float")
    else:
        like = node.inputs[1]
        supported(isinstance(like, OnnxValue) or like.dtype.kind == "f", "a cast to a type that is not a float")
    return x if isinstance(x, OnnxValue) else x.astype(np.float32)


def _grid(node: Node) -> L.Quantize:
    zero = np.zeros((), np.uint8) if node.array(2) is None else node.array(2)
    supported(zero.dtype in (np.int8, np.uint8) and not node.get("output_dtype"), "another type than int8 or uint8")
    return L.Quantize(_number(node, 1), zero.item() - 128 * (zero.dtype == np.uint8))


def _dequantize(node: Node) -> OnnxValue:
    """The layer of the QuantizeLinear before it gives real values already."""
    x, grid = node.inputs[0], _grid(node)
    found = x.draft.layers.get(x.key)
    same = isinstance(found, L.Quantize) and (found.step, found.zero) == (grid.step, grid.zero)
    supported(same, "a DequantizeLinear that does not undo the QuantizeLinear before it")
    return x


def _softmax(node: Node) -> OnnxValue:
    x, layer = node.inputs[0], L.Softmax() if node.kind == "Softmax" else L.LogSoftmax()
    axis = x.place(node.get("axis"))
    if node.opset >= 13 or np.prod(x.shape[axis + 1 :]) == 1:
        return x.as_channels(axis).through(layer)
    # Before opset 13 it works on all the axes from there on.
    rows = x.regrouped([*x.shape[:axis], int(np.prod(x.shape[axis:]))])
    return rows.as_channels(axis).through(layer).regrouped(x.shape)


def reduced(x: OnnxValue, kind: Any, axes: list[int], keepdims: bool = True) -> OnnxValue:
    """Reduce a value along some axes."""
    own = tuple(sorted({x.own_axis(axis) for axis in axes}))
    pools = (kind, own, len(x.example)) == ("mean", (1, 2), 3)
    y = x.through(L.GlobalMeanPool(keepdims=True) if pools else L.Reduce(kind, own))
    if keepdims:
        return y
    if x.batch_axis is None or len(own) == len(x.example):
        return y.squeezed(axes)
    order = [axis - sum(each + 1 < axis for each in own) for axis in x.order if axis - 1 not in own]
    return x.at(x.draft.add(L.GlobalMeanPool() if pools else L.Reduce(kind, own, keepdims=False), x.whole().key), order)


def _reduce(kind: str) -> Converter:
    def convert(node: Node) -> OnnxValue:
        x, axes = node.inputs[0], node.get("axes")
        supported(axes or not node.get("noop_with_empty_axes"), "noop_with_empty_axes")
        return reduced(x, kind, axes or list(range(x.rank)), bool(node.get("keepdims")))

    return convert


def _dropout(node: Node) -> OnnxValue:
    return _pointwise(node.inputs[0], L.Dropout(round(node.get("ratio", 0.5), 6)))


def _mean(node: Node) -> OnnxValue:
    return scaled_or_shifted(functools.reduce(_add, node.inputs), 1 / len(node.inputs))


def _power(node: Node) -> OnnxValue:
    if not isinstance(node.inputs[0], OnnxValue):
        raise ArgumentError("an exponent that depends on the image is not supported")
    return _pointwise(node.inputs[0], L.Power(_finite(_number(node, 1))))


ARITHMETIC: dict[str, Converter] = {
    "Abs": _always(L.Function("abs")),
    "Add": lambda node: _add(*node.inputs),
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": _celu,
    "Clip": _clip_node,
    "DequantizeLinear": _dequantize,
    "Div": lambda node: _divide(*node.inputs),
    "Dropout": _dropout,
    "Elu": _unary(lambda node: L.Elu(node.get("alpha"))),
    "Erf": _always(L.Function("erf")),
    "Exp": _always(L.Function("exp")),
    "Gelu": _unary(lambda node: L.Gelu(approximate=node.get("approximate") == "tanh")),
    "HardSigmoid": _unary(lambda node: L.HardSigmoid(node.get("alpha"), node.get("beta"))),
    "HardSwish": _always(L.HardSwish()),
    "Identity": lambda node: node.inputs[0],
    "LeakyRelu": _unary(lambda node: L.LeakyRelu(node.get("alpha"))),
    "Log": _always(L.Function("log")),
    "LogSoftmax": _softmax,
    "Max": _extreme,
    "Mean": _mean,
    "Min": _extreme,
    "Mish": _mish,
    "Mul": lambda node: _multiply(*node.inputs),
    "Neg": _always(L.Power(scale=-1)),
    "Pow": _power,
    "PRelu": _prelu,
    "QuantizeLinear": _unary(_grid),
    "Reciprocal": _always(L.Power(-1)),
    "ReduceL2": _reduce("norm"),
    "ReduceMax": _reduce("max"),
    "ReduceMean": _reduce("mean"),
    "ReduceMin": _reduce("min"),
    "ReduceSum": _reduce("sum"),
    "Relu": _always(L.Relu()),
    "Selu": _selu,
    "Sigmoid": _always(L.Sigmoid()),
    "Softmax": _softmax,
    "Softplus": _always(L.Softplus()),
    "Sqrt": _always(L.Power(0.5)),
    "Sub": lambda node: _subtract(*node.inputs),
    "Sum": lambda node: functools.reduce(_add, node.inputs),
    "Swish": lambda node: _multiply(
        node.inputs[0], _pointwise(scaled_or_shifted(node.inputs[0], node.get("alpha")), L.Sigmoid())
    ),
    "Tanh": _always(L.Tanh()),
    "Where": _where,
}

"""ONNX's convolutions, poolings, products and normalisations as layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from timl_jax import layers as L
from timl_jax._errors import ArgumentError
from timl_jax.interop._onnx._arithmetic_nodes import joined, reduced, scaled_or_shifted
from timl_jax.interop._onnx._parsing import Converter, Node, supported
from timl_jax.interop._onnx._values import OnnxValue, plain_order


def brief(values: Sequence[Any]) -> Any:
    """Write two equal sides as one."""
    return values[0] if values[0] == values[1] else tuple(values)


def _on_images(make: Callable[[Node, OnnxValue], OnnxValue]) -> Converter:
    """Let an operator that slides over images also slide along one axis, as over images of one column."""

    def convert(node: Node) -> OnnxValue:
        node.array(1)
        x = node.inputs[0]
        if x.rank == 5 and node.kind == "AveragePool" and _is_along_first_axis(node):  # as in PyTorch's LRN
            y = make(node, x.regrouped([*x.shape[:3], math.prod(x.shape[3:])]).arranged())
            return y.regrouped([*y.shape[:3], *x.shape[3:]])
        supported(x.rank in (3, 4), f"an input of rank {x.rank}")
        return make(node, x.arranged()) if x.rank == 4 else make(node, x.unsqueezed([3]).arranged()).squeezed([3])

    return convert


def _is_along_first_axis(node: Node) -> bool:
    return node.get("kernel_shape")[1:] == node.get("strides", [1] * 3)[1:] == [1, 1] and not any(node.get("pads", []))


def _sides(node: Node, name: str, default: int) -> list[int]:
    return [*node.get(name, []), default, default][:2]


def _padding(node: Node, totals: Sequence[int]) -> Any:
    """Give the padding, for which `totals` are the amounts that "same" needs."""
    mode, pads = node.get("auto_pad"), node.get("pads", [])
    sides = [*zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True), (0, 0), (0, 0)][:2]
    if mode in ("SAME_UPPER", "SAME_LOWER") or node.get("output_shape"):
        sides = [(n // 2, n - n // 2) if mode == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals]
    return brief([before for before, _ in sides]) if all(a == b for a, b in sides) else tuple(sides)


def _geometry(node: Node, x: OnnxValue, window: Sequence[int]) -> dict[str, Any]:
    strides, dilations = _sides(node, "strides", 1), _sides(node, "dilations", 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    axes = list(zip(x.shape[2:], spans, strides, strict=True))
    if node.kind == "ConvTranspose":
        wanted = [*node.get("output_shape", [])[2 - node.inputs[0].rank :], 0, 0]
        extras = _sides(node, "output_padding", 0)
        totals = [
            (size - 1) * stride + span + extra - (out or size * stride)
            for (size, span, stride), extra, out in zip(axes, extras, wanted, strict=False)
        ]
    else:
        totals = [max(span - 1 - (size - 1) % stride, 0) for size, span, stride in axes]
    same = node.get("auto_pad") == "SAME_UPPER" and node.kind != "ConvTranspose"
    return {
        "stride": brief(strides),
        "padding": "same" if same else _padding(node, totals),
        "dilation": brief(dilations),
    }


def _convolution(node: Node, x: OnnxValue) -> OnnxValue:
    weight, bias, groups = node.array(1), node.array(2), node.get("group")
    weight = weight[..., None] if weight.ndim == 3 else weight
    options = _geometry(node, x, weight.shape[2:])
    options.update(groups=groups, bias=bias is not None)
    if node.kind == "Conv":
        layer: L.Layer = L.Conv(len(weight), brief(weight.shape[2:]), **options)
    else:
        extra = brief(_sides(node, "output_padding", 0))
        layer = L.ConvTranspose(weight.shape[1] * groups, brief(weight.shape[2:]), **options, output_padding=extra)
    return x.through(layer, weight=weight, bias=bias)


def _pool(node: Node, x: OnnxValue) -> OnnxValue:
    options = _geometry(node, x, window := _sides(node, "kernel_shape", 1))
    supported(options.pop("dilation") == 1, "a dilated pooling")
    options["ceil_mode"] = bool(node.get("ceil_mode"))
    if tuple(window) == x.shape[2:] and options["padding"] == 0:  # this still holds at another input size
        return reduced(x, "max" if node.kind == "MaxPool" else "mean", [2, 3])
    if node.kind == "MaxPool":
        return x.through(L.MaxPool(brief(window), **options))
    return x.through(L.MeanPool(brief(window), **options, count_padding=bool(node.get("count_include_pad"))))


def _global_pool(kind: str) -> Converter:
    return lambda node: reduced(node.inputs[0].arranged(), kind, list(range(2, node.inputs[0].rank)))


def _times_matrix(x: OnnxValue, weight: np.ndarray, bias: np.ndarray | None = None) -> OnnxValue:
    """Apply a (features, inputs) matrix along the last axis."""
    x = x.regrouped([1, *x.shape]) if x.rank == 1 else x
    if len(x.example) == 3:
        layer = L.Conv(len(weight), 1, bias=bias is not None)
        return x.as_channels(-1).through(layer, weight=weight[..., None, None], bias=bias)
    x.own_axis(-1)
    x = x.arranged(plain_order(x.rank, x.batch_axis))
    return x.through(L.Dense(len(weight), axis=len(x.example) - 1, bias=bias is not None), weight=weight, bias=bias)


def _gemm(node: Node) -> OnnxValue:
    weight, bias = node.array(1), node.array(2)
    x = node.inputs[0].transposed([1, 0]) if node.get("transA") else node.inputs[0]
    weight = weight if node.get("transB") else weight.T
    bias = None if bias is None else np.broadcast_to(bias * node.get("beta"), (1, len(weight)))[0]
    return _times_matrix(x, weight if node.get("alpha") == 1 else weight * node.get("alpha"), bias)


def _mat_mul(node: Node) -> OnnxValue:
    a, b = node.inputs
    if isinstance(a, OnnxValue) and isinstance(b, OnnxValue):
        supported(a.rank == b.rank > 2, f"a product of the shapes {a.shape} and {b.shape}")
        return a.arranged().through(L.MatMul(), b.arranged())
    supported(
        isinstance(a, OnnxValue) and math.prod(b.shape[:-2]) == 1 and 2 <= b.ndim <= max(a.rank, 2), "this product"
    )
    y = _times_matrix(a, b.reshape(b.shape[-2:]).T)
    return y.squeezed([0]) if a.rank == 1 else y


def _batch_norm(node: Node) -> OnnxValue:
    if node.trains:
        raise ArgumentError("it uses each batch's own statistics; export the model in eval mode")
    supported(node.get("spatial", 1), "spatial=0")
    weights = {part: node.array(place) for place, part in enumerate(("scale", "bias", "mean", "variance"), 1)}
    # Some exporters write a momentum of 1 or 0, with which training would never, or only, use the latest batch.
    momentum = round(node.get("momentum"), 6)
    layer = L.BatchNorm(eps=node.get("epsilon"), momentum=momentum if 0.5 <= momentum < 1 else 0.9)
    return node.inputs[0].as_channels(1).through(layer, **weights)


def _group_norm(node: Node) -> OnnxValue:
    x = node.inputs[0].arranged()
    scale, bias = (node.array(place).repeat(x.shape[1] // node.array(place).size) for place in (1, 2))
    return x.through(L.GroupNorm(node.get("num_groups", x.shape[1]), eps=node.get("epsilon")), scale=scale, bias=bias)


def _layer_norm(node: Node) -> OnnxValue:
    x, scale, bias, eps = node.inputs[0], node.array(1), node.array(2), node.get("epsilon")
    axes = list(range(x.place(node.get("axis")), x.rank))
    if len(axes) == 1:
        y = x.as_channels(-1).through(L.LayerNorm(eps=eps, affine=False))
    else:
        centred = joined(L.Add(coefficients=(1, -1)), x, reduced(x, "mean", axes))
        variance = reduced(centred.through(L.Power(2)), "mean", axes)
        y = joined(L.Multiply(), centred, variance.through(L.Power(-0.5, shift=eps)))
    return scaled_or_shifted(y, scale) if bias is None else scaled_or_shifted(scaled_or_shifted(y, scale), shift=bias)


def _lrn(node: Node) -> OnnxValue:
    layer = L.LRN(node.get("size"), alpha=node.get("alpha"), beta=node.get("beta"), k=node.get("bias"))
    return node.inputs[0].arranged().through(layer)


WEIGHTED: dict[str, Converter] = {
    "AveragePool": _on_images(_pool),
    "BatchNormalization": _batch_norm,
    "Conv": _on_images(_convolution),
    "ConvTranspose": _on_images(_convolution),
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _lrn,
    "MatMul": _mat_mul,
    "MaxPool": _on_images(_pool),
}

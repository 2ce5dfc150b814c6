"""The two-dimensional cases that the onnx package ships, as a second opinion."""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as registry

import timl_jax as timl

OPERATORS = ["Conv", "MaxPool", "AveragePool", "LRN", "Softmax", "Gemm", "Mod", "BatchNormalization", "Col2Im"]


def attributes(case):
    return {each.name: onnx.helper.get_attribute_value(each) for each in case.model.graph.node[0].attribute}


def applies(case):
    kind, options, inputs = case.model.graph.node[0].op_type, attributes(case), case.data_sets[0][0]
    if len(case.model.graph.node) > 1 or kind not in OPERATORS or options.get("fmod"):
        return False
    if kind.endswith("Pool"):  # TIML's pooling has no dilation, and its indices are row-major
        return inputs[0].ndim == 4 and set(options.get("dilations", [1])) == {1} and not options.get("storage_order")
    return (
        len(inputs[1]) == 2 if kind == "Col2Im" else inputs[0].ndim == {"Conv": 4, "Gemm": 2}.get(kind, inputs[0].ndim)
    )


with warnings.catch_warnings(action="ignore"):
    for module in [
        "conv",
        "maxpool",
        "averagepool",
        "lrn",
        "softmax",
        "gemm",
        "mod",
        "batch_normalization",
        "batchnorm",
        "col2im",
    ]:
        if importlib.util.find_spec(name := f"{registry.__name__}.{module}"):
            importlib.import_module(name)
CASES = [case for case in registry._NodeTestCases if applies(case)]


def geometry(options, size, window):
    stride, pads = options.get("strides", [1, 1]), options.get("pads", [0] * 4)
    padding = list(zip(pads[:2], pads[2:], strict=True))
    if (mode := options.get("auto_pad", b"")).startswith(b"SAME"):
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in zip(size, window, stride, strict=True)]
        padding = [(total // 2, total - total // 2)[:: 1 if mode == b"SAME_UPPER" else -1] for total in totals]
    return {"stride": stride, "padding": padding}


def run(kind, options, x, *rest):
    if kind == "Conv":
        return [timl.conv2d(x, *rest, **geometry(options, x.shape[2:], rest[0].shape[2:]))]
    if kind.endswith("Pool"):
        window = options["kernel_shape"]
        shared = geometry(options, x.shape[2:], window) | {"ceil_mode": bool(options.get("ceil_mode"))}
        if kind == "MaxPool":
            return timl.max_pool_with_indices(x, window, **shared)
        return [timl.mean_pool(x, window, count_padding=bool(options.get("count_include_pad")), **shared)]
    if kind == "LRN":
        return [timl.lrn(x, **{"k" if name == "bias" else name: value for name, value in options.items()})]
    if kind == "Softmax":
        return [timl.softmax(x, axis=options.get("axis", -1))]
    if kind == "Gemm":
        a, b = (m.T if options.get(flag) else m for m, flag in [(x, "transA"), (rest[0], "transB")])
        c = np.broadcast_to(rest[1], (a.shape[0], b.shape[1])) if len(rest) > 1 else None
        flags = {"transpose_a": bool(options.get("transA")), "transpose_b": bool(options.get("transB"))}
        return [timl.blas.gemm(x, rest[0], c, alpha=options.get("alpha", 1.0), beta=options.get("beta", 1.0), **flags)]
    if kind == "Mod":
        return [timl.remainder(x, *rest)]
    if kind == "Col2Im":
        return [timl.col2im(x, *rest, dilation=options.get("dilations", 1), **geometry(options, *rest))]
    (scale, bias, mean, variance), eps = rest, options.get("epsilon", 1e-5)
    stats = timl.batch_norm_stats(x, eps=eps) if options.get("training_mode") else (mean, (variance + eps) ** -0.5)
    return [timl.batch_norm(x, *stats, scale, bias)]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    inputs, outputs = case.data_sets[0]
    for found, expected in zip(run(case.model.graph.node[0].op_type, attributes(case), *inputs), outputs, strict=False):
        np.testing.assert_allclose(np.asarray(found), expected, rtol=case.rtol, atol=1e-5)

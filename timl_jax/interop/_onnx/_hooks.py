"""Holding a user's `to_onnx` to what the layer's `apply` computes."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from timl_jax import _probes
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError, MissingExtraError
from timl_jax.interop._onnx import _runtime
from timl_jax.interop._onnx._writer import Writer
from timl_jax.layers import Context, Layer
from timl_jax.layers.internal import Arrays

_TOLERANCE = 1e-3


def check_hook(layer: Layer, params: Arrays, state: Arrays, shapes: Sequence[Shape], opset: int) -> None:
    """Refuse a hook that was written for a base class's `apply`, or whose nodes give other values."""
    if "to_onnx" not in next(vars(cls) for cls in type(layer).__mro__ if {"apply", "to_onnx"} & set(vars(cls))):
        raise ArgumentError("it has no ONNX form; give its class a to_onnx method")
    writer, ports = Writer(opset), {f"input {place}": shape for place, shape in enumerate(shapes)}
    y = layer.to_onnx(params, state, writer.graph(layer.name, shapes), *ports)
    if not isinstance(y, str):
        raise ArgumentError(f"its to_onnx must return the name that graph.op gives, not {type(y).__name__}")
    content = writer.model(ports, {"output": (y, layer.shape(*shapes))}).SerializeToString()
    inputs = [_probes.numbers((2, *shape), seed).astype(np.float32) for seed, shape in enumerate(shapes)]
    # Small and large values, and only positive ones for a layer that takes a root.
    cases = [*([factor * x for x in inputs] for factor in (1, 8, 300)), [np.abs(x) for x in inputs]]
    try:
        loaded = _runtime.session(content)
        results = [loaded.run(None, dict(zip(ports, case, strict=True)))[0] for case in cases]
    except MissingExtraError:
        raise
    except Exception as error:  # its errors have no common base
        cause = " ".join(str(error).split())
        raise ArgumentError(f"ONNX Runtime cannot run what its to_onnx writes at opset {opset}: {cause:.400}") from None
    params, state = jax.device_put((params, state))
    apply = jax.jit(functools.partial(layer.apply, params, state, Context(seed=jax.random.key(0))))
    for case, found in zip(cases, results, strict=True):
        with jax.default_matmul_precision("highest"):
            expected = np.asarray(apply(*case)[0], np.float32)
        if found.shape != expected.shape:
            raise ArgumentError(f"its to_onnx gives the shape {found.shape} where its apply gives {expected.shape}")
        # A formula may overflow for large values where another does not.
        compared = np.isfinite(expected) & (np.isfinite(found) | (case is cases[0]))
        gap = np.abs(found[compared] - expected[compared]).max(initial=0)
        if not gap <= _TOLERANCE * np.abs(expected[compared]).max(initial=0):
            raise ArgumentError(f"its to_onnx and its apply differ by {gap:.3g} on random input; both see NCHW")

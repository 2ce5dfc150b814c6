import contextlib
import importlib.util
import sys

import chex
import jax
import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from timl_jax import layers as L

eager_and_jit = chex.variants(with_jit=True, without_jit=True)

_NO_RUNTIME = sys.version_info >= (3, 15) and not importlib.util.find_spec("onnxruntime")
needs_onnx_runtime = pytest.mark.skipif(_NO_RUNTIME, reason="ONNX Runtime has no build for this Python yet")

TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Compare trees in NumPy, relative to the largest expected magnitude of each array.

    Probabilities are also compared value by value, each as closely as that tolerance on its logit allows.
    """
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)
        if _are_probabilities(wanted):
            spread = 1 - np.log(wanted[wanted > 1e-30].min())
            np.testing.assert_allclose(got, wanted, rtol=2 * tolerance * spread, atol=1e-30)


def _are_probabilities(values):
    """Tell whether an array may come from a sigmoid, or from a softmax along some axis."""
    if not (values > 1e-30).any() or not ((values >= 0) & (values <= 1)).all():
        return False
    return values.all() or any(np.allclose(values.sum(axis), 1) for axis in range(values.ndim))


def onnx_runtime():
    if _NO_RUNTIME:
        pytest.skip(needs_onnx_runtime.kwargs["reason"])
    return importlib.import_module("onnxruntime")


def cpu_mesh(name, axis_type=jax.sharding.AxisType.Explicit):
    """Four devices, whatever accelerator the machine has."""
    return jax.make_mesh((4,), (name,), axis_types=(axis_type,), devices=jax.devices("cpu"))


def in_layout(fn, layout):
    """Call an operator in `layout` on NCHW images, and give its images back as NCHW."""

    def call(x, *rest, **options):
        if layout == "NCHW":
            return fn(x, *rest, **options)
        result = fn(jax.numpy.moveaxis(x, -3, -1), *rest, layout=layout, **options)
        return jax.tree.map(lambda y: jax.numpy.moveaxis(y, -1, -3), result)

    return call


@contextlib.contextmanager
def refuses(match, builtin=Exception):
    """Expect one line from a TimlError that is also the given built-in error."""
    with pytest.raises(timl.TimlError, match=match) as caught:
        yield
    assert isinstance(caught.value, builtin)
    assert "\n" not in str(caught.value)


@contextlib.contextmanager
def compilations():
    """Collect one entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def tiny_net(classes=10, dropout=False):
    layers = [L.Conv(6, 3, bias=False), L.BatchNorm(), L.Relu(), L.MaxPool(2), *[L.Dropout(0.1)] * dropout]
    return timl.Net((1, 8, 8), [*layers, L.Dense(classes)])


def write_folder(root, data, names=None):
    """Write a Dataset of grey images as class folders of PNG files."""
    for row, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        folder = root / (names or data.class_names)[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(folder / f"{row:04}.png")
    return root


def idx_bytes(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = bytes([0, 0, code, array.ndim]) + b"".join(size.to_bytes(4, "big") for size in array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()

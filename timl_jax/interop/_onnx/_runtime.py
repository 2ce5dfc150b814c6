"""Running an exported graph in ONNX Runtime."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from timl_jax._checks import ArraySource
from timl_jax._extras import require
from timl_jax.model import Model, padded

if TYPE_CHECKING:
    import onnxruntime

_BATCH = 16


def session(content: bytes) -> onnxruntime.InferenceSession:
    """Load a file's bytes."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def raw_batches(model: Model, images: ArraySource, batch_size: int | None) -> Iterator[np.ndarray]:
    """Give images as the file takes them, in batches of one size. The last is filled up with copies."""
    size = batch_size or min(_BATCH, len(images))
    for start in range(0, len(images), size):
        yield np.asarray(model.transform.framing.array(padded(np.asarray(images[start : start + size]), size)), "f")


def main_output(content: bytes, model: Model, images: ArraySource) -> np.ndarray:
    """Give the last output of a model's file for some raw images."""
    loaded = session(content)
    (port,), name = loaded.get_inputs(), loaded.get_outputs()[-1].name
    batches = raw_batches(model, images, port.shape[0] if isinstance(port.shape[0], int) else None)
    return np.concatenate([loaded.run([name], {port.name: batch})[0] for batch in batches])[: len(images)]

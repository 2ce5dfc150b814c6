"""An exported graph in int8, by ONNX Runtime's quantiser."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._extras import require
from timl_jax.data import Dataset
from timl_jax.model.model import Model

CALIBRATION_IMAGES = 512


def calibration_rows(count: int) -> np.ndarray:
    """Choose the examples of a set of some size that calibrate: a seeded sample of the whole."""
    return np.sort(np.random.default_rng(0).permutation(count)[:CALIBRATION_IMAGES])


def calibration_images(model: Model, data: Dataset) -> np.ndarray:
    """Give the images to measure each value's range on."""
    if not isinstance(data, Dataset):
        raise DTypeError(f"int8 must be a Dataset to calibrate on, such as data.train; got {type(data).__name__}")
    if not len(data):
        raise ArgumentError("the data set to calibrate on is empty")
    model.check_images(images := np.asarray(data.images[calibration_rows(len(data))]))
    if not np.isfinite(images).all():
        raise ArgumentError("some images to calibrate on hold NaN or infinite pixels; leave them out")
    return images


def quantized(proto: Any, batches: Iterable[np.ndarray], in_float: Sequence[str]) -> Any:
    """Fold the batch normalisations, and write QDQ nodes with a scale for each filter, but for the nodes `in_float`."""
    onnx, tools = require("onnx", "onnx"), require("onnxruntime.quantization", "onnx")
    feeds = ({proto.graph.input[0].name: batch} for batch in batches)

    class Reader(tools.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        plain, folded, small = (str(Path(folder, f"{name}.onnx")) for name in ("plain", "folded", "small"))
        onnx.save(proto, plain)
        tools.quant_pre_process(plain, folded, skip_symbolic_shape=True)
        options = {"quant_format": tools.QuantFormat.QDQ, "per_channel": True, "nodes_to_exclude": list(in_float)}
        tools.quantize_static(folded, small, Reader(), **options)
        result = onnx.load(small)
    # The tools declare domains that no node uses, which other runtimes refuse.
    proto.graph.CopyFrom(result.graph)
    proto.graph.ClearField("value_info")
    return proto

"""An exported graph in int8, by ONNX Runtime's quantiser."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._extras import require
from timl_jax.data import Dataset
from timl_jax.interop._onnx import _runtime
from timl_jax.model import Model
from timl_jax.net import INPUT

if TYPE_CHECKING:
    import onnx

CALIBRATION_IMAGES, _JUDGES = 512, 128
# A value's range is that over all batches of some size, or the mean of theirs, which leaves out rare extremes.
_RANGES = [(16, False), (16, True), (2, True)]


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


def quantized(proto: onnx.ModelProto, model: Model, images: np.ndarray, in_float: Sequence[str]) -> onnx.ModelProto:
    """Fold the batch normalisations, and write QDQ nodes with a scale for each filter, but for the nodes `in_float`.

    Of the `_RANGES`, it keeps the one whose output is nearest to the float one.
    """
    onnx, tools = require("onnx", "onnx"), require("onnxruntime.quantization", "onnx")
    images = images[np.random.default_rng(0).permutation(len(images))]
    expected = _runtime.main_output(proto.SerializeToString(), model, judges := images[:_JUDGES])

    class Reader(tools.CalibrationDataReader):  # type: ignore[name-defined]
        def __init__(self, batch_size: int) -> None:
            self.feeds = ({INPUT: batch} for batch in _runtime.raw_batches(model, images, batch_size))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    def error(content: bytes) -> float:
        return np.nansum(np.square(_runtime.main_output(content, model, judges) - expected))

    with tempfile.TemporaryDirectory() as folder:
        plain, folded, small = (str(Path(folder, f"{name}.onnx")) for name in ("plain", "folded", "small"))
        onnx.save(proto, plain)
        tools.quant_pre_process(plain, folded, skip_symbolic_shape=True)

        def candidate(batch_size: int, averaged: bool) -> bytes:
            options = {"quant_format": tools.QuantFormat.QDQ, "per_channel": True, "nodes_to_exclude": list(in_float)}
            extras = {"CalibMovingAverage": averaged}
            tools.quantize_static(folded, small, Reader(batch_size), **options, extra_options=extras)
            _unsign_first_weights((result := onnx.load(small)).graph)
            return result.SerializeToString()

        best = onnx.load_model_from_string(min(itertools.starmap(candidate, _RANGES), key=error))
    # The tools declare domains that no node uses, which other runtimes refuse.
    proto.graph.CopyFrom(best.graph)
    proto.graph.ClearField("value_info")
    return proto


def _unsign_first_weights(graph: onnx.GraphProto) -> None:
    """Store the weights that read the image as uint8, with the same values.

    Without VNNI, an x86 CPU adds pairs of products with int8 weights in 16 bits, and bright pixels overflow those.
    """
    numbers, arrays = require("onnx", "onnx").numpy_helper, {each.name: each for each in graph.initializer}
    weights = {n.output[0]: n for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] in arrays}
    products = (n for n in graph.node if n.op_type in ("Conv", "Gemm", "MatMul") and n.input[1] in weights)
    for product in itertools.islice(products, 1):
        for name in weights[product.input[1]].input[::2]:  # the integers, and their zero
            arrays[name].CopyFrom(numbers.from_array(numbers.to_array(arrays[name]).view(np.uint8) ^ 128, name))

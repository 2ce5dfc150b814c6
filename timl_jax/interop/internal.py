"""What the other packages use of `interop`, beside its public names. It may change in any release."""

from timl_jax.interop._onnx._exporting import OPSET, serialized
from timl_jax.interop._onnx._quantize import CALIBRATION_IMAGES, calibration_rows
from timl_jax.interop._onnx._runtime import main_output
from timl_jax.interop._torch import IMAGENET_SHAPE, load_imagenet_weights, preprocessing

__all__ = [
    "CALIBRATION_IMAGES",
    "IMAGENET_SHAPE",
    "OPSET",
    "calibration_rows",
    "load_imagenet_weights",
    "main_output",
    "preprocessing",
    "serialized",
]

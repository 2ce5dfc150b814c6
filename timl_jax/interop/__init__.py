"""Models in and out: Caffe and ONNX in, and ONNX out. Pretrained nets come through `timl.models`."""

from timl_jax.interop._caffe._loading import load_caffe
from timl_jax.interop._onnx._exporting import export_onnx
from timl_jax.interop._onnx._importing import load_onnx

__all__ = ["export_onnx", "load_caffe", "load_onnx"]

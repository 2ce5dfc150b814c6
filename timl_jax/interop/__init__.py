"""Models in and out: Caffe and ONNX in, and ONNX out. Pretrained nets come through `timl.models`."""

from timl_jax.interop._caffe import load_caffe
from timl_jax.interop._onnx.export import export_onnx
from timl_jax.interop._onnx.load import load_onnx

__all__ = ["export_onnx", "load_caffe", "load_onnx"]

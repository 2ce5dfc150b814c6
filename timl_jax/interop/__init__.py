"""Weights in and out: Caffe models in, and ONNX out. Pretrained ResNets come through `timl.models`."""

from timl_jax.interop._caffe import load_caffe
from timl_jax.interop._onnx import export_onnx

__all__ = ["export_onnx", "load_caffe"]

"""The layers of a `Net`, and the contract for writing your own."""

from timl_jax.layers._activations import (
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Linear,
    LogSoftmax,
    PRelu,
    Relu,
    Relu6,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Tanh,
)
from timl_jax.layers._arithmetic import Affine, Clip, Function, Power, Quantize, Reduce
from timl_jax.layers._contract import Context, Layer
from timl_jax.layers._merging import Add, Concat, MatMul, Maximum, Multiply
from timl_jax.layers._noise import Dropout, NoisyRelu
from timl_jax.layers._normalizing import LRN, BatchNorm, GroupNorm, LayerNorm, Scale
from timl_jax.layers._onnx_graph import OnnxGraph
from timl_jax.layers._pooling import GlobalMeanPool, MaxPool, MeanPool
from timl_jax.layers._resizing import Crop, Pad, Resize, Upsample
from timl_jax.layers._shaping import ChannelShuffle, Flatten, Gather, Reshape, Slice, Transpose
from timl_jax.layers._weighted import Conv, ConvTranspose, Dense

__all__ = [
    "LRN",
    "Add",
    "Affine",
    "BatchNorm",
    "ChannelShuffle",
    "Clip",
    "Concat",
    "Context",
    "Conv",
    "ConvTranspose",
    "Crop",
    "Dense",
    "Dropout",
    "Elu",
    "Flatten",
    "Function",
    "Gather",
    "Gelu",
    "GlobalMeanPool",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "Layer",
    "LayerNorm",
    "LeakyRelu",
    "Linear",
    "LogSoftmax",
    "MatMul",
    "MaxPool",
    "Maximum",
    "MeanPool",
    "Multiply",
    "NoisyRelu",
    "OnnxGraph",
    "PRelu",
    "Pad",
    "Power",
    "Quantize",
    "Reduce",
    "Relu",
    "Relu6",
    "Reshape",
    "Resize",
    "Scale",
    "Sigmoid",
    "Silu",
    "Slice",
    "Softmax",
    "Softplus",
    "Tanh",
    "Transpose",
    "Upsample",
]

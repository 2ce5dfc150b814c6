"""The layers of a `Net`, and the contract for writing your own."""

from timl_jax.layers._activations import (
    Dropout,
    LeakyRelu,
    Linear,
    NoisyRelu,
    PRelu,
    Relu,
    Sigmoid,
    Softmax,
    Softplus,
    Tanh,
)
from timl_jax.layers._contract import Context, Layer
from timl_jax.layers._merging import Add, Concat, Maximum, Multiply
from timl_jax.layers._normalizing import LRN, BatchNorm, Scale
from timl_jax.layers._pooling import GlobalMeanPool, MaxPool, MeanPool
from timl_jax.layers._shaping import Flatten, Reshape, Upsample
from timl_jax.layers._weighted import Conv, ConvTranspose, Dense

__all__ = [
    "LRN",
    "Add",
    "BatchNorm",
    "Concat",
    "Context",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalMeanPool",
    "Layer",
    "LeakyRelu",
    "Linear",
    "MaxPool",
    "Maximum",
    "MeanPool",
    "Multiply",
    "NoisyRelu",
    "PRelu",
    "Relu",
    "Reshape",
    "Scale",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Upsample",
]

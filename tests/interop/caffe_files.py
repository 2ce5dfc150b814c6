"""A small Caffe net, with its weights."""

import numpy as np

from tests.helpers import normal

HEADER = 'input: "data" input_shape { dim: 1 dim: 2 dim: 6 dim: 6 }\n'
RESIDUAL = f"""{HEADER}
layer {{ name: "fork" type: "Split" bottom: "data" top: "a" top: "b" }}  # a comment
layer {{ name: "conv" type: "Convolution" bottom: "a" top: "c"
        convolution_param {{ num_output: 2 kernel_size: 3 pad: 1 group: 2 bias_term: false
                             weight_filler {{ value: 3 }} }} }}
layer {{ name: "norm" type: "BatchNorm" bottom: "c" top: "c" }}
layer {{ name: "scale" type: "Scale" bottom: "c" top: "c" scale_param {{ bias_term: true }} }}
layer {{ name: "prelu" type: "PReLU" bottom: "c" top: "c" }}
layer {{ name: "noise" type: "TanH" bottom: "c" top: "c" include {{ phase: TRAIN }} }}
layer {{ name: "sum" type: "Eltwise" bottom: "b" bottom: "c" top: "d" eltwise_param {{ coeff: 1 coeff: -2 }} }}
layer {{ name: "lrn" type: "LRN" bottom: "d" top: "e" lrn_param {{ norm_region: WITHIN_CHANNEL local_size: 3 k: 9 }} }}
layer {{ name: "both" type: "Concat" bottom: "e" bottom: "data" top: "f" }}
"""
BLOBS = {
    "conv": [normal(2, 1, 3, 3)],
    "norm": [np.float32([4, 8]), np.float32([16, 36]), np.float32([4])],
    "scale": [np.float32([2, 3]), np.float32([-1, 1])],
    "prelu": [np.float32([0.1, 0.2])],
    "absent from the prototxt": [np.float32([1])],
}


def caffemodel(layers):
    """Encode weights in protobuf's wire format by hand, independently of the schema under test."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    def blob(array):
        shape = field(7, field(1, b"".join(map(varint, array.shape)))) if array.shape else b""
        return field(7, field(5, array.tobytes()) + shape)

    return b"".join(field(100, field(1, name.encode()) + b"".join(map(blob, blobs))) for name, blobs in layers.items())

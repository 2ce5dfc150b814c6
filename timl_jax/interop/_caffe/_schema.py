"""The part of Caffe's protobuf schema that is needed here, and the reading of its three kinds of file.

A field is `name:type`, then `*` if it repeats, `=default`, and `#number` where binary files need it.
`A|B` is an enum. A prototxt that uses any other field is refused, since it might change the result.
"""

import functools
import re
from typing import Any

import numpy as np

from timl_jax._errors import FormatError
from timl_jax._extras import require
from timl_jax._files import PathLike, reading

Message = Any  # the classes are made from the schema on first use, so no checker knows their fields

# The old format's layer types that are supported, under their new names, and then the rest.
OLD_TYPES = {
    **{name.upper(): name for name in "Accuracy BNLL Concat Convolution Data Deconvolution Dropout Eltwise".split()},
    **{name.upper(): name for name in "Flatten LRN Pooling ReLU Sigmoid Silence Slice Softmax Split TanH".split()},
    "EUCLIDEAN_LOSS": "EuclideanLoss",
    "HDF5_DATA": "HDF5Data",
    "IMAGE_DATA": "ImageData",
    "INNER_PRODUCT": "InnerProduct",
    "MEMORY_DATA": "MemoryData",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
}
_OTHER_OLD_TYPES = (
    "ABSVAL|ARGMAX|CONTRASTIVE_LOSS|DUMMY_DATA|EXP|HDF5_OUTPUT|HINGE_LOSS|IM2COL|INFOGAIN_LOSS|"
    "MULTINOMIAL_LOGISTIC_LOSS|MVN|POWER|SIGMOID_CROSS_ENTROPY_LOSS|THRESHOLD|WINDOW_DATA"
)

_ENGINE = "engine:DEFAULT|CAFFE|CUDNN"
_SIDES = "kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32 pad_h:uint32 pad_w:uint32"
_WEIGHTED = "num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler axis:int32=1"
_LAYER = """name:string bottom:string* top:string* include:Rule* exclude:Rule* loss_weight:float*
    transform_param:Transform data_param:Source image_data_param:Source hdf5_data_param:Source
    memory_data_param:Source accuracy_param:Score loss_param:Score convolution_param:Convolution
    inner_product_param:InnerProduct pooling_param:Pooling lrn_param:Lrn dropout_param:Dropout relu_param:Relu
    eltwise_param:Eltwise concat_param:Concat slice_param:Slice softmax_param:Axis sigmoid_param:Axis tanh_param:Axis"""

_MESSAGES = {
    "Shape": "dim:int64*#1",
    "Blob": "num:int32#1 channels:int32#2 height:int32#3 width:int32#4 data:float*#5 shape:Shape#7 "
    "double_data:double*#8",
    "OldWeights": "name:string#4 blobs:Blob*#6",
    "NewWeights": "name:string#1 blobs:Blob*#7",
    "Weights": "layers:OldWeights*#2 layer:NewWeights*#100",
    "Net": "name:string input:string* input_dim:int32* input_shape:Shape* force_backward:bool debug_info:bool "
    "state:Rule layers:OldLayer* layer:Layer*",
    "OldLayer": f"{_LAYER} type:NONE|{'|'.join(OLD_TYPES)}|{_OTHER_OLD_TYPES} "
    "blobs_lr:float* weight_decay:float* param:string*",
    "Layer": f"{_LAYER} type:string phase:TRAIN|TEST param:Param* propagate_down:bool* input_param:Input "
    "batch_norm_param:BatchNorm scale_param:Scale prelu_param:PRelu flatten_param:Flatten "
    "reshape_param:Reshape crop_param:Crop",
    "Rule": "phase:TRAIN|TEST",
    "Param": "name:string lr_mult:float decay_mult:float",
    "Input": "shape:Shape*",
    "Transform": "scale:float=1 mirror:bool crop_size:uint32 mean_file:string mean_value:float* "
    "force_color:bool force_gray:bool",
    "Source": "source:string batch_size:uint32 backend:LEVELDB|LMDB rand_skip:uint32 prefetch:uint32 shuffle:bool "
    "root_folder:string new_height:uint32 new_width:uint32 is_color:bool=true channels:uint32 height:uint32 "
    "width:uint32 scale:float=1 mean_file:string crop_size:uint32 mirror:bool",
    "Score": "top_k:uint32 ignore_label:int32 normalize:bool normalization:FULL|VALID|BATCH_SIZE|NONE",
    "Filler": "type:string=constant value:double min:double max:double=1 mean:double std:double=1 sparse:int32=-1 "
    "variance_norm:FAN_IN|FAN_OUT|AVERAGE",
    "Convolution": f"{_WEIGHTED} {_SIDES} {_ENGINE} kernel_size:uint32* stride:uint32* pad:uint32* "
    "dilation:uint32* group:uint32=1",
    "InnerProduct": f"{_WEIGHTED} transpose:bool",
    "Pooling": f"{_SIDES} {_ENGINE} pool:MAX|AVE|STOCHASTIC kernel_size:uint32* stride:uint32* pad:uint32* "
    "global_pooling:bool round_mode:CEIL|FLOOR ceil_mode:bool=true",
    "Lrn": f"{_ENGINE} local_size:uint32=5 alpha:double=1 beta:double=0.75 k:double=1 "
    "norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL",
    "Dropout": "dropout_ratio:double=0.5",
    "Relu": f"{_ENGINE} negative_slope:double",
    "PRelu": "filler:Filler channel_shared:bool",
    "Eltwise": "operation:PROD|SUM|MAX=SUM coeff:double* stable_prod_grad:bool",
    "Concat": "axis:int32=1 concat_dim:uint32=1",
    "Axis": f"{_ENGINE} axis:int32=1",
    "Flatten": "axis:int32=1 end_axis:int32=-1",
    "Slice": "axis:int32=1 slice_dim:uint32=1 slice_point:uint32*",
    "Reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "Crop": "axis:int32=2 offset:uint32*",
    "BatchNorm": "use_global_stats:bool=true moving_average_fraction:double eps:double=1e-5",
    "Scale": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
}


@functools.cache
def _classes() -> dict[str, type[Message]]:
    descriptors = require("google.protobuf.descriptor_pb2", "caffe")
    file, kinds = descriptors.FileDescriptorProto(name="caffe.proto"), descriptors.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for place, spec in enumerate(fields.split(), 1):
            name, kind, repeats, default, number = re.findall(r"(\w+):([\w|]+)(\*?)=?([^#]*)#?(\d*)", spec)[0]
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = message.field.add(
                name=name, number=int(number or place), label=label, default_value=default or None
            )
            if "|" in kind:
                values = [{"name": value, "number": index} for index, value in enumerate(kind.split("|"))]
                field.type, field.type_name = (
                    kinds.TYPE_ENUM,
                    message.enum_type.add(name=name.title(), value=values).name,
                )
            elif kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return require("google.protobuf.message_factory", "caffe").GetMessages([file])


def enum_name(message: Message, field: str) -> str:
    """Give an enum field's value by name."""
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def kind_of(layer: Message) -> str:
    """Give a layer's type, under its new name if it has an old one."""
    return layer.type if isinstance(layer.type, str) else OLD_TYPES.get(name := enum_name(layer, "type"), name)


def read_prototxt(path: PathLike, *, strict: bool) -> Message:
    """Parse a net's definition. Unless `strict`, unknown fields are passed over."""
    text_format = require("google.protobuf.text_format", "caffe")
    with reading(path, "a prototxt") as resolved:
        text = resolved.read_text("utf-8-sig", errors="replace")
    try:
        return text_format.Parse(text, _classes()["Net"](), allow_unknown_field=not strict)
    except RecursionError:
        raise FormatError(f"{path} is not a prototxt: its blocks are nested too deeply") from None
    except text_format.ParseError as error:
        raise FormatError(
            f"{path} is not a prototxt, or has an option that is not supported: {ascii(str(error))[1:-1]:.300}"
        ) from None


def read_weights(path: PathLike) -> dict[str, list[np.ndarray]]:
    """Read a caffemodel's blobs by layer name."""
    weights = _classes()["Weights"]()
    with reading(path, "a caffemodel") as resolved:
        data = resolved.read_bytes()
    if data.startswith(b"\x89HDF"):
        raise FormatError(f"{path} holds HDF5 weights; have Caffe save them as a binary caffemodel (BINARYPROTO)")
    try:
        weights.MergeFromString(data)
    except require("google.protobuf.message", "caffe").DecodeError:
        whole = [layer.name for layer in (*weights.layers, *weights.layer) if layer.name]
        where = f" at or after layer {whole[-1]!r}" if whole else ""
        raise FormatError(f"{path} is not a caffemodel, or is truncated or corrupt{where}") from None
    return {
        layer.name: [_array(blob, f"layer {layer.name!r} in {path}") for blob in layer.blobs]
        for layer in (*weights.layers, *weights.layer)
        if layer.blobs
    }


def read_blob(path: PathLike) -> np.ndarray:
    """Read a binaryproto, such as a mean image."""
    with reading(path, "a binaryproto", require("google.protobuf.message", "caffe").DecodeError) as resolved:
        return _array(_classes()["Blob"].FromString(resolved.read_bytes()), str(path))


def _array(blob: Message, name: str) -> np.ndarray:
    shape = tuple(blob.shape.dim) if blob.HasField("shape") else (blob.num, blob.channels, blob.height, blob.width)
    shape = shape if any(shape) else ()  # Caffe writes no shape for a scalar, such as a shared slope
    values = np.asarray(blob.data or blob.double_data, np.float32)
    if not values.size or values.size != np.prod(shape, dtype=float) or min(shape, default=1) < 0:
        raise FormatError(f"{name} is truncated or corrupt: it has {values.size} values for the shape {shape}")
    return values.reshape(shape)

"""From image files to a trained, saved and exported convolutional network, in plain JAX."""

from timl_jax import augment, blas, data, init, interop, layers, models, plot, random, vector
from timl_jax._devices import allocate, device, devices, free, put
from timl_jax._errors import TimlError
from timl_jax._plan import Plan, plan
from timl_jax._timer import Timer
from timl_jax.model.evaluation import Evaluation
from timl_jax.model.file import load, load_train_state, save
from timl_jax.model.model import Model
from timl_jax.model.state import TrainState
from timl_jax.net.net import Net
from timl_jax.ops.activations import (
    linear,
    noisy_relu,
    relu,
    relu_derivative,
    sigmoid,
    sigmoid_derivative,
    softmax,
    softplus,
    tanh,
    tanh_derivative,
)
from timl_jax.ops.batch_norm import batch_norm, batch_norm_stats, merge_batch_norm_stats
from timl_jax.ops.columns import col2im, im2col, im2col_indices
from timl_jax.ops.conv.convolution import conv2d, conv2d_transpose, convolve2d, correlate2d
from timl_jax.ops.costs import cross_entropy, mean_square_error, multinomial_cross_entropy
from timl_jax.ops.dropout import dropout, undo_dropout
from timl_jax.ops.lrn import lrn, lrn_with_denominator, undo_lrn
from timl_jax.ops.pooling import max_pool, mean_pool, undo_mean_pool
from timl_jax.ops.ranking import count_correct, top_n
from timl_jax.ops.remainder import remainder, remainder_inplace
from timl_jax.ops.unpooling import max_pool_with_indices, max_unpool, undo_max_pool
from timl_jax.rewriting.accelerate import accelerate
from timl_jax.train.fit import fit
from timl_jax.train.history import History
from timl_jax.train.step import make_train_step

__all__ = [
    "Evaluation",
    "History",
    "Model",
    "Net",
    "Plan",
    "Timer",
    "TimlError",
    "TrainState",
    "accelerate",
    "allocate",
    "augment",
    "batch_norm",
    "batch_norm_stats",
    "blas",
    "col2im",
    "conv2d",
    "conv2d_transpose",
    "convolve2d",
    "correlate2d",
    "count_correct",
    "cross_entropy",
    "data",
    "device",
    "devices",
    "dropout",
    "fit",
    "free",
    "im2col",
    "im2col_indices",
    "init",
    "interop",
    "layers",
    "linear",
    "load",
    "load_train_state",
    "lrn",
    "lrn_with_denominator",
    "make_train_step",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "mean_pool",
    "mean_square_error",
    "merge_batch_norm_stats",
    "models",
    "multinomial_cross_entropy",
    "noisy_relu",
    "plan",
    "plot",
    "put",
    "random",
    "relu",
    "relu_derivative",
    "remainder",
    "remainder_inplace",
    "save",
    "sigmoid",
    "sigmoid_derivative",
    "softmax",
    "softplus",
    "tanh",
    "tanh_derivative",
    "top_n",
    "undo_dropout",
    "undo_lrn",
    "undo_max_pool",
    "undo_mean_pool",
    "vector",
]

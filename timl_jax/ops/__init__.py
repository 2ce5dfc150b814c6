"""Operators: pure functions of arrays, one family a file."""

from timl_jax.ops._activations import (
    FUSIBLE,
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
from timl_jax.ops._batch_norm import batch_norm, batch_norm_stats, merge_batch_norm_stats
from timl_jax.ops._columns import col2im, im2col, im2col_indices
from timl_jax.ops._conv._convolution import conv2d, conv2d_transpose, convolve2d, correlate2d
from timl_jax.ops._conv._methods import CONV_METHODS, ConvMethod
from timl_jax.ops._conv._primitive import convolve
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._costs import (
    binary_cross_entropy_terms,
    cross_entropy,
    cross_entropy_terms,
    mean_square_error,
    multinomial_cross_entropy,
    square_error_terms,
)
from timl_jax.ops._dropout import dropout, undo_dropout
from timl_jax.ops._ends import image_means, standardize
from timl_jax.ops._example_norms import group_norm, layer_norm
from timl_jax.ops._finish import finish, finish_by_batch
from timl_jax.ops._layout import NHWC, Layout, along, channels_first, channels_last
from timl_jax.ops._lrn import Neighbours, lrn, lrn_over, lrn_with_denominator, undo_lrn
from timl_jax.ops._moments import Population
from timl_jax.ops._native import is_whole
from timl_jax.ops._operator import KEEPS_WIDTH, hashable, keeps_width, operator, width_scope
from timl_jax.ops._pooling import max_pool, mean_pool, pooled, undo_mean_pool
from timl_jax.ops._ranking import count_correct, label_rank, top_n
from timl_jax.ops._reductions import pooling_passes
from timl_jax.ops._remainder import remainder, remainder_inplace
from timl_jax.ops._resize import Alignment, Border, ResizeMethod, Stretch, resize
from timl_jax.ops._taps import take
from timl_jax.ops._unpooling import max_pool_with_indices, max_unpool, undo_max_pool

__all__ = [
    "CONV_METHODS",
    "FUSIBLE",
    "KEEPS_WIDTH",
    "NHWC",
    "Alignment",
    "Border",
    "ConvMethod",
    "Layout",
    "Neighbours",
    "Population",
    "Problem",
    "ResizeMethod",
    "Stretch",
    "along",
    "batch_norm",
    "batch_norm_stats",
    "binary_cross_entropy_terms",
    "channels_first",
    "channels_last",
    "col2im",
    "conv2d",
    "conv2d_transpose",
    "convolve",
    "convolve2d",
    "correlate2d",
    "count_correct",
    "cross_entropy",
    "cross_entropy_terms",
    "dropout",
    "finish",
    "finish_by_batch",
    "group_norm",
    "hashable",
    "im2col",
    "im2col_indices",
    "image_means",
    "is_whole",
    "keeps_width",
    "label_rank",
    "layer_norm",
    "linear",
    "lrn",
    "lrn_over",
    "lrn_with_denominator",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "mean_pool",
    "mean_square_error",
    "merge_batch_norm_stats",
    "multinomial_cross_entropy",
    "noisy_relu",
    "operator",
    "pooled",
    "pooling_passes",
    "relu",
    "relu_derivative",
    "remainder",
    "remainder_inplace",
    "resize",
    "sigmoid",
    "sigmoid_derivative",
    "softmax",
    "softplus",
    "square_error_terms",
    "standardize",
    "take",
    "tanh",
    "tanh_derivative",
    "top_n",
    "undo_dropout",
    "undo_lrn",
    "undo_max_pool",
    "undo_mean_pool",
    "width_scope",
]

"""Float32 loops for one shape, written in Python and compiled for the CPU at hand.

`_language` is what they are written in, `_kernel` what they are made of, and `_machine`, `_threads` and `_bridge` run
them inside XLA. Each other file is a kernel. Nothing here knows of layers, or of derivatives.
"""

from timl_jax.kernels._bridge import Launch, cpu_target, launcher
from timl_jax.kernels._chain_choice import fastest_packed
from timl_jax.kernels._columns import Columns
from timl_jax.kernels._conv._chain import ConvChain, PackedKernel
from timl_jax.kernels._conv._convolution import OIHW, Convolution, on_the_diagonal
from timl_jax.kernels._conv._toom_cook import LARGEST_TILE, PRECISE_TILE
from timl_jax.kernels._depthwise import WIDEST_DEPTHWISE, depthwise_fits, depthwise_kernel
from timl_jax.kernels._ends import image_means_kernel, standardize_kernel
from timl_jax.kernels._finish import Finish
from timl_jax.kernels._kernel import LINE, Buffer, Kernel, Target, blocks
from timl_jax.kernels._layer_norm import LayerNormKernels
from timl_jax.kernels._lrn import LrnKernels
from timl_jax.kernels._machine import host
from timl_jax.kernels._moments import moments_kernel
from timl_jax.kernels._planes import Planes
from timl_jax.kernels._pool import Pool
from timl_jax.kernels._ranking import ranking_fits, ranking_kernel
from timl_jax.kernels._remainder import remainder_kernel
from timl_jax.kernels._resample import Taps, resample_kernel
from timl_jax.kernels._scatter import scatter_kernel

__all__ = [
    "LARGEST_TILE",
    "LINE",
    "OIHW",
    "PRECISE_TILE",
    "WIDEST_DEPTHWISE",
    "Buffer",
    "Columns",
    "ConvChain",
    "Convolution",
    "Finish",
    "Kernel",
    "Launch",
    "LayerNormKernels",
    "LrnKernels",
    "PackedKernel",
    "Planes",
    "Pool",
    "Taps",
    "Target",
    "blocks",
    "cpu_target",
    "depthwise_fits",
    "depthwise_kernel",
    "fastest_packed",
    "host",
    "image_means_kernel",
    "launcher",
    "moments_kernel",
    "on_the_diagonal",
    "ranking_fits",
    "ranking_kernel",
    "remainder_kernel",
    "resample_kernel",
    "scatter_kernel",
    "standardize_kernel",
]

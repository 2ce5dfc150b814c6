"""The choice of a kernel for a convolution at test, whose weights are packed once."""

import dataclasses
import math
from collections.abc import Iterator

from timl_jax._windows import Slide
from timl_jax.kernels._conv import _planning, _tiled
from timl_jax.kernels._conv._chain import ConvChain, PackedKernel
from timl_jax.kernels._conv._convolution import on_the_diagonal
from timl_jax.kernels._conv._direct import packed_direct
from timl_jax.kernels._conv._tiled import packed_tiled
from timl_jax.kernels._depthwise import depthwise_fits, packed_depthwise
from timl_jax.kernels._kernel import Target

# The cycles for each vector of an image that must go through a pass of its own, and for each value to transpose.
_PASS, _TRANSPOSE = 4, 2


def fastest_packed(chain: ConvChain, target: Target, tile: int) -> PackedKernel:
    """Choose among plain sums and Winograd's tiles up to a size.

    The result's own chain may lack the gate or the pooling, or take NHWC for `planar`. That is then the caller's work.
    """
    x, y = (math.prod(chain.convolution.shapes[name]) for name in "xy")

    def cycles(packed: PackedKernel) -> float:
        own = packed.chain
        passes = x * (own.gated != chain.gated) + y * (own.pool != chain.pool)
        return packed.kernel.cycles + passes * _PASS / target.lanes + x * _TRANSPOSE * (own.planar != chain.planar)

    return min(packed_candidates(chain, target, tile), key=cycles)


def packed_candidates(chain: ConvChain, target: Target, tile: int) -> Iterator[PackedKernel]:
    """List the kernels that could win."""
    convolution, bare = chain.convolution, dataclasses.replace(chain, planar=False, gated=False, pool=None)
    if depthwise_fits(convolution):
        yield packed_depthwise(bare, target)
        return
    pointwise = all(slide == Slide.over_each(slide.size) for slide in convolution.windows)
    if convolution.groups == 1:
        gated = chain.gated and pointwise and not chain.planar
        for pool in {None: None, chain.pool if chain.patch else None: None}:
            if found := packed_direct(dataclasses.replace(chain, gated=gated, pool=pool), target):
                yield found
    merged = convolution.narrow_groups(target.lanes)
    wider = dataclasses.replace(convolution, groups=convolution.groups // merged)
    for pair in wider.tilings(tile):
        option = wider.option(pair, target, packed=True)
        pool = chain.pool if _tiled.can_pool(chain, option) else None
        found = packed_tiled(
            dataclasses.replace(bare, convolution=wider, pool=pool), option, int(_planning.cycles(option.work).argmin())
        )
        yield found._replace(arrange=lambda weights: on_the_diagonal(weights, convolution.groups, merged).ravel())

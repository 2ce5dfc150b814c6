"""The layer that a net's lowering puts in place of a convolution and its neighbours, for weights that stay the same."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from timl_jax._checks import Shape
from timl_jax.kernels import ConvChain, Launch, PackedKernel, Target, fastest_packed, launcher
from timl_jax.layers._contract import Arrays, Context, Layer
from timl_jax.ops import channels_first, pooled


class Unlinked(Exception):
    """A kernel cannot be linked, of which the user has been warned."""


class Launches(NamedTuple):
    """A kernel, and the compiled forms of it and of its weights' transform."""

    packed: PackedKernel
    run: Launch
    transform: Launch | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedConv(Layer, layout="NHWC"):
    """A chain, on a CPU and at test. Its inputs are the image, then any residual, then any gate.

    Its one parameter is the `store` of a net's packed weights, of which its own start at a `line`. The image is
    reshaped to fit, and the result to `output`.
    """

    chain: ConvChain
    target: Target
    tile: int
    output: Shape
    line: int = 0

    @functools.cached_property
    def launches(self) -> Launches:
        """Its kernels. If they cannot be linked, this raises `Unlinked`."""
        return _launches(self.chain, self.target, self.tile)

    def shape(self, *shapes: Shape) -> Shape:
        return self.output

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        (packed, run, _), chain, (x, *rest) = self.launches, self.chain, inputs
        if chain.gated and not packed.chain.gated:
            x = x * rest.pop()
        x = channels_first(x) if packed.chain.planar else x
        arrays = zip([x, *rest], packed.kernel.inputs[2:], strict=True)
        (y,) = run(params["store"], np.int32(self.line), *(array.reshape(buffer.shape) for array, buffer in arrays))
        if chain.pool and not packed.chain.pool:
            y = pooled(y, chain.pool, "NHWC")
        return y.reshape(len(y), *self.output[1:], self.output[0]), state


@functools.lru_cache(maxsize=1024)
def _launches(chain: ConvChain, target: Target, tile: int) -> Launches:
    packed = fastest_packed(chain, target, tile)
    run, transform = launcher(packed.kernel), launcher(packed.transform) if packed.transform else None
    if run is None or (packed.transform and transform is None):
        raise Unlinked
    return Launches(packed, run, transform)

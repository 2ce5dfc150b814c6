"""Normalisation over the last axis, `y = (x - mean) / sqrt(variance + eps) · scale + bias`, and its gradients."""

import dataclasses
import math
from collections.abc import Callable

from timl_jax.kernels._kernel import Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable
from timl_jax.kernels._pixels import Channels, Sums, item_pixels


@dataclasses.dataclass(frozen=True)
class LayerNormKernels:
    """The kernels for an `x` of some shape."""

    shape: tuple[int, ...]
    eps: float

    def forward(self, target: Target) -> Kernel:
        """Give the kernel from `x`, `scale` and `bias` to `y`."""
        count, pixels = self.shape[-1], math.prod(self.shape[:-1])
        channels, step = Channels(count, target.lanes), item_pixels(count)

        def body(
            code: Code, item: Index, scratch: Pointer, x: Pointer, scale: Pointer, bias: Pointer, y: Pointer
        ) -> None:
            for pixel in code.range(*Span.of(item, step, pixels)):
                standardized, _ = self._standardizer(x + pixel * count)
                for block in code.range(channels.blocks):
                    loaded = (channels.load(each, block) for each in (x + pixel * count, scale, bias))
                    vectors = [standardized(a) * gain + offset for a, gain, offset in zip(*loaded, strict=True)]
                    channels.store(y + pixel * count, block, vectors)

        whole, row = Buffer(self.shape), Buffer(self.shape[-1:])
        return Kernel("layer_norm", [whole, row, row], [whole], [Stage((blocks(pixels, step),), body)], pixels * count)

    def backward(self, target: Target) -> Kernel:
        """Give the kernel from `x`, `scale` and the cotangent to the gradients of `x`, `scale` and `bias`."""
        count, channels = self.shape[-1], Channels(self.shape[-1], target.lanes)
        sums = Sums(channels, 2, math.prod(self.shape[:-1]))

        def body(code: Code, part: Index, scratch: Pointer, *buffers: Pointer) -> None:
            scale, shared = buffers[1], buffers[-1]
            for pixel in code.range(*sums.begin(shared, part)):
                x, cotangent, d_x = (buffers[place] + pixel * count for place in (0, 2, 3))
                standardized, invstd = self._standardizer(x)
                level = self._mean(lambda g, gain: g * gain, cotangent, scale)
                slope = self._mean(lambda a, g, gain, unit=standardized: g * gain * unit(a), x, cotangent, scale)
                for block in code.range(channels.blocks):
                    units = [*map(standardized, channels.load(x, block))]
                    gs, gains = channels.load(cotangent, block), channels.load(scale, block)
                    terms = zip(units, gs, gains, strict=True)
                    channels.store(d_x, block, [(g * gain - level - u * slope) * invstd for u, g, gain in terms])
                    sums.add(shared, part, 0, block, [u * g for u, g in zip(units, gs, strict=True)])
                    sums.add(shared, part, 1, block, gs)

        def total(code: Code, block: Index, scratch: Pointer, *buffers: Pointer) -> None:
            for row, output in enumerate(buffers[4:6]):
                channels.store(output, block, [each.astype("float") for each in sums.total(buffers[-1], row, block)])

        whole, row = Buffer(self.shape), Buffer(self.shape[-1:])
        stages, cycles = [Stage((sums.parts,), body), Stage((channels.blocks,), total)], 2 * math.prod(self.shape)
        return Kernel("layer_norm_backward", [whole, row, whole], [whole, row, row], stages, cycles, sums.floats)

    def _standardizer(self, pixel: Pointer) -> tuple[Callable[[Value], Value], Value]:
        """Give the function that standardises a pixel's vectors, and the factor in it."""
        origin = pixel.scalar().splat()  # a large mean then costs no accuracy
        rest = self._mean(lambda x: x - origin, pixel)
        variance = self._mean(lambda x: (centred := x - origin - rest) * centred, pixel)
        invstd = (1 / (variance.lane(0) + self.eps).apply("sqrt")).splat()
        return lambda x: (x - origin - rest) * invstd, invstd

    def _mean(self, term: Callable[..., Value], *rows: Pointer) -> Value:
        """Give, in every lane, the mean over the channels of a function of some rows' vectors."""
        code, count = rows[0].address.code, self.shape[-1]
        lanes, running = code.lanes, Variable(code.zeros())
        for vector in code.range(count // lanes, unroll=8):
            running.add(term(*((row + vector * lanes).load() for row in rows)))
        if tail := count % lanes:
            last = term(*((row + (count - tail)).load(tail) for row in rows))
            running.add(code.lanes_within(0, tail).pick(last, 0))
        return running.get().across_lanes(Value.__add__) * (1 / count)

"""What follows a convolution, in one pass over NHWC images, and its gradients.

`y = pool(activation((x - mean) · gain + offset + residual))`, in which any step may be left out.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from timl_jax.kernels._activations import ACTIVATIONS
from timl_jax.kernels._kernel import Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels._language import Code, Index, Pointer, Value, Variable, least, most, unravel
from timl_jax.kernels._pixels import Channels, Sums, item_pixels, reading_taps, taps
from timl_jax.kernels._pool import Largest, Pool


@dataclasses.dataclass(frozen=True)
class Finish:
    """The steps, for an `x` of some shape with the channels last. A kernel's `inputs` and `outputs` are by name.

    Forward, the inputs are `x` and any of `mean` with `gain`, `offset` and `residual`. The outputs are `y` and, if
    asked for, each maximum's `winner`: its tap, or -1 where the ReLU stops it. With `in_place`, `y` takes
    the memory of `x` where it can. The only activation that goes with a maximum is "relu".

    Backward, there is also the `cotangent` of `y`, and the `winner` of any maximum. With `g` the gradient before the
    activation, the outputs are any of `d_residual = g`, `d_offset = Σ g`, `d_gain = Σ g · (x - mean)` and
    `d_x = g · gain + level + slope · (x - mean)`. The inputs `level` and `slope` are for batch statistics, and
    leave out the examples that a `mask` does.
    """

    shape: tuple[int, ...]
    activation: str | None
    pool: Pool | None
    in_place: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of `y`."""
        return (*self.shape[:-3], *self.pool.windows.out, self.shape[-1]) if self.pool else self.shape

    def buffer(self, name: str) -> Buffer:
        """Describe an array by its name."""
        if name == "winner":
            assert self.pool
            return Buffer(self.out_shape, "int8" if math.prod(self.pool.windows.window) < 128 else "int32")
        if name == "mask":
            return Buffer(self.shape[:1], "bool")
        if name in ("y", "cotangent"):
            return Buffer(self.out_shape)
        return Buffer(self.shape if name in ("x", "residual", "d_x", "d_residual") else self.shape[-1:])

    def forward(self, inputs: Sequence[str], outputs: Sequence[str], target: Target) -> Kernel:
        """Give the kernel for `y`."""
        channels, pixels = Channels(self.shape[-1], target.lanes), math.prod(self.out_shape[:-1])
        step = item_pixels(channels.count * (math.prod(self.pool.windows.window) if self.pool else 1))

        def body(code: Code, item: Index, scratch: Pointer, *buffers: Pointer) -> None:
            arrays = dict(zip((*inputs, *outputs), buffers, strict=True))
            for pixel in code.range(*Span.of(item, step, pixels)):
                for block in code.range(channels.blocks):
                    for name, vectors in _Piece(self, code, channels, arrays, block).forward(pixel).items():
                        if name in outputs:
                            channels.store(
                                arrays[name] + pixel * channels.count,
                                block,
                                [each.astype(arrays[name].element) for each in vectors],
                            )

        kernel = self._kernel("finish", inputs, outputs, [Stage((blocks(pixels, step),), body)], 0)
        if self.in_place and self._can_overwrite(channels):
            return dataclasses.replace(kernel, overwrites=(inputs.index("x"), 0))
        return kernel

    def backward(self, inputs: Sequence[str], outputs: Sequence[str], target: Target) -> Kernel:
        """Give the kernel for some of the gradients."""
        channels, summed = Channels(self.shape[-1], target.lanes), [n for n in outputs if n in ("d_offset", "d_gain")]
        sums = Sums(channels, len(summed), math.prod(self.shape[:-1]))

        def body(code: Code, part: Index, scratch: Pointer, *buffers: Pointer) -> None:
            arrays = dict(zip((*inputs, *outputs), buffers, strict=False))
            for pixel in code.range(*sums.begin(buffers[-1], part)):
                for block in code.range(channels.blocks):
                    for name, vectors in _Piece(self, code, channels, arrays, block).backward(pixel).items():
                        if name in summed:
                            sums.add(buffers[-1], part, summed.index(name), block, vectors)
                        elif name in outputs:
                            channels.store(arrays[name] + pixel * channels.count, block, vectors)

        def total(code: Code, block: Index, scratch: Pointer, *buffers: Pointer) -> None:
            for row, name in enumerate(summed):
                totals = [each.astype("float") for each in sums.total(buffers[-1], row, block)]
                channels.store(buffers[len(inputs) + outputs.index(name)], block, totals)

        stages = [Stage((sums.parts,), body), *[Stage((channels.blocks,), total)] * bool(summed)]
        kernel = self._kernel("finish_backward", inputs, outputs, stages, sums.floats)
        # Only without an activation does the cotangent go on to a residual as well.
        if self.activation and "d_x" in outputs and self._can_overwrite(channels):
            return dataclasses.replace(kernel, overwrites=(inputs.index("cotangent"), outputs.index("d_x")))
        return kernel

    def _can_overwrite(self, channels: Channels) -> bool:
        """Blocks that overlap would read each other's results."""
        return self.pool is None and channels.count % channels.size == 0

    def _kernel(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], stages: list[Stage], shared: int
    ) -> Kernel:
        buffers = ([self.buffer(each) for each in names] for names in (inputs, outputs))
        return Kernel(name, next(buffers), next(buffers), stages, math.prod(self.shape), shared)


@dataclasses.dataclass(frozen=True)
class _Piece:
    """The arithmetic for one block of channels."""

    steps: Finish
    code: Code
    channels: Channels
    arrays: Mapping[str, Pointer]
    block: Index

    def load(self, name: str, pixel: Index = 0) -> list[Value]:
        return self.channels.load(self.arrays[name] + pixel * self.channels.count, self.block)

    def centred(self, pixel: Index) -> list[Value]:
        x = self.load("x", pixel)
        return [a - mean for a, mean in zip(x, self.load("mean"), strict=True)] if "mean" in self.arrays else x

    def scaled(self, vectors: list[Value]) -> list[Value]:
        if "gain" not in self.arrays:
            return vectors
        return [a * gain for a, gain in zip(vectors, self.load("gain"), strict=True)]

    def preactivation(self, pixel: Index) -> list[Value]:
        vectors = self.scaled(self.centred(pixel))
        for name, place in [("offset", 0), ("residual", pixel)]:
            if name in self.arrays:
                vectors = [a + b for a, b in zip(vectors, self.load(name, place), strict=True)]
        return vectors

    def activated(self, vectors: list[Value]) -> list[Value]:
        return [*map(ACTIVATIONS[self.steps.activation].forward, vectors)] if self.steps.activation else vectors

    def forward(self, output: Index) -> dict[str, list[Value]]:
        code, pool = self.code, self.steps.pool
        if pool is None:
            return {"y": self.activated(self.preactivation(output))}
        if pool.kind == "max":
            return self._maxima(pool, output)
        totals = [Variable(code.zeros()) for _ in self.channels.offsets]
        for tap in taps(code, pool.windows, self.batch, output):
            for total, value in zip(totals, self.activated(self.preactivation(tap.pixel)), strict=True):
                total.add(value)
        area = self._area(pool, *unravel(output, self.batch, *pool.windows.out)[1:]).splat()
        return {"y": [total.get() / area for total in totals]}

    def _maxima(self, pool: Pool, output: Index) -> dict[str, list[Value]]:
        maxima = [Largest(self.code) for _ in self.channels.offsets]
        for tap in taps(self.code, pool.windows, self.batch, output):
            for largest, value in zip(maxima, self.preactivation(tap.pixel), strict=True):
                largest.offer(value, tap.number)
        values, winners = [each.value.get() for each in maxima], [each.tap.get() for each in maxima]
        if self.steps.activation:
            winners = [(value > 0).pick(winner, -1) for value, winner in zip(values, winners, strict=True)]
        return {"y": self.activated(values), "winner": winners}

    def backward(self, pixel: Index) -> dict[str, list[Value]]:
        pool = self.steps.pool
        g = self.load("cotangent", pixel) if pool is None else self._unpooled(pool, pixel)
        if self.steps.activation and "winner" not in self.arrays:
            g = [*map(ACTIVATIONS[self.steps.activation].backward, self.preactivation(pixel), g, strict=True)]
        found = {"d_residual": g, "d_offset": g, "d_x": self.scaled(g)}
        if "gain" in self.arrays:
            centred = self.centred(pixel)
            found["d_gain"] = [a * b for a, b in zip(g, centred, strict=True)]
        if "level" in self.arrays:
            terms = [a + b * c for a, b, c in zip(self.load("level"), self.load("slope"), centred, strict=True)]
            if "mask" in self.arrays:
                real = ~(self.arrays["mask"] + pixel // math.prod(self.steps.shape[1:-1])).scalar().equals(0)
                terms = [real.pick(term, 0) for term in terms]
            found["d_x"] = [a + b for a, b in zip(found["d_x"], terms, strict=True)]
        return found

    def _unpooled(self, pool: Pool, pixel: Index) -> list[Value]:
        code = self.code
        totals = [Variable(code.zeros()) for _ in self.channels.offsets]
        for tap in reading_taps(code, pool.windows, self.batch, pixel):
            cotangents = self.load("cotangent", tap.pixel)
            if pool.kind == "max":
                number, winners = code.index(tap.number).astype("i32").splat(), self.load("winner", tap.pixel)
                shares = [w.astype("i32").equals(number).pick(g, 0) for g, w in zip(cotangents, winners, strict=True)]
            else:
                share = (1 / self._area(pool, tap.row, tap.col)).splat()
                shares = [g * share for g in cotangents]
            for total, each in zip(totals, shares, strict=True):
                total.add(each)
        return [total.get() for total in totals]

    def _area(self, pool: Pool, row: Index, col: Index) -> Value:
        area: Index = 1
        for slide, window in zip(pool.windows, (row, col), strict=True) if pool.count_padding is not None else ():
            low, high = (-slide.before, slide.size + slide.after) if pool.count_padding else (0, slide.size)
            start = window * slide.stride - slide.before
            whole = low <= -slide.before and slide.size + slide.overhang <= high
            area *= slide.window if whole else least(start + slide.window, high) - most(start, low)
        return self.code.index(area).astype("float")

    @property
    def batch(self) -> int:
        return math.prod(self.steps.shape[:-3])

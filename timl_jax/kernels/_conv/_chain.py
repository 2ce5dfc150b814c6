"""A convolution at test, with the steps around it: `y = pool(activation(conv(x · gate) + offset + residual))`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from timl_jax.kernels._activations import ACTIVATIONS
from timl_jax.kernels._conv._convolution import Convolution
from timl_jax.kernels._kernel import ANY_SIZE, LINE, Buffer, Kernel, Stage, round_up
from timl_jax.kernels._language import Code, Pointer, Value
from timl_jax.kernels._pool import Pool


@dataclasses.dataclass(frozen=True)
class ConvChain:
    """The steps. Images are NHWC, but for an `x` that is `planar`: NCHW. A `gate` is (batch, channels)."""

    convolution: Convolution
    planar: bool = False
    gated: bool = False
    residual: bool = False
    activation: str | None = None
    pool: Pool | None = None

    @property
    def patch(self) -> tuple[int, int] | None:
        """The pixels that make one pixel of `y`, or None if the pooling's windows overlap or leave the image."""
        if self.pool is None:
            return 1, 1
        apart = all(slide.window == slide.stride and slide.before == 0 >= slide.overhang for slide in self.pool.windows)
        return self.pool.windows.window if apart else None

    @property
    def out(self) -> tuple[int, int]:
        """The (height, width) of `y`."""
        return (self.pool.windows if self.pool else self.convolution.windows).out

    def finished(self, total: Value, offset: Value, residual: Value | None) -> Value:
        """Take a vector of sums through the steps before the pooling."""
        total = total + offset if residual is None else total + offset + residual
        return ACTIVATIONS[self.activation].forward(total) if self.activation else total

    def pooled(self, values: Sequence[Value]) -> Value:
        """Join the finished vectors of a `patch`. NaN wins a maximum."""
        if self.pool and self.pool.kind == "mean":
            return functools.reduce(Value.__add__, values) / len(values)
        return functools.reduce(lambda a, b: ((b > a) | ~b.equals(b)).pick(b, a), values)

    @property
    def header(self) -> int:
        """The floats from the offsets to the packed weights, which follow them."""
        return round_up(self.convolution.filters, LINE)

    def kernel(self, name: str, stages: Sequence[Stage], cycles: float, shared: int = 0, private: int = 0) -> Kernel:
        """Make a kernel of stages whose bodies take `(code, *item, scratch, operands)`.

        Each argument adds to the time of a call, so all of a net's weights share one `store`. The inputs are that, the
        `LINE` in it at which this chain's offsets start, `x`, and then any residual and any gate.
        """
        convolution = self.convolution
        batch, height, width, channels = convolution.shapes["x"]
        images = {"x": (batch, channels, height, width) if self.planar else convolution.shapes["x"]}
        if self.residual:
            images["residual"] = convolution.shapes["y"]
        if self.gated:
            images["gate"] = batch, channels

        def body(stage: Stage, code: Code, *arguments: Pointer) -> None:
            first = len(stage.grid) + 1
            store, line, *rest = arguments[first:]
            offset = store + line.scalar().astype("i64") * LINE
            named = dict(zip([*images, "y", "shared"], rest, strict=False))
            stage.body(code, *arguments[:first], Operands(weights=offset + self.header, offset=offset, **named))

        inputs = [Buffer((ANY_SIZE,)), Buffer((), "int32"), *map(Buffer, images.values())]
        stages = [stage._replace(body=functools.partial(body, stage)) for stage in stages]
        return Kernel(name, inputs, [Buffer((batch, *self.out, convolution.filters))], stages, cycles, shared, private)


class Operands(NamedTuple):
    """A kernel's buffers."""

    x: Pointer
    weights: Pointer
    offset: Pointer
    y: Pointer
    residual: Pointer | None = None
    gate: Pointer | None = None
    shared: Pointer | None = None


class PackedKernel(NamedTuple):
    """A kernel for a chain, and the way to its `floats` of weights: from OIHW through `arrange` and any `transform`."""

    chain: ConvChain
    kernel: Kernel
    floats: int
    arrange: Callable[[np.ndarray], np.ndarray]
    transform: Kernel | None = None

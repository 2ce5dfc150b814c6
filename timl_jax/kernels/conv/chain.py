"""A convolution at test, with the steps around it: `y = pool(activation(conv(x · gate) + offset + residual))`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from timl_jax.kernels.activations import ACTIVATIONS
from timl_jax.kernels.conv.convolution import Convolution
from timl_jax.kernels.kernel import Buffer, Kernel, Stage
from timl_jax.kernels.language import Code, Pointer, Value
from timl_jax.kernels.pool import Pool


@dataclasses.dataclass(frozen=True)
class Chain:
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

    def kernel(
        self, name: str, weights: int, stages: Sequence[Stage], cycles: float, shared: int = 0, private: int = 0
    ) -> Kernel:
        """Make a kernel of stages whose bodies take `(code, *item, scratch, operands)`, for so many packed floats."""
        convolution = self.convolution
        batch, height, width, channels = convolution.shapes["x"]
        inputs = {
            "x": (batch, channels, height, width) if self.planar else (batch, height, width, channels),
            "weights": (weights,),
            "offset": (convolution.filters,),
        }
        if self.residual:
            inputs["residual"] = convolution.shapes["y"]
        if self.gated:
            inputs["gate"] = batch, channels

        def body(stage: Stage, code: Code, *arguments: Pointer) -> None:
            first = len(stage.grid) + 1
            operands = Operands(**dict(zip([*inputs, "y", "shared"], arguments[first:], strict=False)))
            stage.body(code, *arguments[:first], operands)

        named = [Stage(stage.grid, functools.partial(body, stage)) for stage in stages]
        output = Buffer((batch, *self.out, convolution.filters))
        return Kernel(name, [*map(Buffer, inputs.values())], [output], named, cycles, shared, private)


class Operands(NamedTuple):
    """A kernel's buffers."""

    x: Pointer
    weights: Pointer
    offset: Pointer
    y: Pointer
    residual: Pointer | None = None
    gate: Pointer | None = None
    shared: Pointer | None = None


class Packed(NamedTuple):
    """A kernel for a chain, and the way to its weights: from OIHW through `arrange`, and then any `transform`."""

    chain: Chain
    kernel: Kernel
    arrange: Callable[[np.ndarray], np.ndarray]
    transform: Kernel | None = None

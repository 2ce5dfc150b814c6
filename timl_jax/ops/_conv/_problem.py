"""What a convolution method is given, and what it must provide."""

import dataclasses
from typing import Protocol

import jax
from jax import lax

from timl_jax._checks import Shape
from timl_jax._windows import Windows
from timl_jax.kernels import OIHW


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a convolution but its arrays and its batch.

    Weights are always OIHW. If they are a transpose of some other array, `order` gives that array's axes, and a CPU
    kernel then reads it as it lies.
    """

    windows: Windows
    channels: int
    filters: int
    groups: int = 1
    precision: lax.Precision = lax.Precision.HIGHEST
    order: tuple[int, ...] = OIHW

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shapes of one input `x`, the weights `w` and one output `y`, with the channels first."""
        return {
            "x": (self.channels, *self.windows.size),
            "w": (self.filters, self.channels // self.groups, *self.windows.window),
            "y": (self.filters, *self.windows.out),
        }

    def array_shape(self, name: str, *batch: int) -> Shape:
        """Give the shape of an array as the kernels take it: NHWC images, and OIHW weights."""
        shape = self.shapes[name]
        return shape if name == "w" else (*batch, *shape[1:], shape[0])


class Passes(Protocol):
    """The three derivatives of the form `sum(y * correlate(x, w))`, which is linear in each array.

    `y` is the convolution, and `x` and `w` are its gradients. Any derivative of one of them is again one of
    them, so a method needs nothing else.
    """

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Correlate the input with the weights."""
        ...

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the input: the transposed convolution."""
        ...

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the weights."""
        ...

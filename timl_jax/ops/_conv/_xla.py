"""The `"lax"` method: `lax.conv_general_dilated`, forward and backward."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import lax

from timl_jax.ops._conv._problem import Problem


@dataclasses.dataclass(frozen=True)
class Plain:
    """The convolution and JAX's own gradients of it, which XLA hands to cuDNN in a layout of its choice."""

    problem: Problem

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Correlate the input with the weights."""
        windows = self.problem.windows
        return lax.conv_general_dilated(
            x,
            w,
            [slide.stride for slide in windows],
            [(slide.before, slide.after) for slide in windows],
            rhs_dilation=[slide.dilation for slide in windows],
            dimension_numbers=("NHWC", "OIHW", "NHWC"),
            feature_group_count=self.problem.groups,
            precision=self.problem.precision,
        )

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the input."""
        like = jax.typeof(y).update(shape=self.problem.array_shape("x", len(y)))
        return jax.linear_transpose(lambda x: self.y(x, w), like)(y)[0]

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Carry a cotangent back to the weights."""
        like = jax.typeof(x).update(shape=self.problem.shapes["w"])
        return jax.linear_transpose(lambda w: self.y(x, w), like)(y)[0]


@dataclasses.dataclass(frozen=True)
class ChannelsLast:
    """Each kernel is an NHWC convolution, the only kind that XLA's CPU backend runs fast inside a loop."""

    problem: Problem

    def y(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Correlate the input with the weights."""
        windows = self.problem.windows
        return self._convolve(
            x,
            w.transpose(2, 3, 1, 0),
            [slide.stride for slide in windows],
            [(slide.before, slide.overhang) for slide in windows],
            rhs_dilation=[slide.dilation for slide in windows],
        )

    def x(self, w: jax.Array, y: jax.Array) -> jax.Array:
        """Correlate the cotangent, spread out by the stride, with the flipped weights."""
        windows, groups = self.problem.windows, self.problem.groups
        grouped = w[..., ::-1, ::-1].reshape(groups, -1, *w.shape[1:])
        return self._convolve(
            y,
            grouped.transpose(3, 4, 1, 0, 2).reshape(*windows.window, -1, self.problem.channels),
            [1, 1],
            [(slide.span - 1 - slide.before, slide.span - 1 - slide.overhang) for slide in windows],
            lhs_dilation=[slide.stride for slide in windows],
            rhs_dilation=[slide.dilation for slide in windows],
        )

    def w(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Correlate the input with the cotangent, with channels and examples in each other's place."""
        windows, groups = self.problem.windows, self.problem.groups
        grouped = x.reshape(*x.shape[:3], groups, -1)
        w = self._convolve(
            lax.collapse(grouped.transpose(4, 1, 2, 3, 0), 3),
            y.transpose(1, 2, 0, 3),
            [slide.dilation for slide in windows],
            [(slide.before, slide.overhang) for slide in windows],
            rhs_dilation=[slide.stride for slide in windows],
        )
        return w.transpose(3, 0, 1, 2)

    def _convolve(
        self,
        images: jax.Array,
        kernel: jax.Array,
        strides: Sequence[int],
        padding: Sequence[tuple[int, int]],
        rhs_dilation: Sequence[int],
        lhs_dilation: Sequence[int] = (1, 1),
    ) -> jax.Array:
        # The barriers keep XLA from folding the transposes around this into the dimension numbers.
        images, kernel = lax.optimization_barrier((images, kernel))
        result = lax.conv_general_dilated(
            images,
            kernel,
            strides,
            padding,
            lhs_dilation,
            rhs_dilation,
            ("NHWC", "HWIO", "NHWC"),
            self.problem.groups,
            precision=self.problem.precision,
        )
        return lax.optimization_barrier(result)

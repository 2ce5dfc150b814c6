"""Where an image keeps its channels, rows and columns."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from timl_jax import _checks
from timl_jax._errors import ArgumentError

Layout = Literal["NCHW", "NHWC"]


class Axes(NamedTuple):
    """The positions of an image's axes in an array. The remaining axes are the batch."""

    channel: int
    row: int
    col: int

    @classmethod
    def of(cls, x: jax.Array, layout: Layout, name: str = "x") -> Axes:
        """Locate the axes of an image, or of a batch of images."""
        _checks.choice("layout", layout, ("NCHW", "NHWC"))
        if x.ndim < 3:
            raise ArgumentError(f"{name} must be {layout} images, or one {layout[1:]} image; got shape {x.shape}")
        return cls(*(x.ndim - 4 + layout.index(letter) for letter in "CHW"))

    def size(self, x: jax.Array) -> _checks.Pair:
        """Return (height, width)."""
        return x.shape[self.row], x.shape[self.col]

    def move(self, x: jax.Array, to: Axes) -> jax.Array:
        """Rearrange `x` from this layout into another."""
        return jnp.moveaxis(x, self, to)


# The layout of the kernels and of a net's inside. With the channels innermost, each tap of a window is a
# contiguous run of memory at any batch size, and it is the layout that cuDNN wants.
NHWC = Axes(3, 1, 2)


def channels_last(x: jax.Array) -> jax.Array:
    """Move the channels of a batch of any rank from the second axis to the last."""
    return jnp.moveaxis(x, 1, -1) if x.ndim > 2 else x


def channels_first(x: jax.Array) -> jax.Array:
    """Undo `channels_last`."""
    return jnp.moveaxis(x, -1, 1) if x.ndim > 2 else x


def class_axis(ndim: int, layout: Layout = "NCHW") -> int:
    """Return the axis of class scores: the last of a vector or matrix, and the channels of images."""
    _checks.choice("layout", layout, ("NCHW", "NHWC"))
    if ndim == 0:
        raise ArgumentError("expected an array with an axis of classes, got a scalar")
    return ndim - 3 if ndim >= 3 and layout == "NCHW" else ndim - 1


def along(values: jax.typing.ArrayLike, axis: int, ndim: int) -> jax.Array:
    """Reshape `values` so that its first axis broadcasts along `axis` of an array of rank `ndim`."""
    values = jnp.asarray(values)
    return values.reshape((1,) * axis + values.shape + (1,) * (ndim - axis - values.ndim))

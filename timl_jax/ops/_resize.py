"""NHWC images at another size: nearest and bilinear resizing, and borders of their own pixels."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _checks
from timl_jax._checks import AnyArray
from timl_jax._windows import places_by_key
from timl_jax.kernels import Kernel, Taps, Target, resample_kernel
from timl_jax.ops import _native
from timl_jax.ops._layout import along
from timl_jax.ops._native import ArrayList, run_operation
from timl_jax.ops._taps import reduce_rows, take

ResizeMethod = Literal["nearest", "bilinear"]
Alignment = Literal["centers", "corners", "origin"]


@dataclasses.dataclass(frozen=True)
class Axis:
    """How `count` outputs come from `size` pixels."""

    size: int
    count: int

    @property
    def taps(self) -> Taps:
        """The pixels that each output reads, and their weights."""
        raise NotImplementedError

    @property
    def readers(self) -> Taps:
        """The outputs that read each pixel, and their weights."""
        pixels, weights = self.taps
        taps, outputs = np.nonzero(weights)
        places = places_by_key(pixels[taps, outputs], self.size)
        return Taps(np.append(outputs, 0)[places], np.append(weights[taps, outputs], 0)[places])


@dataclasses.dataclass(frozen=True)
class Stretch(Axis):
    """An axis that is scaled by `factor`."""

    factor: float
    method: ResizeMethod
    alignment: Alignment

    @property
    def positions(self) -> np.ndarray:
        """Where each output lies among the input's pixels."""
        places = np.arange(self.count)
        if self.alignment == "corners":
            return places * (self.size - 1) / max(self.count - 1, 1)
        return places / self.factor if self.alignment == "origin" else (places + 0.5) / self.factor - 0.5

    @property
    def _edges(self) -> np.ndarray:
        """The positions, moved so that rounding down gives the nearest pixel."""
        return self.positions + (0 if self.alignment == "origin" else 0.5)

    @property
    def has_ties(self) -> bool:
        """Whether the nearest pixel of some output depends on how a program rounds."""
        if self.factor % 1 == 0 and self.alignment != "corners":
            return False
        if np.log2(self.factor) % 1 == 0 and self.alignment == "origin":
            return False
        return bool((np.abs(self._edges - np.rint(self._edges)) < 1e-3)[self._edges > 0].any())

    @property
    def taps(self) -> Taps:
        """The pixels that each output reads, and their weights."""
        if self.method == "nearest":
            pixels = np.minimum(self._edges + 1e-7, self.size - 1).astype(int)
            return Taps(pixels[None], np.ones((1, self.count)))
        positions = self.positions.clip(0, self.size - 1)
        first, share = positions.astype(int), positions % 1
        return Taps(np.stack([first, np.minimum(first + 1, self.size - 1)]), np.stack([1 - share, share]))


@dataclasses.dataclass(frozen=True)
class Border(Axis):
    """An axis that starts with `before` pixels, and ends with some, that `np.pad` copies from it in some `mode`."""

    before: int
    mode: Literal["reflect", "edge", "wrap"]

    @property
    def taps(self) -> Taps:
        """The pixel that each output copies."""
        sides = self.before, self.count - self.size - self.before
        return Taps(np.pad(np.arange(self.size), sides, self.mode)[None], np.ones((1, self.count)))


@dataclasses.dataclass(frozen=True)
class _Resample:
    """The resizing of a batch or, if `backward`, its adjoint."""

    batch: int
    channels: int
    rows: Axis
    cols: Axis
    backward: bool = False

    @property
    def _tables(self) -> list[Taps]:
        return [each.readers if self.backward else each.taps for each in (self.rows, self.cols)]

    def plain(self, x: jax.Array) -> list[jax.Array]:
        def weighted(x: jax.Array, axis: int, pixels: AnyArray, weights: AnyArray) -> jax.Array:
            weights = along(weights, axis, 4).astype(x.dtype)
            return jnp.where(weights > 0, take(x, pixels, axis) * weights, 0)

        y = _checks.widened(x)
        for axis, table in enumerate(self._tables, 1):
            y = reduce_rows(functools.partial(weighted, y, axis), jnp.add, *table)
        return [y.astype(x.dtype)]

    def kernel(self, target: Target) -> Kernel:
        size = [each.count if self.backward else each.size for each in (self.rows, self.cols)]
        rows, cols = self._tables
        return resample_kernel((self.batch, *size, self.channels), rows, cols, target)


def resize(x: jax.Array, rows: Axis, cols: Axis) -> jax.Array:
    """Resize a batch of images."""
    return _resample(_Resample(len(x), x.shape[-1], rows, cols), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _resample(operation: _Resample, x: jax.Array) -> jax.Array:
    return (run_operation(operation, x) if _native.takes(x) else operation.plain(x))[0]


@_resample.defjvp
def _resample_jvp(operation: _Resample, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    backward, y = dataclasses.replace(operation, backward=True), _resample(operation, *primals)
    return y, (_native.adjoint(backward, [], tangents) if _native.takes(y) else operation.plain(*tangents))[0]

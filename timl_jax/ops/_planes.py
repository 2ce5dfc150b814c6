"""Float32 pooling of NCHW images, by kernels that run along the rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from timl_jax.kernels import Kernel, Planes, Target
from timl_jax.ops import _native, _reductions
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import Axes
from timl_jax.ops._native import ArrayList, run_operation


@dataclasses.dataclass(frozen=True)
class _Forward:
    of: Planes
    with_winner: bool

    def plain(self, x: jax.Array, *areas: jax.Array) -> list[jax.Array]:
        (kind, windows, count_padding), axes = self.of.pool, Axes.of(x, "NCHW")
        if kind == "mean":
            return [_reductions.means(x, windows, axes, count_padding)]
        y = _reductions.maxima(x, windows, axes)
        return (
            [y, _reductions.winners(stored(x), stored(y), windows, axes).astype(jnp.int32)] if self.with_winner else [y]
        )

    def kernel(self, target: Target) -> Kernel:
        return self.of.forward(self.with_winner, target)


@dataclasses.dataclass(frozen=True)
class _Backward:
    of: Planes

    def plain(self, beside: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        (kind, windows, count_padding), axes = self.of.pool, Axes.of(cotangent, "NCHW")
        if kind == "mean":
            return [_reductions.undo_means(cotangent, windows, axes, count_padding)]
        return [_reductions.undo_maxima(cotangent, beside, windows, axes)]

    def kernel(self, target: Target) -> Kernel:
        return self.of.backward(target)


def _areas(of: Planes) -> list[jax.Array]:
    kind, windows, count_padding = of.pool
    return [_reductions.areas(windows, count_padding, jnp.float32)] if kind == "mean" else []


def nchw_winners(of: Planes, x: jax.Array) -> jax.Array:
    """Give the tap of each window that holds its maximum."""
    return run_operation(_Forward(of, with_winner=True), x)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def pool_planes(of: Planes, x: jax.Array) -> jax.Array:
    """Pool the last two axes."""
    return run_operation(_Forward(of, with_winner=False), x, *_areas(of))[0]


@pool_planes.defjvp
def _pool_planes_jvp(of: Planes, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    areas = _areas(of)
    y, *winner = run_operation(_Forward(of, with_winner=not areas), *primals, *areas)
    return y, _native.adjoint(_Backward(of), areas + winner, tangents)[0]

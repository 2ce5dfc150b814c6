"""The normalisations that treat each example alone. Arrays have the channels last."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from timl_jax import _checks
from timl_jax.kernels import Kernel, LayerNormKernels, Target
from timl_jax.ops import _native
from timl_jax.ops._finish import finish_by_batch
from timl_jax.ops._layout import along
from timl_jax.ops._native import ArrayList, run_operation


def group_norm(x: jax.Array, scale: ArrayLike, bias: ArrayLike, groups: int, eps: float) -> jax.Array:
    """Normalise each group of channels of each example, and then scale and shift each channel."""
    wide, width = _checks.widened(x), x.shape[-1] // groups
    scale, bias = jnp.asarray(scale, wide.dtype), jnp.asarray(bias, wide.dtype)

    def one(example: jax.Array) -> jax.Array:
        return finish_by_batch(example[None], scale, bias, eps=eps, mask=None, axis_name=None, width=width).output[0]

    return jax.vmap(one)(wide).astype(x.dtype)


def layer_norm(x: jax.Array, scale: ArrayLike, bias: ArrayLike, eps: float) -> jax.Array:
    """Normalise the channels of each pixel, and then scale and shift each channel."""
    wide = _checks.widened(x)
    norm, arrays = LayerNormKernels(x.shape, eps), (wide, jnp.asarray(scale, wide.dtype), jnp.asarray(bias, wide.dtype))
    return (_layer_norm(norm, *arrays) if _native.takes(*arrays) else _Forward(norm).plain(*arrays)[0]).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Forward:
    norm: LayerNormKernels

    def plain(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> list[jax.Array]:
        centred = x - lax.stop_gradient(x[..., :1])
        centred -= centred.mean(-1, keepdims=True)
        standardized = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.norm.eps)
        return [standardized * along(scale, x.ndim - 1, x.ndim) + along(bias, x.ndim - 1, x.ndim)]

    def kernel(self, target: Target) -> Kernel:
        return self.norm.forward(target)


@dataclasses.dataclass(frozen=True)
class _Backward:
    norm: LayerNormKernels

    def plain(self, x: jax.Array, scale: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        return list(jax.vjp(_Forward(self.norm).plain, x, scale, scale)[1]([cotangent]))

    def kernel(self, target: Target) -> Kernel:
        return self.norm.backward(target)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _layer_norm(norm: LayerNormKernels, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return run_operation(_Forward(norm), x, scale, bias)[0]


@_layer_norm.defjvp
def _layer_norm_jvp(norm: LayerNormKernels, primals: ArrayList, tangents: ArrayList) -> tuple[jax.Array, jax.Array]:
    return _layer_norm(norm, *primals), _native.adjoint(_Backward(norm), primals[:2], tangents)[0]

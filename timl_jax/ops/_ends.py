"""The first and the last pass of many nets. Under differentiation, both run in XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax.kernels import Buffer, Kernel, Target, image_means_kernel, standardize_kernel
from timl_jax.ops import _native
from timl_jax.ops._native import run_operation


def standardize(images: jax.Array, mean: ArrayLike, scale: ArrayLike) -> jax.Array:
    """Compute `(images - mean) · scale` for NCHW images of uint8 or float32, and one number a channel of each."""
    operation = _Standardize(Buffer(images.shape, images.dtype.name))
    return run_operation(operation, images, jnp.asarray(mean), jnp.asarray(scale))[0]


def image_means(x: jax.Array) -> jax.Array:
    """Give each channel's mean over each NHWC image."""
    return (run_operation(_Means(x.shape), x) if _native.takes(x) else _Means(x.shape).plain(x))[0]


@dataclasses.dataclass(frozen=True)
class _Standardize:
    images: Buffer

    def plain(self, x: jax.Array, mean: jax.Array, scale: jax.Array) -> list[jax.Array]:
        return [(x.astype(jnp.float32) - mean[None, :, None, None]) * scale[None, :, None, None]]

    def kernel(self, target: Target) -> Kernel:
        return standardize_kernel(self.images, target)


@dataclasses.dataclass(frozen=True)
class _Means:
    shape: Shape

    def plain(self, x: jax.Array) -> list[jax.Array]:
        return [_checks.widened(x).mean((-3, -2)).astype(x.dtype)]

    def kernel(self, target: Target) -> Kernel:
        return image_means_kernel(self.shape, target)

"""Each channel's mean and variance, over the real examples on all devices."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from timl_jax._checks import Shape
from timl_jax.kernels import Kernel, Target, moments_kernel
from timl_jax.ops import _native
from timl_jax.ops._layout import along
from timl_jax.ops._native import ArrayList, run_operation


class Population(NamedTuple):
    """Which values of an array make up each channel's statistics. Its first axis is the batch.

    Attributes:
        width: how many neighbouring channels share their statistics.
    """

    channel_axis: int
    axis_name: Hashable | None = None
    width: int = 1

    def total(self, x: jax.Array, where: jax.Array | None) -> jax.Array:
        """Sum each channel's values, on every device."""
        if where is not None:  # masking each example's sums is cheaper than masking its values
            x = x.sum([axis for axis in range(1, x.ndim) if axis != self.channel_axis], keepdims=True)
            x = jnp.where(along(where, 0, x.ndim), x, 0)
        return self.shared(x.sum([axis for axis in range(x.ndim) if axis != self.channel_axis]))

    def size(self, x: jax.Array, where: jax.Array | None) -> ArrayLike:
        """Count each channel's values, on every device."""
        examples = len(x) if where is None else where.sum(dtype=jnp.promote_types(x.dtype, jnp.float32))
        return self.across(examples) * (x.size / x.shape[self.channel_axis] / len(x))

    def mean(self, x: jax.Array, where: jax.Array | None) -> jax.Array:
        """Average each channel's values, on every device."""
        return self.total(x, where) / self.size(x, where)

    def centred(self, x: jax.Array, centre: jax.Array) -> jax.Array:
        """Subtract one value from each channel."""
        return x - along(centre, self.channel_axis, x.ndim)

    def shared(self, sums: jax.Array) -> jax.Array:
        """Add one value a channel over the devices, and average it over the channels of its group."""
        sums = self.across(sums)
        return sums if self.width == 1 else sums.reshape(-1, self.width).mean(1).repeat(self.width)

    def across(self, x: PyTree) -> PyTree:
        """Sum over the devices."""
        return x if self.axis_name is None else lax.psum(x, self.axis_name)


@dataclasses.dataclass(frozen=True)
class _OnOneDevice:
    """A float near the mean, the rest of the mean, and the biased variance."""

    shape: Shape
    channel_axis: int
    masked: bool

    def plain(self, x: jax.Array, where: jax.Array | None = None) -> list[jax.Array]:
        own = Population(self.channel_axis)
        residuals = own.centred(x, centre := own.mean(x, where))
        rest = own.mean(residuals, where)
        return [centre, rest, own.mean(jnp.square(own.centred(residuals, rest)), where)]

    def kernel(self, target: Target) -> Kernel:
        return moments_kernel(self.shape, self.channel_axis, self.masked, target)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def moments(x: jax.Array, where: jax.Array | None, population: Population) -> tuple[jax.Array, jax.Array]:
    """Return each channel's mean and biased variance. `where` marks the examples that count."""
    arrays = [x] if where is None else [x, where]
    operation = _OnOneDevice(x.shape, population.channel_axis, where is not None)
    centre, rest, variance = run_operation(operation, *arrays) if _native.takes(*arrays) else operation.plain(*arrays)
    if population.axis_name is None and population.width == 1:
        return centre + rest, variance
    share = Population(population.channel_axis).size(x, where) / population.size(x, where)

    def average(values: jax.Array) -> jax.Array:
        return population.shared(jnp.where(share == 0, 0, values) * share)

    common = average(centre)
    shift = average(offset := centre - common + rest)
    return common + shift, average(variance + jnp.square(offset - shift))


@moments.defjvp
def _moments_jvp(population: Population, primals: ArrayList, tangents: ArrayList) -> tuple[PyTree, PyTree]:
    (x, where), (tangent, _) = primals, tangents
    mean, variance = moments(x, where, population)
    if where is not None:  # a NaN that is left out must not reach the gradient either
        x = jnp.where(along(where, 0, x.ndim), x, 0)
    spread = population.mean(population.centred(x, mean) * tangent, where)
    return (mean, variance), (population.mean(tangent, where), 2 * spread)

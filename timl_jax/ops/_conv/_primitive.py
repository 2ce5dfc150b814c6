"""One JAX primitive for a convolution and both of its gradients.

As a primitive, a method keeps its own backward kernels in forward mode, under `vmap` and at any order, and
`"auto"` can wait until the platform and the whole batch are known.

Operands are named `x`, `w` and `y` as in `Passes`; `result` names the one to compute from the other two.
Each has `stacked` leading axes of separate convolutions, and then its `Problem.array_shape` with any number of
batch axes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from timl_jax import _checks
from timl_jax.ops import _native
from timl_jax.ops._conv import _methods
from timl_jax.ops._conv._generated import lower_to_kernel
from timl_jax.ops._conv._methods import xla_passes
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._fusion import is_partitioned

_convolution_p = Primitive("timl_convolution")


def convolve(a: jax.Array, b: jax.Array, *, result: str, problem: Problem, method: str, stacked: int = 0) -> jax.Array:
    """Compute the array named `result` from the other two, given in the order x, w, y."""
    operands = _alike(dict(zip(_others(result), (a, b), strict=True)), stacked)
    return _convolution_p.bind(*operands, result=result, problem=problem, method=method, stacked=stacked)


def _others(result: str) -> str:
    return "xwy".replace(result, "")


def _partition(name: str, avals: dict[str, jax.core.ShapedArray], stacked: int) -> jax.P:
    """Shard an operand like the others over its stacked and batch axes, and nowhere else."""

    def shared(specs: list[Sequence[Hashable]]) -> Sequence[Hashable]:
        return max(specs, key=any)

    stack = shared([tuple(aval.sharding.spec)[:stacked] for aval in avals.values()])
    if name == "w":
        return jax.P(*stack, None, None, None, None)
    batch = shared([tuple(aval.sharding.spec)[stacked:-3] for other, aval in avals.items() if other != "w"])
    return jax.P(*stack, *batch, None, None, None)


def _alike(operands: dict[str, jax.Array], stacked: int) -> list[jax.Array]:
    """Give both operands one sharding, and under `shard_map` one set of varying axes.

    The adjoints of these casts are the sums across devices that the gradients need.
    """
    avals = {name: jax.typeof(operand) for name, operand in operands.items()}
    meshes = [aval.sharding.mesh for aval in avals.values() if aval.sharding.mesh.explicit_axes]
    alike = []
    for name, operand in zip(operands, _native.varying_alike(list(operands.values())), strict=True):
        if meshes and (spec := _partition(name, avals, stacked)) != avals[name].sharding.spec:
            operand = jax.sharding.reshard(operand, jax.NamedSharding(meshes[0], spec))
        alike.append(operand)
    return alike


@_convolution_p.def_abstract_eval
def _abstract_eval(
    *operands: jax.core.ShapedArray, result: str, problem: Problem, method: str, stacked: int
) -> jax.core.ShapedArray:
    avals = dict(zip(_others(result), operands, strict=True))
    images = avals["y" if result == "x" else "x"]
    return images.update(
        shape=images.shape[:stacked] + problem.array_shape(result, *images.shape[stacked:-3]),
        sharding=images.sharding.update(spec=_partition(result, avals, stacked)),
        weak_type=False,
    )


@_convolution_p.def_impl
def _impl(*operands: jax.Array, **options: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands, **options)


_compiled = jax.jit(convolve, static_argnames=("result", "problem", "method", "stacked"))


def _transpose(cotangent: jax.Array, *operands: Any, result: str, **options: Any) -> list[jax.Array | None]:
    arrays = dict(zip(_others(result), operands, strict=True)) | {result: ad.instantiate_zeros(cotangent)}
    return [
        convolve(*(arrays[other] for other in _others(name)), result=name, **options)
        if ad.is_undefined_primal(arrays[name])
        else None
        for name in _others(result)
    ]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, result: str, stacked: int, **options: Any
) -> tuple[jax.Array, int]:
    if result != "w" and axes[_others(result).index("w")] is None:
        # More images for the same weights are one more batch axis.
        a, b = (x if axis is None else jnp.moveaxis(x, axis, stacked) for x, axis in zip(operands, axes, strict=True))
        return convolve(a, b, result=result, stacked=stacked, **options), stacked
    return convolve(*_native.stack(operands, axes), result=result, stacked=stacked + 1, **options), 0


def _lower(
    context: Any,
    *operands: ir.Value,
    platform: str,
    result: str,
    problem: Problem,
    method: str,
    stacked: int,
) -> Sequence[ir.Value]:
    images, output = context.avals_in[1 if result == "x" else 0], context.avals_out[0]
    batch, on_cpu = math.prod(images.shape[stacked:-3]) or 1, platform == "cpu"
    if method == "precise" and (result != "y" or output.dtype.itemsize < 4):
        method = "auto"
    if on_cpu and output.dtype == jnp.float32:
        lowered = lower_to_kernel(context, operands, method, result, problem, output.shape[:stacked], batch)
        if lowered is not None:
            return lowered
    method = _methods.in_xla(method, problem, batch, platform, output.dtype)
    kernel = getattr(xla_passes(method, problem, batch, on_cpu), result)

    def run(a: jax.Array, b: jax.Array) -> jax.Array:
        if not (a.size and b.size):
            return jnp.zeros(output.shape[stacked:], output.dtype)
        if method in ("winograd", "dft"):  # the transforms would amplify the rounding of half precision
            a, b = _checks.widened(a), _checks.widened(b)
        a, b = (x.reshape(problem.array_shape(name, batch)) for x, name in zip((a, b), _others(result), strict=True))
        return kernel(a, b).astype(output.dtype).reshape(output.shape[stacked:])

    for _ in range(stacked):
        # `vmap` would make a grouped convolution, which is several times slower than a loop on a CPU.
        run = _looped(run) if method == "lax" and on_cpu and not is_partitioned(context) else jax.vmap(run)
    if explicit := output.sharding.mesh.explicit_axes:
        run = jax.sharding.auto_axes(run, axes=explicit, out_sharding=output.sharding)
    return mlir.lower_fun(run, multiple_results=False)(context, *operands)


def _looped(kernel: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    # Two at a time, one can run on the cores that the other leaves idle.
    return lambda *operands: lax.scan(lambda _, each: (None, kernel(*each)), None, operands, unroll=2)[1]


ad.defjvp(
    _convolution_p,
    lambda tangent, a, b, **options: convolve(tangent, b, **options),
    lambda tangent, a, b, **options: convolve(a, tangent, **options),
)
ad.primitive_transposes[_convolution_p] = _transpose
batching.primitive_batchers[_convolution_p] = _batch
mlir.register_lowering(_convolution_p, functools.partial(_lower, platform="other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_convolution_p, functools.partial(_lower, platform=_platform), platform=_platform)

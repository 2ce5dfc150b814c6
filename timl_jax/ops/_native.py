"""One JAX primitive for the operations that have both a CPU kernel and a plain JAX form.

The choice is made when a program is lowered. The plain form serves everything that the kernel cannot: other
platforms, automatic sharding, `jax.export`, and derivatives. To make reverse mode run a kernel too, write the backward
pass as another operation, and give its `adjoint` as the tangent in a `jax.custom_jvp`.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from timl_jax.kernels import Buffer, Kernel, Target, cpu_target, launcher
from timl_jax.ops._fusion import is_exported, is_partitioned

ArrayList = Sequence[jax.Array]


class Operation(Hashable, Protocol):
    """A hashable description of a function of arrays of fixed shapes."""

    def plain(self, *arrays: Any, **options: Any) -> ArrayList:
        """Compute it in JAX, from the kernel's inputs."""
        ...

    def kernel(self, target: Target) -> Kernel:
        """Give the kernel that computes the same."""
        ...


def takes(*arrays: jax.Array | None) -> bool:
    """Tell whether arrays may go to a kernel: any floats are float32, and none is empty or explicitly sharded."""
    avals = [jax.typeof(x) for x in arrays if x is not None]
    return all(aval.dtype in ("float32", "int32", "bool") and is_whole(aval) for aval in avals)


def is_whole(aval: Any) -> bool:
    """Tell whether an array has elements, and is not explicitly sharded."""
    return math.prod(aval.shape) > 0 and not aval.sharding.mesh.explicit_axes


def run_operation(operation: Operation, *arrays: jax.Array) -> ArrayList:
    """Apply an operation."""
    return _bind(*arrays, operation=operation, fixed=None, stacked=0)


def adjoint(operation: Operation, fixed: ArrayList, tangents: ArrayList) -> ArrayList:
    """Apply the transpose of an operation that is linear in the inputs after the `fixed` ones.

    Reverse mode transposes this once more, and so runs the operation itself.
    """
    return _bind(*fixed, *tangents, operation=operation, fixed=len(fixed), stacked=0)


def varying_alike(arrays: ArrayList) -> list[jax.Array]:
    """Under `shard_map`, make arrays vary over the same axes. The cast's adjoint is the sum that a gradient needs."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - each)) for each in own]
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)]


def lowering_target(context: mlir.LoweringRuleContext) -> Target | None:
    """Describe the CPU, if the program that is being lowered for it may use kernels."""
    if is_exported(context) or is_partitioned(context) or not all(map(is_whole, context.avals_in)):
        return None
    return cpu_target()


# Each operand has `stacked` leading axes of separate calls. `fixed` is None, or makes this the operation's adjoint.
_native_p = Primitive("timl_native")
_native_p.multiple_results = True


def _bind(*arrays: jax.Array, **options: Any) -> ArrayList:
    return _native_p.bind(*varying_alike(arrays), **options)


@functools.lru_cache(maxsize=1024)
def _results(operation: Operation, fixed: int | None) -> Sequence[Buffer]:
    kernel = operation.kernel(Target(8, 16))  # every target has the same inputs and outputs
    return kernel.outputs if fixed is None else kernel.inputs[fixed:]


@_native_p.def_abstract_eval
def _abstract_eval(
    *avals: jax.core.ShapedArray, operation: Operation, fixed: int | None, stacked: int
) -> list[jax.core.ShapedArray]:
    like = avals[0]
    whole = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=like.shape[:stacked] + shape, dtype=jnp.dtype(dtype), sharding=whole, weak_type=False)
        for shape, dtype in _results(operation, fixed)
    ]


def _plain(*arrays: jax.Array, operation: Operation, fixed: int | None, stacked: int) -> ArrayList:
    if stacked:
        return jax.vmap(functools.partial(_plain, operation=operation, fixed=fixed, stacked=stacked - 1))(*arrays)
    if fixed is None:
        return list(operation.plain(*arrays))
    likes = _abstract_eval(jax.typeof(arrays[0]), operation=operation, fixed=fixed, stacked=0)
    linear = jax.linear_transpose(lambda *rest: list(operation.plain(*arrays[:fixed], *rest)), *likes)
    return list(linear(list(arrays[fixed:])))


def _jvp(primals: ArrayList, tangents: ArrayList, **options: Any) -> tuple[ArrayList, ArrayList]:
    moving = [place for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    function = _of_some(primals, moving, options)
    return jax.jvp(function, [primals[place] for place in moving], [tangents[place] for place in moving])


def _transpose(
    cotangents: ArrayList, *operands: Any, operation: Operation, fixed: int | None, stacked: int
) -> list[jax.Array | None]:
    cotangents, options = [*map(ad.instantiate_zeros, cotangents)], {"operation": operation, "stacked": stacked}
    wanted = [place for place, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    if fixed is None:
        function = _of_some(operands, wanted, options | {"fixed": None})
        pulled = jax.linear_transpose(function, *(operands[place].aval for place in wanted))(cotangents)
        found = dict(zip(wanted, pulled, strict=True))
    else:
        found = dict(enumerate(_bind(*operands[:fixed], *cotangents, fixed=None, **options), fixed))
    return [found[place] if place in wanted else None for place in range(len(operands))]


def _of_some(operands: Sequence[jax.Array], places: Sequence[int], options: dict[str, Any]) -> Callable[..., ArrayList]:
    """Give the plain form as a function of some of its operands."""
    return lambda *some: _plain(*(dict(enumerate(operands)) | dict(zip(places, some, strict=True))).values(), **options)


def _batch(
    arrays: ArrayList, axes: Sequence[int | None], *, stacked: int, **options: Any
) -> tuple[ArrayList, list[int]]:
    results = _bind(*stack(arrays, axes), stacked=stacked + 1, **options)
    return results, [0] * len(results)


def stack(arrays: ArrayList, axes: Sequence[int | None]) -> list[jax.Array]:
    """Bring the axis that `vmap` maps to the front of each array, and broadcast those that lack it."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return [lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def _lower_on_cpu(
    context: Any, *operands: ir.Value, operation: Operation, fixed: int | None, stacked: int
) -> Sequence[ir.Value]:
    if fixed is None and (cpu := lowering_target(context)):
        kernel = operation.kernel(cpu).stacked(context.avals_in[0].shape[:stacked])
        if launch := launcher(kernel):
            return mlir.lower_fun(launch)(context, *operands)
    return mlir.lower_fun(_plain)(context, *operands, operation=operation, fixed=fixed, stacked=stacked)


@_native_p.def_impl
def _impl(*arrays: jax.Array, **options: Any) -> ArrayList:
    with jax.disable_jit(False):
        return _compiled(*arrays, **options)


_compiled = jax.jit(_bind, static_argnames=("operation", "fixed", "stacked"))
ad.primitive_jvps[_native_p] = _jvp
ad.primitive_transposes[_native_p] = _transpose
batching.primitive_batchers[_native_p] = _batch
mlir.register_lowering(_native_p, mlir.lower_fun(_plain))
mlir.register_lowering(_native_p, _lower_on_cpu, platform="cpu")

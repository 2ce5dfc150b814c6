"""Control over what XLA's CPU backend fuses, where no generated kernel runs.

Left alone, it fuses a gather with all that leads up to it, and so computes each value once for every tap that
reads it. It also fuses the reshape before a matrix product, and then cannot vectorise the loop.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

_stored_p = Primitive("timl_stored")
_barrier = jax.jit(lax.optimization_barrier)


def stored[Tree](x: Tree) -> Tree:
    """Return some arrays, and on a CPU have all written to memory before any is read. So too for their gradients."""
    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, _stored_p.bind(*leaves)) if leaves else x


def is_partitioned(context: Any) -> bool:
    """Tell whether XLA will split the program that is being lowered between devices by itself."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside `shard_map`, which may leave some of its mesh to XLA
        return any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


def is_exported(context: mlir.LoweringRuleContext) -> bool:
    """Tell whether the program that is being lowered is for `jax.export`, and so must be portable."""
    return context.module_context.lowering_parameters.for_export


def _call(*arrays: jax.Array) -> Sequence[jax.Array]:
    # jax 0.12 would otherwise turn the transpose before a barrier into a layout, and copy after the barrier.
    arrays = tuple(with_layout_constraint(x, Layout(tuple(range(x.ndim)))) for x in arrays)
    # jax 0.10 drops a bare barrier before it fuses, but keeps a call that may not be inlined.
    with set_xla_metadata(inlineable=False):
        return _barrier(arrays)


def _lower_on_cpu(context: mlir.LoweringRuleContext, *arrays: ir.Value) -> Sequence[ir.Value]:
    return arrays if is_partitioned(context) or is_exported(context) else mlir.lower_fun(_call)(context, *arrays)


_stored_p.multiple_results = True
_stored_p.def_impl(lambda *arrays: arrays)
_stored_p.def_abstract_eval(lambda *arrays: arrays)
ad.deflinear2(_stored_p, lambda cotangents, *arrays: stored([*map(ad.instantiate_zeros, cotangents)]))
batching.primitive_batchers[_stored_p] = lambda arrays, axes: (stored(arrays), axes)
mlir.register_lowering(_stored_p, lambda context, *arrays: arrays)
mlir.register_lowering(_stored_p, _lower_on_cpu, platform="cpu")

"""Control over what XLA's CPU backend fuses.

Left alone, it fuses a gather with all that leads up to it, and so computes each value once for every tap that
reads it. It also fuses the reshape before a matrix product, and then cannot vectorise the loop.
"""

from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_stored = Primitive("timl_stored")
_barrier = jax.jit(lax.optimization_barrier)


def stored(x: jax.Array) -> jax.Array:
    """Return `x`, and on a CPU have it written to memory here. The same holds for its gradient."""
    return _stored.bind(x)


def is_partitioned(context: Any) -> bool:
    """Tell whether XLA will split the program that is being lowered between devices by itself."""
    return getattr(context.module_context.axis_context, "num_devices", 1) > 1


def _call(x: jax.Array) -> jax.Array:
    # jax 0.10 drops a bare barrier before it fuses, but keeps a call that may not be inlined.
    with set_xla_metadata(inlineable=False):
        return _barrier(x)


def _lower_on_cpu(context: Any, x: Any) -> Any:
    return [x] if is_partitioned(context) else mlir.lower_fun(_call, multiple_results=False)(context, x)


_stored.def_impl(lambda x: x)
_stored.def_abstract_eval(lambda x: x)
ad.deflinear2(_stored, lambda cotangent, x: [stored(cotangent)])
batching.defvectorized(_stored)
mlir.register_lowering(_stored, lambda context, x: [x])
mlir.register_lowering(_stored, _lower_on_cpu, platform="cpu")

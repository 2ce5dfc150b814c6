"""`accelerate`."""

import functools
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import jax

from timl_jax._errors import DTypeError
from timl_jax.rewriting.jaxprs import run_rewritten

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give the same function, to rounding, with its `lax` convolutions and window poolings run by our CPU kernels.

    It reaches inside `jit`, `scan`, `while_loop`, `cond`, `checkpoint` and custom derivatives, and may go inside or
    outside `grad` and `vmap`. `fn` is traced as by `jit`, but its arguments and its results may be anything: Flax and
    Equinox modules, flags and strings. What the kernels do not cover stays exactly as it was, as does everything on
    a GPU. A value that is not finite may spread within its image, as under `conv2d(method="auto")`.

    >>> import jax.numpy as jnp
    >>> def edges(x):
    ...     return jax.lax.conv(x, jnp.array([[[-1.0, 1.0]]]), (1,), "VALID")
    >>> jax.jit(accelerate(edges))(jnp.array([[[1.0, 2.0, 4.0]]]))
    Array([[[1., 2.]]], dtype=float32)
    """
    if not callable(fn):
        raise DTypeError(f"accelerate takes a function, such as a loss or model.apply; got {type(fn).__name__}")

    # A module's attributes are its weights, which the wrapper must not copy.
    @functools.wraps(fn, updated=())
    def accelerated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if jax.default_backend() != "cpu":
            return fn(*args, **kwargs)
        if (nnx := sys.modules.get("flax.nnx")) is not None:
            return _with_nnx(nnx, fn, args, kwargs)
        return run_rewritten(lambda: fn(*args, **kwargs))

    return accelerated


def _with_nnx(nnx: ModuleType, *call: Any) -> Any:
    """Flax NNX's objects change in place, which a trace may do only to its own copies. Carry the changes back."""

    def is_node(value: Any) -> bool:
        return isinstance(value, nnx.Object | nnx.Variable)

    leaves, structure = jax.tree.flatten(call, is_node)
    nodes = {place: leaf for place, leaf in enumerate(leaves) if is_node(leaf)}
    if not nodes:
        return run_rewritten(lambda: call[0](*call[1], **call[2]))

    def on_copies() -> Any:
        copies = nnx.clone(nodes)
        fn, args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | copies).values())
        before = jax.tree.leaves(nnx.state(copies))
        result = fn(*args, **kwargs)
        after = jax.tree.leaves(state := nnx.state(copies))
        return result, None if len(before) == len(after) and all(map(operator.is_, before, after)) else state

    result, state = run_rewritten(on_copies)
    if state is not None:
        nnx.update(nodes, state)
    return result

"""`accelerate`."""

import functools
import sys
from collections.abc import Callable

import jax

from timl_jax._errors import DTypeError
from timl_jax.rewriting._jaxprs import run_rewritten
from timl_jax.rewriting._nnx import run_with_objects


def accelerate[**Arguments, Result](fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give the same function, to rounding, with its `lax` convolutions and window poolings run by our CPU kernels.

    It reaches inside `jit`, `scan`, `while_loop`, `cond`, `checkpoint` and custom derivatives, and may go inside or
    outside `grad` and `vmap`. `fn` is traced as by `jit`, but its arguments may be anything, and its results any
    pytree. What the kernels do not cover stays exactly as it was, as does everything on a GPU. A value that is not
    finite may spread within its image, as under `conv2d(method="auto")`.

    >>> def edges(x):
    ...     return jax.lax.conv(x, jnp.array([[[-1.0, 1.0]]]), (1,), "VALID")
    >>> jax.jit(timl.accelerate(edges))(jnp.array([[[1.0, 2.0, 4.0]]]))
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
            return run_with_objects(nnx, fn, args, kwargs)
        return run_rewritten(lambda: fn(*args, **kwargs))

    return accelerated

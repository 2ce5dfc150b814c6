"""What every operator shares: one compiled program a call, and 64-bit input kept whole."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import numpy as np

from timl_jax._checks import is_traced

KEEPS_WIDTH: set[Callable[..., object]] = set()
_WIDE = frozenset(map(np.dtype, ["int64", "uint64", "float64"]))
_UNCHANGED = contextlib.nullcontext()


def operator[F: Callable[..., object]](arrays: int = 1, traced: Iterable[str] = ()) -> Callable[[F], F]:
    """Compile a function whose first `arrays` parameters, and those named in `traced`, are arrays.

    The other parameters are static options. An option may also be a list, or a traced number.
    """

    def decorate(fn: F) -> F:
        parameters = inspect.signature(fn).parameters
        static = frozenset(list(parameters)[arrays:]) - frozenset(traced)
        by_place = sum(each.kind != each.KEYWORD_ONLY for each in parameters.values())
        compiled = jax.jit(fn, static_argnames=tuple(static))

        @functools.wraps(fn)
        def call(*args: object, **kwargs: object) -> object:
            if len(args) > by_place:
                return fn(*args, **kwargs)  # for Python's own error: `jit` would take the extra one for an array
            try:
                hash((args[arrays:], *[kwargs[name] for name in kwargs if name in static]))
            except TypeError:
                positional = hashable(args[arrays:])
                named = {name: hashable(kwargs[name]) for name in kwargs if name in static}
                run = fn if is_traced(*jax.tree.leaves((positional, named))) else compiled
                return run(*args[:arrays], *positional, **kwargs | named)
            return compiled(*args, **kwargs)

        return cast(F, call)

    return decorate


def hashable(option: Any) -> Any:
    """Turn the lists, concrete arrays and NumPy scalars in an option into tuples of Python values."""
    if isinstance(option, np.ndarray | np.generic | jax.Array) and not is_traced(option):
        option = option.tolist()
    return tuple(map(hashable, option)) if isinstance(option, list | tuple) else option


def is_wide(x: object) -> bool:
    """Tell whether `x` is a 64-bit array, which JAX narrows silently unless x64 is on."""
    return getattr(x, "dtype", None) in _WIDE and not isinstance(x, np.generic)


def width_scope(arguments: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """Turn x64 on for one call, if it has a 64-bit array and no traced one."""
    arguments = list(arguments)
    return jax.enable_x64(True) if any(map(is_wide, arguments)) and not is_traced(*arguments) else _UNCHANGED


def keeps_width[F: Callable[..., object]](fn: F) -> F:
    """Make a function compute concrete 64-bit arrays in 64 bits, whatever JAX's setting."""

    @functools.wraps(fn)
    def call(*args: object, **kwargs: object) -> object:
        with width_scope((*args, *kwargs.values())):
            return fn(*args, **kwargs)

    KEEPS_WIDTH.add(call)
    return cast(F, call)

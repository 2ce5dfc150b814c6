"""The large compiled programs that the package keeps.

One can hold hundreds of memory mappings, of which Linux allows a process 65,530, and `jit` alone keeps thousands.
"""

import functools
from collections.abc import Callable, Hashable

import jax
from jaxtyping import PyTree

MOST_KEPT = 32


@functools.lru_cache(maxsize=MOST_KEPT)
def cached_program(
    fn: Callable[..., PyTree], *static: Hashable, donated: tuple[int, ...] = (), shapes: Hashable = ()
) -> jax.stages.Wrapped:
    """Give `jit(partial(fn, *static))`. It is dropped, with its code, when `MOST_KEPT` others have been used since.

    Each new set of argument shapes adds code to it, so give as `shapes` those that may take many values.
    """

    def program(*arguments: PyTree) -> PyTree:
        return fn(*static, *arguments)

    program.__name__ = fn.__name__.strip("_")
    return jax.jit(program, donate_argnums=donated)

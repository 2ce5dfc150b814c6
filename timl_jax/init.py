"""Weight initialisers. Each is a value that can be compared and saved, and is called as `(key, shape)`."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from timl_jax import _checks, random
from timl_jax._errors import ArgumentError

__all__ = ["Initializer", "constant", "gaussian", "he", "uniform", "xavier"]


@dataclasses.dataclass(frozen=True)
class Initializer:
    """One of this module's functions by name, with its arguments.

    >>> timl.init.Initializer("constant", (0.5,)) == timl.init.constant(0.5)
    True
    """

    kind: str
    arguments: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        counts = {"constant": 1, "gaussian": 2, "uniform": 2, "xavier": 0, "he": 0}
        _checks.choice("the initialiser", self.kind, counts)
        numbers = isinstance(self.arguments, tuple) and all(map(_is_number, self.arguments))
        if not numbers or len(self.arguments) != counts[self.kind]:
            raise ArgumentError(f"{self.kind} takes {counts[self.kind]} numbers, got {self.arguments!r:.100}")

    def __call__(self, key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Draw weights whose first axis is the output, as in OIHW. The fan-in is the product of the rest."""
        fan_in = math.prod(shape[1:])
        if self.kind == "constant":
            return jnp.full(shape, self.arguments[0], dtype)
        # A draw takes longer to compile than to run, so small weights share two sizes of draw.
        count = math.prod(shape)
        size = (next((size for size in (2**14, 2**19) if count <= size), count),)
        if self.kind in ("gaussian", "he"):
            std, mean = self.arguments or (math.sqrt(2 / fan_in), 0.0)
            draws = random.normal(key, size, mean=mean, std=std, dtype=dtype)
        else:
            low, high = self.arguments or (-math.sqrt(3 / fan_in), math.sqrt(3 / fan_in))
            draws = random.uniform(key, size, low=low, high=high, dtype=dtype)
        return _first(draws, tuple(shape))

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.arguments))})"


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**31)


@functools.partial(jax.jit, static_argnums=1)
def _first(draws: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return draws[: math.prod(shape)].reshape(shape)


def constant(value: float = 0.0) -> Initializer:
    """Fill with one value.

    >>> timl.init.constant(0.5)(jax.random.key(0), (2,))
    Array([0.5, 0.5], dtype=float32)
    """
    return Initializer("constant", (float(value),))


def gaussian(std: float = 1.0, *, mean: float = 0.0) -> Initializer:
    """Draw from a normal distribution.

    >>> round(timl.init.gaussian(std=3.0)(jax.random.key(0), (100, 100)).std().item())
    3
    """
    return Initializer("gaussian", (float(_checks.within("std", std, 0)), float(mean)))


def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    """Draw uniformly between `low` and `high`.

    >>> round(timl.init.uniform(2.0, 4.0)(jax.random.key(0), (100, 100)).mean().item())
    3
    """
    return Initializer("uniform", (float(low), float(_checks.within("high", high, low))))


def xavier() -> Initializer:
    """Draw uniformly within `±sqrt(3 / fan_in)`, as Caffe does.

    >>> round(timl.init.xavier()(jax.random.key(0), (1000, 12)).max().item(), 2)
    0.5
    """
    return Initializer("xavier")


def he() -> Initializer:
    """Draw from a normal distribution of variance `2 / fan_in`.

    >>> round(timl.init.he()(jax.random.key(0), (1000, 8)).std().item(), 1)
    0.5
    """
    return Initializer("he")

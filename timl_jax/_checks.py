"""Checks of options and values, which return them in one normal form."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from timl_jax._errors import ArgumentError, DTypeError

Shape = tuple[int, ...]
Pair = tuple[int, int]
IntOrPair = int | Sequence[int]
AnyArray = jax.Array | np.ndarray


class ArraySource(Protocol):
    """An array of JAX or NumPy, or rows of one that stay on the disk until they are indexed."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def ndim(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...
    def __array__(self) -> np.ndarray: ...


def is_traced(*values: object) -> bool:
    """Tell whether any value is abstract, as under `jit`, so that only its shape can be checked."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def is_float(x: AnyArray | jax.ShapeDtypeStruct) -> bool:
    """Tell whether an array has a real floating-point dtype, bfloat16 included."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Return a whole number of at least `minimum`."""
    if is_traced(value):
        raise DTypeError(f"{name} is traced but sets a shape; make it static, for example with a closure")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise DTypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def pair(name: str, value: object, minimum: int = 1) -> Pair:
    """Return (rows, cols) from one integer or two."""
    if not isinstance(value, Sequence | np.ndarray):
        value = (value, value)
    if len(value) != 2:
        raise ArgumentError(f"{name} must be an integer or (rows, cols), got {value!r}")
    return integer(name, value[0], minimum), integer(name, value[1], minimum)


def integers(name: str, values: object, minimum: int = 1) -> tuple[int, ...]:
    """Return a sequence of whole numbers of at least `minimum`."""
    if not isinstance(values, Sequence | np.ndarray):
        raise DTypeError(f"{name} must be a tuple of integers, got {values!r}")
    return tuple(integer(f"each of {name}", each, minimum) for each in values)


def number(name: str, value: object) -> None:
    """Refuse anything but a number, and NaN."""
    within(name, value, -math.inf)


def choice(name: str, value: object, options: Iterable[object]) -> None:
    """Refuse a value that is not one of `options`."""
    options = list(options)
    if value not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def within(name: str, value: Any, low: float, high: float = math.inf) -> Any:
    """Refuse a concrete number outside [low, high]. A traced one becomes NaN there."""
    if type(value) is float and low <= value <= high:  # the usual case, which an eager call should not pay for
        return value
    if is_traced(value):
        return jnp.where((value >= low) & (value <= high), value, jnp.nan)
    if not isinstance(value, numbers.Real | jax.Array | np.ndarray) or (hasattr(value, "shape") and value.shape):
        raise DTypeError(f"{name} must be a number, got {value!r}")
    if not low <= (value if isinstance(value, int) else float(value)) <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ArgumentError(f"{name} must be {bounds}, got {value}")
    return value


def interval(name: str, bounds: object, low: float, high: float) -> tuple[float, float]:
    """Return (least, most), both within [low, high]."""
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise DTypeError(f"{name} must be (least, most), got {bounds!r}")
    least = float(within(f"the least {name}", bounds[0], low, high))
    return least, float(within(f"the most {name}", bounds[1], least, high))


def indices(name: str, value: Any, low: int, stop: float) -> None:
    """Refuse anything but integers, and concrete ones outside `range(low, stop)`."""
    traced = is_traced(value)
    value = value if traced else np.asarray(value)
    if value.dtype.kind not in "iu":
        raise DTypeError(f"{name} must be integers, got {value.dtype}")
    if not traced and value.size and (value.min() < low or value.max() >= stop):
        bad = value[(value < low) | (value >= stop)].flat[0]
        raise ArgumentError(f"{name} must be from {low} to {stop - 1}, but one is {bad}")


def same_shape(**arrays: AnyArray) -> None:
    """Refuse arrays whose shapes differ: nothing is broadcast."""
    if len({x.shape for x in arrays.values()}) > 1:
        found = " and ".join(f"{name} {x.shape}" for name, x in arrays.items())
        raise ArgumentError(f"{found} must have the same shape")


def floating(x: ArrayLike) -> jax.Array:
    """Return `x` as real floats. Integers become float32, so that they never wrap."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise DTypeError(f"expected real numbers, got {x.dtype}")
    return x if is_float(x) else x.astype(jnp.float32)


def widened(x: ArrayLike) -> jax.Array:
    """Return `x` in float32 or wider, the least that a sum may run in."""
    x = floating(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))

"""Activations and their slopes on a kernel's vectors, accurate to about 2e-7 of their input. NaN stays NaN."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from timl_jax.kernels._language import Value

# Adding this leaves a float's nearest integer in its lowest bits.
_ROUNDER = 1.5 * 2**23
# The normal distribution's tail is `exp(-x²/2)` times this polynomial in `1 / (1 + _TAIL_RATE · x)`:
# Abramowitz and Stegun, formula 7.1.26.
_TAIL = [0, *(each / 2 for each in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))]
_TAIL_RATE = 0.3275911 / math.sqrt(2)


class VectorActivation(NamedTuple):
    """`forward(x)`, and `backward(x, g)`, which is `g` times the slope at `x`."""

    forward: Callable[[Value], Value]
    backward: Callable[[Value, Value], Value]


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    return functools.reduce(lambda total, each: total * x + each, coefficients[-2::-1], x.like(coefficients[-1]))


def _decay(x: Value) -> Value:
    """Give `exp(x)` for `x <= 0`, as a power of two times the series of what is left."""
    rounded = x * math.log2(math.e) + _ROUNDER
    rest = x + (rounded - _ROUNDER) * -math.log(2)
    power = (rounded.view("i32") * 2**23 + 127 * 2**23).view("float")
    return (x < -80).pick(0, power * _polynomial([1 / math.factorial(n) for n in range(7)], rest))


def _sigmoid(x: Value) -> Value:
    small = _decay(x.apply("fabs") * -1)
    return (x > 0).pick(1, small) / (small + 1)


def _silu_backward(x: Value, g: Value) -> Value:
    gate = _sigmoid(x)
    return g * gate * (x * (1 - gate) + 1)


def _normal(x: Value) -> tuple[Value, Value]:
    """Give the normal distribution's share below `x`, and `exp(-x²/2)`."""
    bell = _decay(x * x * -0.5)
    tail = bell * _polynomial(_TAIL, 1 / (x.apply("fabs") * _TAIL_RATE + 1))
    return (x > 0).pick(1 - tail, tail), bell


def _gelu_backward(x: Value, g: Value) -> Value:
    below, bell = _normal(x)
    return g * (x * bell * (1 / math.sqrt(2 * math.pi)) + below)


def _clipped(x: Value, high: float) -> Value:
    return (x < 0).pick(0, (x > high).pick(high, x))


ACTIVATIONS = {
    "relu": VectorActivation(lambda x: (x < 0).pick(0, x), lambda x, g: (x > 0).pick(g, 0)),
    "relu6": VectorActivation(lambda x: _clipped(x, 6), lambda x, g: ((x > 0) & (x < 6)).pick(g, 0)),
    "silu": VectorActivation(lambda x: x * _sigmoid(x), _silu_backward),
    "gelu": VectorActivation(lambda x: x * _normal(x)[0], _gelu_backward),
    "hard_swish": VectorActivation(
        lambda x: x * _clipped(x * (1 / 6) + 0.5, 1),
        lambda x, g: (x <= -3).pick(0, (x >= 3).pick(g, g * (x * (1 / 3) + 0.5))),
    ),
}

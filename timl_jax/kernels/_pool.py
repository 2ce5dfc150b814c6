"""What the pooling kernels share."""

import math
from typing import Literal, NamedTuple

from timl_jax._windows import Windows
from timl_jax.kernels._language import Code, Index, Value, Variable


class Pool(NamedTuple):
    """The maximum or the mean of each window. A `count_padding` of None divides by nothing, for the sum."""

    kind: Literal["max", "mean"]
    windows: Windows
    count_padding: bool | None = True


class Largest:
    """A running maximum and its tap. NaN wins, and so does the latest of equals: offer the taps from last to first."""

    def __init__(self, code: Code) -> None:
        self.value, self.tap = Variable(code.zeros() - math.inf), Variable(code.zeros("i32"))

    def offer(self, value: Value, tap: Index, where: Value | None = None) -> None:
        """Take a value in the lanes in which it wins."""
        wins = (value >= self.value.get()) | ~value.equals(value)
        wins = wins if where is None else wins & where
        self.value.set(wins.pick(value, self.value.get()))
        self.tap.set(wins.pick(value.code.index(tap).astype("i32").splat(), self.tap.get()))

"""The exact remainder of 32-bit numbers, with the divisor's sign, by long division in float64."""

import math

from timl_jax.kernels.kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels.language import Code, Index, Pointer, Value, Variable

# A 24-bit divisor times 27 bits of quotient is exact in float64.
_STEP_BITS = 27
# Adding this and taking it away rounds a float64 to a whole number.
_ROUNDER = 1.5 * 2.0**52


def kernel(x: Buffer, divisor: Buffer, zero_keeps_x: bool, in_place: bool, target: Target) -> Kernel:
    """Give the kernel for one divisor, or one for each of `x`. The result has the divisor's dtype."""
    size, lanes, scalar = math.prod(x.shape), target.lanes, math.prod(divisor.shape) == 1
    step = 2 * ITEM_FLOATS // lanes

    def body(code: Code, item: Index, scratch: Pointer, dividends: Pointer, divisors: Pointer, output: Pointer) -> None:
        def prepare(d: Value) -> "_Floats | _Integers":
            return _Floats(d) if divisor.dtype == "float32" else _Integers(d, zero_keeps_x)

        shared = prepare(divisors.scalar().splat()) if scalar else None

        def divide(start: Index, count: int) -> None:
            by = shared or prepare((divisors + start).load(count))
            (output + start).store(by.remainder((dividends + start).load(count)), count)

        for vector in code.range(*Span.of(item, step, size // lanes)):
            divide(vector * lanes, lanes)
        if size % lanes:
            with code.when(code.index(item).equals(0)):
                divide(size - size % lanes, size % lanes)

    stage = Stage((max(blocks(size // lanes, step), 1),), body)
    return Kernel("remainder", [x, divisor], [Buffer(x.shape, divisor.dtype)], [stage], size, in_place=in_place)


class _Divisor:
    def __init__(self, divisor: Value) -> None:
        wide = divisor.astype("double")
        self.divisor, self.size, self.sign = divisor, wide.apply("fabs"), wide.like(1).apply("copysign", wide)
        self.inverse, self.finite = 1 / self.size, self.size.equals(math.inf).pick(0, self.size)

    def distance(self, rest: Value) -> Value:
        """Give the remainder's magnitude, where the quotient times the divisor is exact."""
        rest -= (rest * self.inverse + _ROUNDER - _ROUNDER) * self.finite
        return rest + (rest < 0).pick(self.size, 0)


class _Integers(_Divisor):
    def __init__(self, divisor: Value, zero_keeps_x: bool) -> None:
        self.zero, self.zero_keeps_x = divisor.equals(0), zero_keeps_x
        super().__init__(self.zero.pick(1, divisor))

    def remainder(self, x: Value) -> Value:
        result = (self.distance(x.astype("double") * self.sign) * self.sign).astype("i32")
        return self.zero.pick(x, result) if self.zero_keeps_x else result


class _Floats(_Divisor):
    def __init__(self, divisor: Value) -> None:
        super().__init__(divisor)
        # Rounding may reach the divisor itself, which is outside the range of a remainder.
        size = divisor.apply("fabs")
        self.largest = size.equals(math.inf).pick(size, (size.view("i32") - 1).view("float"))
        self.long = self.size * 2.0**_STEP_BITS

    def remainder(self, x: Value) -> Value:
        code = x.code
        rest = Variable(x.astype("double") * self.sign)
        with (
            code.when((rest.get().apply("fabs") > self.long).any()),
            code.repeating(lambda: self._long(rest.get()).any()),
        ):
            leading = ((rest.get() * self.inverse).view("i64") & -(2 ** (53 - _STEP_BITS))).view("double")
            rest.set(self._long(rest.get()).pick(rest.get() - leading * self.finite, rest.get()))
        distance = self.distance(rest.get()).astype("float")
        return (distance > self.largest).pick(self.largest, distance).apply("copysign", self.divisor)

    def _long(self, rest: Value) -> Value:
        quotient = (rest * self.inverse).apply("fabs")
        return (quotient > 2.0**_STEP_BITS) & (quotient < math.inf)

"""The exact remainder of 32-bit numbers, with the divisor's sign."""

import math

from timl_jax.kernels._kernel import ITEM_FLOATS, Buffer, Kernel, Span, Stage, Target, blocks
from timl_jax.kernels._language import Code, Index, Pointer, Type, Value, Variable

# A 24-bit divisor times 27 bits of quotient is exact in float64.
_STEP_BITS = 27


def remainder_kernel(x: Buffer, divisor: Buffer, zero_keeps_x: bool, in_place: bool, target: Target) -> Kernel:
    """Give the kernel for one divisor, or one for each of `x`. The result has the divisor's dtype."""
    size, lanes, scalar = math.prod(x.shape), target.lanes, math.prod(divisor.shape) == 1
    step = 2 * ITEM_FLOATS // lanes

    def body(code: Code, item: Index, scratch: Pointer, dividends: Pointer, divisors: Pointer, output: Pointer) -> None:
        shared = divisors.scalar().splat()

        def divide(start: Index, count: int) -> None:
            # LLVM moves what depends only on a shared divisor out of the loop.
            operands = (dividends + start).load(count), shared if scalar else (divisors + start).load(count)
            result = _of_floats(*operands) if divisor.dtype == "float32" else _of_integers(*operands, zero_keeps_x)
            (output + start).store(result, count)

        for vector in code.range(*Span.of(item, step, size // lanes)):
            divide(vector * lanes, lanes)
        if size % lanes:
            with code.when(code.index(item).equals(0)):
                divide(size - size % lanes, size % lanes)

    stage = Stage((max(blocks(size // lanes, step), 1),), body)
    return Kernel(
        "remainder",
        [x, divisor],
        [Buffer(x.shape, divisor.dtype)],
        [stage],
        size,
        overwrites=(0, 0) if in_place else None,
    )


def _of_integers(x: Value, divisor: Value, zero_keeps_x: bool) -> Value:
    zero = divisor.equals(0)
    wide = zero.pick(1, divisor).astype("double")
    size, sign = wide.apply("fabs"), wide.like(1).apply("copysign", wide)
    result = (_last_step(x.astype("double") * sign, size) * sign).astype("i32")
    return zero.pick(x, result) if zero_keeps_x else result


def _of_floats(x: Value, divisor: Value) -> Value:
    code, size, sign = x.code, divisor.apply("fabs"), divisor.like(1).apply("copysign", divisor)
    distance = Variable(code.zeros())
    needs_long = code.constant(1, Type("i1"))
    if x.type == divisor.type:
        # While the quotient is a small whole number, one fused multiply-add leaves the exact rest in float32.
        rest, short = x * sign, ((size > 2.0**-100) & (size < 2.0**100)).pick(size * 2.0**20, 0)
        with code.when(~(needs_long := (~(x.apply("fabs") < short)).any())):
            quotient = (x.apply("fabs") < size).pick(0, _rounded(rest * (1 / size)))
            distance.set(_not_negative(quotient.apply("fma", 0 - size, rest), size))
    with code.when(needs_long):
        distance.set(_long_division(x.astype("double") * sign.astype("double"), size.astype("double")).astype("float"))
    # Rounding may reach the divisor itself, which is outside the range of a remainder.
    largest = size.equals(math.inf).pick(size, (size.view("i32") - 1).view("float"))
    return (distance.get() > largest).pick(largest, distance.get()).apply("copysign", divisor)


def _long_division(dividend: Value, size: Value) -> Value:
    """Take off the quotient's leading bits, a few at a time, so that each step is exact."""
    rest, inverse = Variable(dividend), 1 / size

    def is_long() -> Value:
        quotient = (rest.get() * inverse).apply("fabs")
        return (quotient > 2.0**_STEP_BITS) & (quotient < math.inf)

    with size.code.repeating(lambda: is_long().any()):
        leading = ((rest.get() * inverse).view("i64") & -(2 ** (53 - _STEP_BITS))).view("double")
        rest.set(is_long().pick(rest.get() - leading * size, rest.get()))
    return _last_step(rest.get(), size)


def _last_step(rest: Value, size: Value) -> Value:
    return _not_negative(rest - _rounded(rest * (1 / size)) * size.equals(math.inf).pick(0, size), size)


def _not_negative(rest: Value, size: Value) -> Value:
    return rest + (rest < 0).pick(size, 0)


def _rounded(x: Value) -> Value:
    """Round a number that is small for its type to a whole one, by pushing its fraction off the mantissa."""
    large = 1.5 * 2.0 ** (52 if x.type.element == "double" else 23)
    return x + large - large

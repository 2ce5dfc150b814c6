import math
from fractions import Fraction

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import timl_jax as timl
from tests.helpers import compilations, eager_and_jit, refuses

MILLION = 1_000_000
BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def rounded_once(x, divisor, dtype):
    """Give the exact remainder of two Python numbers in integer arithmetic, rounded to nearest even."""
    (a, a_scale), (b, b_scale) = x.as_integer_ratio(), divisor.as_integer_ratio()
    scale = max(a_scale, b_scale)
    rest = abs(a * (scale // a_scale) % (b * (scale // b_scale)))
    digits, lowest = dtype
    spare = max(rest.bit_length() - digits, lowest + scale.bit_length() - 1, 0)
    whole, fraction = rest >> spare, 2 * (rest & ((1 << spare) - 1))
    whole += fraction > 1 << spare or (fraction == 1 << spare and whole & 1)
    return math.copysign(math.ldexp(whole, spare - scale.bit_length() + 1), divisor)


def assert_exact(found, x, divisor):
    info, found = jnp.finfo(found.dtype), np.asarray(found)
    x, divisor = np.broadcast_arrays(x, np.asarray(divisor).astype(found.dtype))
    form = info.nmant + 1, info.minexp - info.nmant
    pairs = zip((x if x.dtype.kind in "iu" else x.astype(float)).tolist(), divisor.astype(float).tolist(), strict=True)
    expected = np.array([rounded_once(a, b, form) for a, b in pairs]).astype(found.dtype)
    with np.errstate(under="ignore"):
        expected = np.where(expected == divisor, np.nextafter(divisor, np.zeros_like(divisor)), expected).astype(float)
    flushed = (np.abs(expected) < float(info.tiny)) & (found == 0)
    np.testing.assert_array_equal(found.astype(float)[~flushed], expected[~flushed])
    np.testing.assert_array_equal(np.signbit(found.astype(float)), divisor < 0)


def normal_numbers(dtype, count, seed):
    info, rng = jnp.finfo(dtype), np.random.default_rng(seed)
    mantissas = 1 + rng.integers(0, 2**info.nmant, count) / 2**info.nmant
    return (np.ldexp(mantissas, rng.integers(info.minexp, info.maxexp, count)) * rng.choice([-1, 1], count)).astype(
        dtype
    )


def test_the_oracle_agrees_with_fractions():
    for x, divisor in zip(
        normal_numbers("float64", 500, 0).tolist(), normal_numbers("float64", 500, 1).tolist(), strict=True
    ):
        assert rounded_once(x, divisor, (53, -1074)) == float(Fraction(x) % Fraction(divisor))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_million_floats_across_the_whole_range_are_exact(dtype):
    x, divisor = normal_numbers(dtype, MILLION, 0), normal_numbers(dtype, MILLION, 1)
    found = timl.remainder(x, divisor)
    assert found.dtype == x.dtype
    assert_exact(found, x, divisor)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bits", [17, 44])
def test_moderate_quotients_which_take_fewer_steps_are_exact(dtype, bits):
    x, divisor = normal_numbers(dtype, 300_000, 2), normal_numbers(dtype, 300_000, 3)
    with np.errstate(over="ignore"):
        x[::3] = (divisor.astype(float) * np.random.default_rng(4).integers(-(2**bits), 2**bits, len(x)))[::3].astype(
            dtype
        )
    moderate = np.abs(x.astype(float) / divisor.astype(float)) <= 2**bits
    assert_exact(timl.remainder(x[moderate], divisor[moderate]), x[moderate], divisor[moderate])


def test_quotients_at_the_edge_of_each_number_of_steps_are_exact():
    rng = np.random.default_rng(6)
    for bits in np.repeat([26.9, 27.1, 53.9, 54.1], 100):
        divisor = rng.uniform(1, 2, 1).astype("f")
        x = (divisor * rng.choice([-1, 1]) * 2**bits).astype("f")
        assert_exact(timl.remainder(x, divisor), x, divisor)


def integers(dtype, count, seed):
    info, rng = np.iinfo(dtype), np.random.default_rng(seed)
    values = rng.integers(info.min, info.max, count, dtype, endpoint=True) >> rng.integers(0, info.bits, count, dtype)
    values[:2] = info.min, info.max
    return values


@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_a_million_integers_match_python(dtype):
    x, divisor = integers(dtype, MILLION, 0), integers(dtype, MILLION, 1)[::-1]
    found = timl.remainder(x, divisor)
    assert found.dtype == dtype
    assert np.asarray(found).tolist() == [a % b if b else a for a, b in zip(x.tolist(), divisor.tolist(), strict=True)]


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("divisor", [0.1, -3.5, 2.0, 1e-30, -33554436.0, 1e17, 3e19, -3e19, 1e30])
def test_integers_by_floats_are_not_rounded_first(dtype, divisor):
    x = integers(dtype, 2000, 5)
    assert_exact(timl.remainder(x, divisor), x, divisor)


ROWS = [
    (np.int32([[-1, -2], [-3, -4]]), 3.5, np.float32([[2.5, 1.5], [0.5, 3]])),
    (np.int32([5, -5]), 0, np.int32([5, -5])),
    (np.float32([1]), 0, np.float32([np.nan])),
    (np.int32([1]), 0.0, np.float32([np.nan])),
    (np.float32([np.inf, -np.inf, np.nan]), 3, np.float32([np.nan] * 3)),
    (np.float32([np.nan] + [4] * 8191), 3, np.float32([np.nan] + [1] * 8191)),
    (np.float32([-1e-9]), 1, np.float32([BELOW_ONE])),
    (np.float16([-1e-4]), 1, np.float16([1 - 2**-11])),
    (np.float32([-6]), 3, np.float32([0.0])),
    (np.float32([6]), -3, np.float32([-0.0])),
    (np.float32([1e10]), 7, np.float32([4])),
    (np.int32([16777217]), 2.0, np.float32([1])),
    (np.int32([-(2**31)]), -1, np.int32([0])),
    (np.float32([-5, 5, 0]), np.inf, np.float32([np.inf, 5, 0])),
    (np.int32([-5, 5, 0]), np.inf, np.float32([np.inf, 5, 0])),
    (np.float32([[1], [5]]), np.float32([2, 3]), np.float32([[1, 1], [1, 2]])),
    (np.float32([]), 2, np.float32([])),
]


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_the_documented_cases(self):
        for x, other, expected in ROWS:
            found = np.asarray(self.variant(timl.remainder)(x, other))
            np.testing.assert_array_equal(found, expected, strict=True)
            np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))

    @eager_and_jit
    def test_vmap_over_either_argument(self):
        x, other = np.float32([[1e10, -1], [7, 8]]), np.float32([7, -3])
        np.testing.assert_array_equal(self.variant(jax.vmap(timl.remainder))(x, other), [[4, 6], [-2, -1]])

    @eager_and_jit
    def test_a_subnormal_stays_in_range(self):
        assert 0 <= self.variant(timl.remainder)(np.float32(-1e-40), 1) < 1


def test_the_integer_zero_policies():
    x = jnp.array([5, -5])
    np.testing.assert_array_equal(timl.remainder(x, 0, on_zero="zero"), [0, 0])
    np.testing.assert_array_equal(timl.remainder(x, jnp.array([3, 3]), on_zero="raise"), [2, 1])
    for zero in (0, np.int32([1, 0])):
        with refuses("division by zero"):
            timl.remainder(x, zero, on_zero="raise")
    with pytest.raises(Exception, match="integer division by zero"):
        jax.jit(lambda x, other: timl.remainder(x, other, on_zero="raise"))(x, 0).block_until_ready()


def test_64_bit_input_is_kept_without_changing_the_setting():
    np.testing.assert_array_equal(np.asarray(timl.remainder(np.array([2**32 + 5]), 7)), np.array([2]), strict=True)
    np.testing.assert_array_equal(np.asarray(timl.remainder(np.array([1e15 + 0.5]), 2)), np.array([0.5]), strict=True)
    assert timl.remainder(np.int64(2**32 + 5), 7).item() == timl.remainder(2**32 + 5, 7).item() == 2
    assert jnp.ones(1).dtype == np.float32


@pytest.mark.parametrize(
    ("dtype", "other", "cure"),
    [
        ("uint8", -3, "int16"),
        ("int8", 300, "int16"),
        ("float16", 1e5, "float32"),
        ("float16", 1e-8, "float32"),
        ("int32", 2**40, "int64"),
        ("float32", 1e-42, "float64"),
        ("uint32", np.int32(-1), "one dtype"),
    ],
)
def test_a_divisor_that_does_not_fit_names_the_dtype_to_cast_to(dtype, other, cure):
    with refuses(f"cast .*to {cure}", TypeError):
        timl.remainder(np.ones(2, dtype), other)


def test_gradients():
    assert jax.grad(timl.remainder)(-1e-9, 1) == 1
    assert jax.grad(timl.remainder, (0, 1))(-7.5, 2.0) == (1, 4)
    assert jax.grad(timl.remainder)(1e30, 1e-30) == jax.grad(timl.remainder)(5.0, np.inf) == 1
    with jax.enable_x64():
        check_grads(timl.remainder, (jnp.array([7.3, -2.2]), jnp.array(1.7)), order=2)


def test_new_divisors_do_not_compile_again():
    x = jnp.arange(11)
    timl.remainder(x, 2)
    with compilations() as compiled:
        assert [timl.remainder(x, other).tolist()[-1] for other in (3, 4, 7)] == [1, 2, 3]
    assert not compiled


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_inplace_reuses_the_buffer(dtype):
    x = jnp.arange(4096, dtype=dtype) - 9
    address, result = x.unsafe_buffer_pointer(), timl.remainder_inplace(x, 7)
    assert x.is_deleted() and result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, (np.arange(4096) - 9) % 7)


@pytest.mark.parametrize("other", [3.5, np.int32([[2], [3]])])
def test_inplace_refuses_a_result_that_does_not_fit_and_keeps_the_input(other):
    x = jnp.arange(4)
    with refuses("cannot hold"):
        timl.remainder_inplace(x, other)
    assert x.tolist() == [0, 1, 2, 3]

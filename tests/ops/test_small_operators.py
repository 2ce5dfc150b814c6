import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import timl_jax as timl
from tests import reference
from tests.helpers import TOLERANCE, assert_close, eager_and_jit, normal, refuses

KEY = jax.random.key(0)
POINTWISE = {
    timl.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    timl.tanh: np.tanh,
    timl.relu: lambda x: np.maximum(x, 0),
    timl.softplus: lambda x: np.log1p(np.exp(x)),
    timl.linear: lambda x: x,
    timl.softmax: reference.softmax,
    timl.sigmoid_derivative: lambda x: np.exp(-x) / (1 + np.exp(-x)) ** 2,
    timl.tanh_derivative: lambda x: np.cosh(x) ** -2,
    timl.relu_derivative: lambda x: x > 0,
}
LABELS = np.array([2, 0, 1, 2])
COSTS = {
    timl.cross_entropy: lambda x: -np.log(reference.softmax(x)[range(4), LABELS]),
    timl.multinomial_cross_entropy: lambda x: -np.log(x[range(4), LABELS]),
    timl.mean_square_error: lambda x: ((x - np.eye(3)[LABELS]) ** 2).sum(1) / 2,
}


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_activations_in_each_dtype(self):
        every = self.variant(lambda x: [(fn(x), jax.vmap(fn)(x)) for fn in POINTWISE])
        for dtype, tolerance in TOLERANCE.items():
            x = (3 * normal(4, 9)).astype(dtype)
            with jax.enable_x64(dtype == "float64"):
                found = every(x)
            assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {x.dtype}
            assert_close(found, [[naive(reference.wide(x))] * 2 for naive in POINTWISE.values()], tolerance)

    @eager_and_jit
    def test_costs_in_each_dtype_are_float32_or_wider(self):
        every = self.variant(lambda x, y: [(fn(x, y), fn(x, y, reduce=False), jax.vmap(fn)(x, y)) for fn in COSTS])
        for dtype in TOLERANCE:
            x = reference.softmax(normal(4, 3)).astype(dtype)
            with jax.enable_x64(dtype == "float64"):
                found = every(x, LABELS)
            assert_close(
                found, [(each.mean(), each, each) for each in (naive(reference.wide(x)) for naive in COSTS.values())]
            )

    @eager_and_jit
    def test_dropout_with_the_callers_draws_and_its_undoing(self):
        x, draws = normal(5, 6), np.random.default_rng(0).random((5, 6), "f")
        drop = self.variant(lambda x, rate: timl.dropout(None, x, rate, draws=draws))
        output, mask = drop(x, 0.3)
        assert_close((output, mask), (x * (draws >= 0.3) / 0.7, draws >= 0.3))
        assert_close(timl.undo_dropout(draws, mask, 0.3), jax.vjp(lambda x: drop(x, 0.3).output, x)[1](draws))
        assert not np.any(jax.grad(lambda x: drop(x, 1.0).output.sum())(x)) and not np.any(drop(x, 1.0).output)

    @eager_and_jit
    def test_ranking_is_descending_and_stable(self):
        for x, order in [
            (np.uint8([0, 255, 3, 255]), [1, 3, 2, 0]),
            (np.int32([-(2**31), 0, 2**31 - 1]), [2, 1, 0]),
            (np.float32([np.nan, -np.inf, -0.0, 0.0, 2]), [4, 2, 3, 1, 0]),
        ]:
            assert self.variant(timl.vector.argsort)(x).tolist() == order
            np.testing.assert_array_equal(self.variant(timl.vector.sort)(x), x[order], strict=True)

    @eager_and_jit
    def test_top_n_counts_a_row_with_nan_as_wrong(self):
        scores = np.float32([[1, 3, 3], [5, np.nan, 0], [2, 1, 0]])
        top = self.variant(functools.partial(timl.top_n, n=2))(scores)
        assert top.tolist() == [[1, 2], [-1, -1], [0, 1]]
        assert self.variant(timl.count_correct)(top, np.array([2, 0, 2])) == 1

    @eager_and_jit
    def test_blas(self):
        a, b, c, x, y = normal(3, 4), normal(4, 2, seed=1), normal(3, 2, seed=2), normal(4, seed=3), normal(3, seed=4)
        blas = timl.blas

        def every(alpha):
            return [
                blas.gemm(a.T, b.T, c, alpha=alpha, beta=3.0, transpose_a=True, transpose_b=True),
                blas.gemv(a, y, x, alpha=alpha, beta=3.0, transpose_a=True),
                jax.vmap(blas.gemv, (None, 1), 1)(a, b),
                *(blas.ger(y, x, a, alpha=alpha), blas.axpy(x, x, alpha=alpha), blas.scal(x, alpha), blas.copy(x)),
            ]

        expected = [2 * a @ b + 3 * c, 2 * a.T @ y + 3 * x, a @ b, 2 * np.outer(y, x) + a, 3 * x, 2 * x, x]
        assert_close(self.variant(every)(2.0), expected)

    @eager_and_jit
    def test_a_zero_factor_hides_nan_from_blas(self):
        gemm = self.variant(lambda a, c, alpha, beta: timl.blas.gemm(a, a, c, alpha=alpha, beta=beta))
        one, nan = np.ones((1, 1), "f"), np.full((1, 1), np.nan, "f")
        assert (gemm(one, nan, 2.0, 0.0).item(), gemm(nan, one, 0.0, 3.0).item()) == (2, 3)
        assert np.isnan(gemm(one, nan, 1.0, 1.0)).all()

    @eager_and_jit
    def test_vector_utilities(self):
        v, x = timl.vector, np.float32([1, 9, 4, 8, 2])
        every = self.variant(
            lambda x: [
                v.max(x, inc=2),
                v.argmax(x, inc=2),
                v.total(x),
                v.fill(x, 3),
                v.multiply(x, x),
                v.subtract(x, 1),
                v.apply(jnp.sqrt, x),
            ]
        )
        assert_close(every(x), [4, 1, 24, np.full(5, 3), x * x, x - 1, np.sqrt(x)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        *POINTWISE,
        *(lambda x, cost=cost: cost(x * x, LABELS) for cost in COSTS),
        lambda x: timl.noisy_relu(KEY, x),
        lambda x: timl.dropout(KEY, x, 0.5).output,
        lambda x: timl.blas.gemm(x, x, alpha=x[0, 0], transpose_a=True),
        lambda x: timl.vector.sort(x) * timl.vector.max(x)[:, None],
        lambda x: timl.col2im(timl.im2col(x[None], 2) ** 2, (4, 3), 2),
        lambda x: timl.correlate2d(x, x[:2, :2]),
        lambda x: timl.merge_batch_norm_stats(x, 1 + x * x, [1, 2, 3, 4]),
    ],
)
def test_second_derivatives_in_both_modes(fn):
    with jax.enable_x64():
        check_grads(jax.jit(fn), (normal(4, 3, dtype=float),), order=2, eps=1e-6)


def test_derivatives_are_accurate_in_the_tails_and_zero_at_the_kink():
    x = np.float32([-20, 20])
    np.testing.assert_allclose(timl.sigmoid_derivative(x), np.exp(-20), rtol=1e-5)
    np.testing.assert_allclose(timl.tanh_derivative(x), 4 * np.exp(-40), rtol=1e-5)
    assert timl.relu_derivative(0.0) == jax.grad(timl.relu)(0.0) == 0


def test_softmax_is_stable_and_runs_over_channels():
    assert timl.softmax(np.float32([1e4, -1e4])).tolist() == [1, 0]
    x = normal(2, 3, 4, 5)
    found = timl.softmax(x), timl.softmax(x[0]), timl.softmax(x, layout="NHWC")
    assert_close(found, (reference.softmax(x, 1), reference.softmax(x[0], 0), reference.softmax(x)))


@pytest.mark.parametrize("size", [4, 8192])
def test_nan_propagates_in_small_and_large_arrays(size):
    x = normal(size)
    x[2] = np.nan
    assert np.isnan(timl.vector.max(x)) and timl.vector.argmax(x) == 2 and timl.vector.argsort(x)[-1] == 2
    assert np.isnan(timl.softmax(x)).all() and np.isnan(timl.relu(x)[2]) and np.isnan(timl.cross_entropy(x, 0))


def test_noisy_relu_has_variance_sigmoid_and_is_relu_at_test():
    x = np.full(200_000, 0.5, "f")
    noise = np.asarray(timl.noisy_relu(KEY, x)) - 0.5
    assert (noise[noise > 0] ** 2).mean() == pytest.approx(1 / (1 + np.exp(-0.5)), rel=0.02)
    assert timl.noisy_relu(None, np.float32([-1, 2]), train=False).tolist() == [0, 2]


def test_dropout_keeps_the_mean_and_checks_its_rate():
    output, mask = timl.dropout(KEY, np.ones(100_000), 0.25)
    assert (mask.mean().item(), output.mean().item()) == pytest.approx((0.75, 1), abs=0.01)
    for rate in (-0.1, 1.5, np.nan):
        with refuses("rate must be between 0 and 1"):
            timl.dropout(KEY, output, rate)
    assert np.isnan(jax.jit(timl.dropout)(KEY, output, 1.5).output).all()


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error_or_nan(cost, label):
    x, labels = np.full((2, 3), 1 / 3), np.array([0, label])
    with refuses(f"from 0 to 2, but one is {label}", ValueError):
        cost(x, labels)
    assert np.isnan(jax.jit(functools.partial(cost, reduce=False))(x, labels)).tolist() == [False, True]


def test_costs_at_their_edges():
    assert timl.multinomial_cross_entropy(np.float32([[0, 1]]), [0]) == pytest.approx(87.3365)
    assert timl.cross_entropy(np.float32([[-np.inf, 0]]), [1]) == 0
    assert timl.mean_square_error(np.float32([[1, 2], [3, 4]]), np.zeros((2, 2))) == 7.5
    with refuses(r"outputs \(4, 1\) need"):
        timl.mean_square_error(normal(4, 1), normal(4))


def test_cross_entropy_of_images_averages_over_pixels():
    x, labels = normal(2, 3, 4, 5), np.random.default_rng(0).integers(0, 3, (2, 4, 5))
    expected = -np.log(np.take_along_axis(reference.softmax(x, 1), labels[:, None], 1)).mean((1, 2, 3))
    assert_close(timl.cross_entropy(x, labels, reduce=False), expected)
    assert_close(timl.cross_entropy(x.transpose(0, 2, 3, 1), labels, layout="NHWC"), expected.mean())


def test_64_bit_input_is_not_narrowed():
    a = np.array([[1 + 1e-12]])
    for found in (
        timl.blas.gemm(a, a),
        timl.blas.gemv(a, a[0]),
        timl.blas.ger(a[0], a[0]),
        timl.blas.scal(a, a.item()),
    ):
        assert found.dtype == np.float64 and found.item() == a.item() ** 2
    assert timl.blas.axpy(a, a).item() == 2 * timl.blas.copy(a).item() == 2 * a.item()
    assert timl.vector.sort(np.array([1, 2**40])).tolist() == [2**40, 1]


def test_narrow_vectors_do_not_wrap_or_stall():
    assert timl.vector.total(np.full(300, 255, np.uint8)) == 76500
    assert timl.vector.total(jnp.ones(1001, jnp.bfloat16)) == 1001
    assert timl.vector.subtract(np.uint8([1]), 3).tolist() == [-2]
    with refuses("cannot hold 2.5"):
        timl.vector.fill(np.int32([1]), 2.5)


def test_blas_shapes_are_checked():
    with refuses("cannot multiply"):
        timl.blas.gemm(normal(2, 3), normal(2, 3))
    with refuses("same shape"):
        timl.blas.axpy(normal(3), normal(3, 1))


@pytest.mark.parametrize(("low", "high"), [(-2, 1), (2**31 - 2, 2**31 - 1), (-(2**31), -(2**31) + 1)])
def test_discrete_uniform_includes_both_ends(low, high):
    assert set(timl.random.discrete_uniform(KEY, (200,), low=low, high=high).tolist()) == set(range(low, high + 1))


def test_random_generators_have_their_moments():
    uniform, gaussian = (
        timl.random.uniform(KEY, (50_000,), low=2, high=4),
        timl.random.normal(KEY, (50_000,), mean=3, std=2),
    )
    moments = [float(f(x)) for x, f in [(uniform, np.min), (uniform, np.max), (gaussian, np.mean), (gaussian, np.std)]]
    assert moments == pytest.approx([2, 4, 3, 2], abs=0.03)
    shuffled = timl.random.permutation(KEY, np.arange(50)).tolist()
    assert shuffled != sorted(shuffled) == list(range(50))
    with refuses("must not be above"):
        timl.random.discrete_uniform(KEY, low=3, high=2)


def test_initialisers_scale_by_the_fan_in():
    def draw(initializer):
        return np.asarray(initializer(KEY, (500, 12, 3, 3)))

    assert np.abs(draw(timl.init.xavier())).max() == pytest.approx((3 / 108) ** 0.5, rel=1e-3)
    assert draw(timl.init.he()).var() == pytest.approx(2 / 108, rel=0.03)
    assert draw(timl.init.gaussian(0.1, mean=1)).std() == pytest.approx(0.1, rel=0.03)
    assert draw(timl.init.uniform(-1, 3)).mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "values",
    [
        np.float32([0.0, -0.0, 1, -np.inf, np.inf]),
        np.float16([0.0, -0.0, -1]),
        np.uint8([0, 255, 3]),
        np.int32([-(2**31), 2**31 - 1, 2**31 - 2]),
        np.uint32([0, 2**32 - 1, 2**32 - 2]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_top_n_is_a_stable_descending_sort(values):
    scores = np.random.default_rng(0).choice(values, (40, 1100))
    scores[:20, :] = np.minimum(scores[:20], values[0])
    expected = np.argsort(-scores.astype(float), kind="stable")[:, :5]
    if scores.dtype.kind == "f":
        scores[[0, 1], 700], expected[:2] = [np.nan, -np.nan], -1
    np.testing.assert_array_equal(timl.top_n(scores, 5), expected)

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import timl_jax as timl
from tests import reference
from tests.helpers import TOLERANCE, assert_close, cpu_mesh, eager_and_jit, in_layout, normal, refuses

NONE = ((0, 0), (0, 0))


def random_case(seed):
    rng = np.random.default_rng(seed)
    window = (18, 3) if seed == 0 else tuple(rng.integers(1, 6, 2).tolist())
    options = {
        "stride": (1, 2) if seed == 0 else tuple(rng.integers(1, 5, 2).tolist()),
        "padding": tuple(tuple(rng.integers(0, side, 2).tolist()) for side in window),
        "ceil_mode": seed % 3 > 0,
    }
    # Few distinct values make many ties.
    return (
        rng.integers(-3, 3, (2, 3, window[0] + rng.integers(7), window[1] + rng.integers(7))).astype("f"),
        window,
        options,
    )


@pytest.mark.parametrize("seed", range(12))
def test_pooling_and_its_undoing_match_the_reference(seed):
    x, window, options = random_case(seed)
    layout, count_padding = ("NCHW", "NHWC")[seed % 2], seed % 4 < 2
    maxima, indices, means = reference.pool(x, window, **options, count_padding=count_padding)
    g, scattered = normal(*maxima.shape), np.zeros((len(x), x[0].size))
    for n in range(len(x)):
        np.add.at(scattered[n], indices[n], g[n])

    @jax.jit
    def run(x, g):
        largest = functools.partial(in_layout(timl.max_pool, layout), window=window, **options)
        mean_options = {"window": window, "count_padding": count_padding, **options}
        mean = functools.partial(in_layout(timl.mean_pool, layout), **mean_options)
        pooled = in_layout(timl.max_pool_with_indices, layout)(x, window, **options)
        own_indices = jnp.moveaxis(pooled.indices, 1, -1) if layout == "NHWC" else pooled.indices
        undone = in_layout(timl.undo_max_pool, layout)(g, own_indices, x.shape[2:])
        spread = in_layout(timl.undo_mean_pool, layout)(g, x.shape[2:], **mean_options)
        return (largest(x), pooled, mean(x), jax.vjp(largest, x)[1](g), undone), spread, jax.vjp(mean, x)[1](g)

    found, spread, mean_gradient = run(x, g)
    assert_close(found, (maxima, maxima, indices, means, *[scattered.reshape(x.shape)] * 2))
    assert_close(spread, mean_gradient)
    probe = normal(*x.shape, seed=1)
    probed = reference.pool(probe, window, **options, count_padding=count_padding)[2]
    assert np.vdot(spread, probe) == pytest.approx(np.vdot(g, probed), abs=1e-4)


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_each_dtype_with_and_without_vmap(self):
        for dtype, tolerance in TOLERANCE.items():
            x = normal(2, 2, 6, 7, dtype=dtype)
            maxima, _, means = reference.pool(x, (3, 3), (2, 2), NONE, True)
            both = self.variant(lambda x: (timl.max_pool(x, 3, stride=2), timl.mean_pool(x, 3, stride=2)))
            with jax.enable_x64(dtype == "float64"):
                for found in (both(x), jax.vmap(both)(x)):
                    assert_close(found, (maxima, means), tolerance)
                    assert found[0].dtype == found[1].dtype == x.dtype


@pytest.mark.slow
@pytest.mark.parametrize("pool", [timl.max_pool, timl.mean_pool])
def test_second_derivatives_in_both_modes(pool):
    with jax.enable_x64():
        fn = jax.jit(lambda x: jnp.sin(pool(x, 3, stride=2, padding=1)))
        check_grads(fn, (normal(2, 1, 6, 5, dtype=float),), order=2, eps=1e-6)


@pytest.mark.parametrize("pool", [timl.max_pool, timl.mean_pool, lambda x, size: timl.lrn(x, size=size, alpha=1.0)])
def test_gradients_under_vmap_and_sharding(pool):
    x, gradient = normal(4, 2, 5, 5), jax.jit(jax.grad(lambda x: (pool(x, 2) ** 2).sum()))
    expected = gradient(x)
    assert_close(jax.vmap(gradient)(x), expected)
    with jax.set_mesh(cpu_mesh("batch")):
        sharded = jax.device_put(x, jax.P("batch"))
        assert_close(
            [gradient(sharded), jax.jit(jax.shard_map(gradient, out_specs=jax.P("batch")))(sharded)], [expected] * 2
        )


def test_padding_never_wins_even_against_minus_infinity():
    values, indices = timl.max_pool_with_indices(np.full((1, 2, 2), -np.inf), 2, padding=1)
    np.testing.assert_array_equal(values, np.full((1, 2, 2), -np.inf))
    np.testing.assert_array_equal(indices, [[[0, 1], [2, 3]]])


def test_the_first_maximum_takes_the_whole_derivative_in_both_modes():
    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jacobian(lambda x: timl.max_pool(x, 2))(np.array([[[0.0, 5.0], [5.0, 5.0]]]))
        np.testing.assert_array_equal(found.ravel(), [0, 1, 0, 0])


@pytest.mark.parametrize(("side", "window"), [(4, 2), (128, 2), (128, 128)])
def test_nan_propagates_and_takes_the_index(side, window):
    x = normal(1, 1, side, side)
    x[0, 0, 0, 0], x[0, 0, 1, 0] = np.inf, np.nan
    maxima, indices, _ = reference.pool(x, (window,) * 2, (window,) * 2, NONE, True)
    assert_close(timl.max_pool_with_indices(x, window), (maxima, indices), 0)


def test_a_large_window_of_bfloat16_ones_averages_to_one():
    assert timl.mean_pool(jnp.ones((1, 32, 32), jnp.bfloat16), 32).item() == 1


def test_integers_keep_their_dtype_for_max_and_do_not_wrap_for_mean():
    x = np.array([[[255, 254], [255, 0]]], np.uint8)
    assert timl.max_pool(x, 2).dtype == np.uint8
    assert (timl.max_pool(x, 2).item(), timl.mean_pool(x, 2).item()) == (255, 191)


def test_output_size_sets_the_number_of_windows():
    x = np.arange(5.0).reshape(1, 1, 5)
    np.testing.assert_array_equal(timl.max_pool(x, (1, 2), output_size=(1, 2)), [[[1, 3]]])
    np.testing.assert_array_equal(timl.mean_pool(x, (1, 3), stride=2, output_size=(1, 3)), [[[1, 3, 4]]])
    with refuses("misses"):
        timl.max_pool(x, (1, 2), output_size=(1, 4))
    with refuses("keep the padding below the window"):
        timl.max_pool(x, 2, padding=2)


def test_unpool_places_where_undo_adds():
    values, indices = timl.max_pool_with_indices(np.array([[[0.0, 3.0, 1.0]]]), (1, 2), stride=1)
    np.testing.assert_array_equal(timl.max_unpool(values, indices, (1, 3)), [[[0, 3, 0]]])
    np.testing.assert_array_equal(timl.undo_max_pool(values, indices, (1, 3)), [[[0, 6, 0]]])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_an_error_or_nan(index):
    g, indices = np.ones((1, 1, 1), "f"), np.full((1, 1, 1), index)
    with refuses(f"but one is {index}"):
        timl.undo_max_pool(g, indices, 2)
    assert np.isnan(jax.jit(lambda indices: timl.undo_max_pool(g, indices, 2))(indices)).all()

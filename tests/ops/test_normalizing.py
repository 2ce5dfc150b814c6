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


def assert_stats(found, x, **options):
    mean, invstd = reference.batch_norm_stats(x, **options)
    np.testing.assert_allclose(found.invstd, invstd, rtol=1e-5)
    # A mean near zero is judged against the spread.
    assert (np.abs(np.asarray(found.mean) - mean) <= 1e-5 * np.abs(mean) + 1e-7 / invstd).all()


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_statistics_at_every_rank_dtype_and_channel_axis(self):
        for rank, dtype in zip(range(2, 9), [*TOLERANCE] * 2, strict=False):
            x, axis = 1 + normal(*(5, 3, 4, 2, 3, 2, 2, 3)[:rank], seed=rank, dtype=dtype), (1, -1, 0)[rank % 3]
            stats = self.variant(functools.partial(timl.batch_norm_stats, eps=1e-3, channel_axis=axis))
            with jax.enable_x64(dtype == "float64"):
                found, mapped = stats(x), jax.tree.map(lambda each: each[1], jax.vmap(stats)(np.stack([2 * x, x])))
            assert found.mean.dtype == found.invstd.dtype == ("float64" if dtype == "float64" else "float32")
            for each in (found, mapped):
                assert_stats(each, x, eps=1e-3, channel_axis=axis)

    @eager_and_jit
    def test_batch_norm(self):
        x, (mean, invstd, scale, bias) = normal(4, 3, 5), normal(4, 3, seed=1)
        expected = (x - mean[:, None]) * (invstd * scale)[:, None] + bias[:, None]
        assert_close(self.variant(timl.batch_norm)(x, mean, invstd, scale, bias), expected)

    @eager_and_jit
    def test_lrn_in_each_dtype_with_and_without_vmap(self):
        normalize = self.variant(functools.partial(timl.lrn, alpha=0.7))
        for dtype, tolerance in TOLERANCE.items():
            x = normal(2, 7, 3, 3, dtype=dtype)
            with jax.enable_x64(dtype == "float64"):
                found = normalize(x), jax.vmap(normalize)(x)
            assert found[0].dtype == x.dtype
            assert_close(found, [reference.lrn(x, 5, 0.7, 0.75, 1, False)[0]] * 2, tolerance)


def outlier_first():
    x = normal(4096, 2)
    x[0] = 1e6
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: 10000 + np.arange(4, dtype="f")[:, None],
        lambda: np.full((1000, 1), 10000.1, "f"),
        lambda: np.full((33, 2, 17, 19), 1.2345e8, "f"),
        lambda: 60000 * np.sign(normal(512, 2, dtype="float16")),
        lambda: 1 + normal(8192, 2, 4, dtype="bfloat16"),
        outlier_first,
        lambda: 2.8 + normal(1_000_000, 3),
        lambda: 2.8 + normal(32, 4, 112, 112),
        lambda: 1e4 + normal(32, 4, 112, 112) / 100,
        lambda: 1e20 + normal(64, 2) * 1e17,
        lambda: normal(1, 3),
    ],
)
def test_statistics_stay_accurate_whatever_the_mean(make):
    x = make()
    assert_stats(timl.batch_norm_stats(x), x)
    chex.assert_trees_all_equal(timl.batch_norm_stats(x), timl.batch_norm_stats(x.copy()))


def test_nan_reaches_its_own_channel_only():
    x = normal(64, 2, 128)
    x[3, 0, 5] = np.nan
    assert_close(timl.batch_norm_stats(x), reference.batch_norm_stats(x))


def test_where_leaves_examples_out_of_the_statistics_and_the_gradient():
    x, where = 5 + normal(6, 3, 4), np.array([0, 1, 1, 0, 1, 1], bool)
    x[0] = np.nan
    assert_stats(timl.batch_norm_stats(x, where=where), x[where])
    gradient = jax.grad(lambda x, where: sum(timl.batch_norm_stats(x, where=where)).sum())
    assert_close(gradient(x, where)[where], gradient(x[where], None))
    np.testing.assert_array_equal(gradient(x, where)[~where], 0)


@pytest.mark.parametrize("offset", [0, 1000])
def test_statistics_span_devices_with_unequal_counts(offset):
    x, where = offset + normal(8, 3, 5), np.arange(8) < 5
    mesh = cpu_mesh("batch", jax.sharding.AxisType.Auto)

    def stats(x, where):
        return timl.batch_norm_stats(x, where=where, axis_name="batch")

    assert_stats(
        jax.jit(jax.shard_map(stats, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P()))(x, where), x[where]
    )
    mapped = jax.vmap(stats, axis_name="batch", out_axes=None)(x.reshape(4, 2, 3, 5), where.reshape(4, 2))
    assert_stats(mapped, x[where])


def test_merging_joins_unequal_parts_and_ignores_empty_ones():
    parts = [normal(count, 3, 4, seed=count) * count + count for count in (2, 7, 30)]
    means, invstds = (
        np.stack([*each, np.full(3, np.nan)]) for each in zip(*map(reference.batch_norm_stats, parts), strict=True)
    )
    for merge in (timl.merge_batch_norm_stats, jax.jit(timl.merge_batch_norm_stats)):
        assert_stats(merge(means, invstds, np.array([2, 7, 30, 0])), np.concatenate(parts))
    with refuses("must not be negative"):
        timl.merge_batch_norm_stats(means, invstds, [1, 1, 1, -1])


def test_second_derivatives_of_batch_norm():
    def normalized(x, scale, bias):
        return timl.batch_norm(x, *timl.batch_norm_stats(x), scale, bias)

    with jax.enable_x64():
        check_grads(jax.jit(normalized), (normal(4, 2, 3, dtype=float), *normal(2, 2, dtype=float)), order=2)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(3), {}, "rank 2 to 8"),
        (np.ones((1,) * 9), {}, "rank 2 to 8"),
        (np.ones((2, 2), int), {}, "must be floating-point"),
        (np.ones((2, 0)), {}, "no channels"),
        (np.ones((0, 2)), {}, "no elements"),
        (np.ones((2, 2)), {"eps": -1.0}, "eps must be at least 0"),
        (np.ones((2, 2)), {"channel_axis": 2}, "not an axis"),
        (np.ones((2, 2)), {"where": np.ones(3, bool)}, "one flag an example"),
    ],
)
def test_bad_statistics_arguments_are_named(x, options, message):
    with refuses(message, ValueError):
        timl.batch_norm_stats(x, **options)


@pytest.mark.parametrize("within_channel", [False, True])
@pytest.mark.parametrize(
    ("size", "beta", "layout"), [(5, 0.75, "NCHW"), (4, 0.6, "NHWC"), (1, 1.0, "NCHW"), (19, 0.75, "NHWC")]
)
def test_lrn_and_its_undoing(within_channel, size, beta, layout):
    x, g = 3 * normal(2, 10, 4, 5), normal(2, 10, 4, 5, seed=1)
    options = {"size": size, "alpha": 0.9, "beta": beta, "within_channel": within_channel}
    found = in_layout(timl.lrn_with_denominator, layout)(x, k=2.0, **options)
    assert_close(found, reference.lrn(x, k=2.0, **options))
    gradient = jax.jit(lambda x: jax.vjp(functools.partial(timl.lrn, k=2.0, **options), x)[1](g))(x)
    assert_close(timl.undo_lrn(g, x, found.denominator, **options), gradient)


@pytest.mark.parametrize("within_channel", [False, True])
def test_second_derivatives_of_lrn(within_channel):
    with jax.enable_x64():
        normalize = functools.partial(timl.lrn, size=2, alpha=0.5, within_channel=within_channel)
        check_grads(normalize, (normal(4, 3, 3, dtype=float),), order=2)


def test_lrn_keeps_nan_in_its_window_and_takes_traced_options():
    x = normal(1, 16, 16, 16)
    x[0, 4, 3, 3] = np.nan
    found = jax.jit(lambda x, alpha, beta: timl.lrn(x, size=3, alpha=alpha, beta=beta))(x, 0.5, 0.75)
    assert_close(found, reference.lrn(x, 3, 0.5, 0.75, 1, False)[0])
    assert int(jnp.isnan(found).sum()) == 3


def test_the_gradient_of_batch_norm_on_images_with_sharded_rows():
    x, ones = normal(2, 8, 3, 5), np.ones(5, "float32")
    gradient = jax.jit(jax.grad(lambda scale, x: timl.batch_norm(x, ones, ones, scale, channel_axis=-1).sum()))
    with jax.set_mesh(cpu_mesh("rows")):
        assert_close(gradient(ones, jax.device_put(x, jax.P(None, "rows"))), (x - 1).sum((0, 1, 2)))

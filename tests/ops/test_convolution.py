import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from jax.test_util import check_grads

import timl_jax as timl
from tests import reference
from tests.helpers import TOLERANCE, assert_close, cpu_mesh, eager_and_jit, in_layout, normal, refuses
from timl_jax.ops._conv import _xla

METHODS = ["lax", "im2col", "winograd", "dft", "auto", "precise"]
every_method = pytest.mark.parametrize("method", METHODS)
SAME = ((1, 1), (1, 1))


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    plain, depthwise, groups = seed % 2 == 0, seed % 4 == 3, int(rng.integers(1, 4))
    options = {
        "stride": (1, 1) if plain else pair(1, 3),
        "dilation": (1, 1) if plain else pair(1, 2),
        "padding": (pair(0, 4), pair(0, 2)),
        "groups": groups,
        "flip": bool(rng.integers(2)),
    }
    channels, filters = (1, 1) if depthwise else pair(1, 4)
    x = normal(rng.integers(1, 4), channels * groups, *pair(9, 15), seed=seed)
    return x, normal(filters * groups, channels, *pair(1, 5), seed=seed + 1), options


def with_gradients(fn, x, w, cotangent):
    y, pull = jax.vjp(fn, x, w)
    return y, pull(cotangent)


@every_method
@pytest.mark.parametrize("seed", range(8))
def test_output_and_gradients_match_the_reference(method, seed):
    x, w, options = random_case(seed)
    expected = reference.conv2d(x, w, **options)
    cotangent = normal(*expected.shape, seed=9)
    conv = functools.partial(in_layout(timl.conv2d, "NHWC" if seed % 3 else "NCHW"), method=method, **options)
    found = jax.jit(functools.partial(with_gradients, conv))(x, w, cotangent)
    assert_close(found, (expected, reference.conv2d(x, w, cotangent, **options)))


@pytest.mark.parametrize(("method", "window"), [("winograd", 3), ("winograd", 5), ("dft", 5), ("auto", 3)])
def test_transforms_stay_accurate_on_raw_pixels_and_many_channels(method, window):
    x, w, g = 128 + 60 * normal(2, 64, 30, 30), normal(8, 64, window, window), normal(2, 8, 31 - window, 31 - window)
    found = jax.jit(functools.partial(with_gradients, functools.partial(timl.conv2d, method=method)))(x, w, g)
    assert_close(found, (reference.conv2d(x, w), reference.conv2d(x, w, g)), 1e-4)


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_batches_single_images_and_vmap_agree(self):
        x, w, bias = normal(3, 2, 6, 7), normal(4, 2, 3, 3), normal(4)
        expected = reference.conv2d(x, w, padding=SAME) + bias[:, None, None]
        for layout in ("NCHW", "NHWC"):
            conv = self.variant(lambda x, layout=layout: in_layout(timl.conv2d, layout)(x, w, bias, padding=[1, 1]))
            assert_close([conv(x), conv(x[0]), jax.vmap(conv)(x)], [expected, expected[0], expected])

    @eager_and_jit
    def test_transpose_is_the_adjoint(self):
        x, w = normal(2, 4, 8, 9), normal(6, 2, 3, 2)
        options = {"stride": (2, 3), "padding": ((1, 0), (2, 1)), "dilation": (1, 2), "groups": 2}
        g = normal(*reference.conv2d(x, w, **options).shape)
        for method, layout in zip(METHODS, ["NCHW", "NHWC"] * 3, strict=False):
            transpose = functools.partial(in_layout(timl.conv2d_transpose, layout), method=method, **options)
            assert_close(self.variant(transpose)(g, w), reference.conv2d(x, w, g, **options)[0])


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_each_dtype_is_kept(method, dtype):
    x, w, g = normal(2, 3, 7, 7, dtype=dtype), normal(4, 3, 3, 3, dtype=dtype), normal(2, 4, 5, 5, dtype=dtype)
    with jax.enable_x64(dtype == "float64"):
        found = jax.jit(functools.partial(with_gradients, functools.partial(timl.conv2d, method=method)))(x, w, g)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {dtype}
    assert_close(found, (reference.conv2d(x, w), reference.conv2d(x, w, g)), TOLERANCE[dtype])


@pytest.mark.slow
@every_method
def test_second_derivatives_in_both_modes(method):
    with jax.enable_x64():
        conv = jax.jit(lambda x, w: jnp.sin(timl.conv2d(x, w, padding=1, method=method)))
        check_grads(conv, (normal(2, 2, 4, 5, dtype=float), normal(3, 2, 3, 3, dtype=float) / 4), order=2)


def test_second_derivatives_of_the_transpose():
    with jax.enable_x64():
        arguments = normal(2, 2, 3, 3, dtype=float), normal(2, 3, 3, 2, dtype=float), normal(3, dtype=float)
        check_grads(functools.partial(timl.conv2d_transpose, stride=2, output_padding=1), arguments, order=2)


@every_method
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_gradients_under_vmap(method, axes):
    xs, ws, gs = normal(3, 2, 2, 6, 6), normal(3, 4, 2, 3, 3), normal(3, 2, 4, 4, 4)
    x, w = (each[0] if axis is None else each for each, axis in zip((xs, ws), axes, strict=True))
    conv = functools.partial(timl.conv2d, method=method)
    found = jax.jit(jax.vmap(functools.partial(with_gradients, conv), (*axes, 0)))(x, w, gs)
    for i in range(3):
        pair = xs[0 if axes[0] is None else i], ws[0 if axes[1] is None else i]
        expected = reference.conv2d(*pair), reference.conv2d(*pair, gs[i])
        assert_close(jax.tree.map(lambda leaf, i=i: leaf[i], found), expected)


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("kind", ["automatic", "explicit", "shard_map"])
def test_gradients_under_sharding(method, kind):
    x, w, g = normal(8, 2, 6, 6), normal(3, 2, 3, 3), normal(8, 3, 6, 6)
    axis_type = jax.sharding.AxisType.Explicit if kind == "explicit" else jax.sharding.AxisType.Auto
    mesh = cpu_mesh("batch", axis_type)
    conv = functools.partial(timl.conv2d, padding=1, method=method)
    if kind == "shard_map":
        conv = jax.shard_map(conv, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))
    sharded = jax.device_put((x, g), jax.NamedSharding(mesh, jax.P("batch")))

    def both_modes(x, w, g):
        return with_gradients(conv, x, w, g), jax.jvp(conv, (x, w), (x, w))[1]

    with jax.set_mesh(mesh):
        compiled = jax.jit(both_modes).lower(sharded[0], w, sharded[1]).compile()
        found = compiled(sharded[0], w, sharded[1])
    y = reference.conv2d(x, w, padding=SAME)
    assert_close(found, (y, reference.conv2d(x, w, g, padding=SAME), 2 * y))
    assert "all-gather" not in compiled.as_text()


def test_an_explicitly_sharded_ensemble_and_sharded_filters():
    x, ws = normal(2, 2, 5, 5), normal(4, 4, 2, 3, 3)
    gradient = jax.grad(lambda w: timl.conv2d(x, w, method="auto").sum())
    expected = reference.conv2d(x, ws[0], np.ones((2, 4, 3, 3)))[1]
    with jax.set_mesh(cpu_mesh("model")):
        assert_close(jax.jit(jax.vmap(gradient))(jax.device_put(ws, jax.P("model"))), np.stack([expected] * 4))
        assert_close(jax.jit(gradient)(jax.device_put(ws[0], jax.P("model"))), expected)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_every_convolution_inside_a_scan_has_the_fast_layout(layout):
    def step(w, x):
        dx, dw = jax.grad(lambda x, w: (in_layout(timl.conv2d, layout)(x, w) ** 2).sum(), (0, 1))(x, w)
        return w - dw, dx

    arguments = timl.put((normal(4, 3, 3, 3), normal(2, 5, 3, 8, 8)), "cpu")
    text = jax.jit(functools.partial(jax.lax.scan, step)).lower(*arguments).compile().as_text()
    assert re.findall(r"dim_labels=([\w>-]+)", text) == ["b01f_01io->b01f"] * 3


@every_method
def test_nan_stays_in_its_image_and_is_not_lost(method):
    x, w = normal(3, 2, 40, 40), normal(2, 2, 3, 3)
    x[1, 0, 20, 20] = np.nan
    found, expected = np.asarray(timl.conv2d(x, w, method=method)), reference.conv2d(x, w)
    assert_close(found[::2], expected[::2])
    assert np.isnan(found[np.isnan(expected)]).all()
    if method in ("lax", "im2col"):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("platform", "dtype", "side", "expected"),
    [
        ("tpu", "float32", 8, "convolution"),
        ("cuda", "bfloat16", 8, "convolution"),
        ("cuda", "float32", 8, "dot_general"),
        ("cpu", "bfloat16", 8, "dot_general"),
        ("cpu", "bfloat16", 2**14, "convolution"),
    ],
)
def test_auto_suits_the_platform_and_the_memory_at_full_precision(platform, dtype, side, expected):
    conv = jax.jit(functools.partial(timl.conv2d, method="auto"))
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(2, 3, side, side), (4, 3, 3, 3)])
    text = conv.trace(x, w).lower(lowering_platforms=(platform,)).as_text()
    assert set(re.findall(r"stablehlo\.(convolution|dot_general)", text)) == {expected} and "HIGHEST" in text


@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_for_accelerators_match_the_reference(seed, monkeypatch):
    monkeypatch.setattr(_xla, "ChannelsLast", _xla.Plain)
    x, w, options = random_case(100 + seed)
    g = normal(*(expected := reference.conv2d(x, w, **options)).shape)
    found = jax.jit(functools.partial(with_gradients, functools.partial(timl.conv2d, **options)))(x, w, g)
    assert_close(found, (expected, reference.conv2d(x, w, g, **options)))


def test_integer_images_do_not_wrap():
    y = timl.conv2d(np.full((1, 2, 2), 200, np.uint8), np.full((1, 1, 2, 2), 2, np.uint8))
    assert y.dtype == np.float32 and y.item() == 1600


def test_named_paddings():
    x, w = normal(1, 1, 7, 6), normal(1, 1, 4, 3)
    assert_close(timl.conv2d(x, w, padding="full"), reference.conv2d(x, w, padding=((3, 3), (2, 2))))
    assert_close(timl.conv2d(x, w, padding="same", stride=2), jax.lax.conv(x, w, (2, 2), "SAME"))
    assert timl.conv2d_transpose(x, w, padding="same", stride=2).shape == (1, 1, 14, 12)


def test_an_empty_batch_gives_an_empty_result():
    assert timl.conv2d(normal(0, 1, 4, 4), normal(2, 1, 3, 3), method="auto").shape == (0, 2, 2, 2)


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
@pytest.mark.parametrize("shapes", [((7, 6), (3, 3)), ((6, 7), (4, 2)), ((2, 3), (5, 4))])
def test_matrices_agree_with_scipy(mode, shapes):
    a, k = normal(*shapes[0]), normal(*shapes[1], seed=1)
    assert_close(timl.convolve2d(a, k, mode=mode), scipy.signal.convolve2d(a, k, mode))
    assert_close(timl.correlate2d(a, k, mode=mode), scipy.signal.correlate2d(a, k, mode))


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((1, 2, 6, 6), {}, "larger than the"),
        ((1, 3, 3, 3), {}, "has 2 channels"),
        ((3, 1, 3, 3), {"groups": 2}, "must divide"),
        ((2, 3, 3), {}, "four axes"),
        ((1, 2, 3, 3), {"stride": 0}, "stride must be at least 1"),
        ((1, 2, 3, 3), {"stride": 1.5}, "stride must be an integer"),
        ((1, 2, 3, 3), {"padding": -1}, "padding must be at least 0"),
        ((1, 2, 3, 3), {"padding": (1, 1, 1, 1)}, "top, bottom"),
        ((1, 2, 3, 3), {"method": "fft"}, "method must be one of"),
        ((1, 2, 3, 3), {"precision": "low"}, "precision must be"),
        ((1, 2, 3, 3), {"bias": np.ones(3)}, "one value a filter"),
    ],
)
def test_bad_arguments_are_named(w, options, message):
    with refuses(message, ValueError):
        timl.conv2d(normal(1, 2, 5, 5), normal(*w), **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_im2col_its_table_and_its_adjoint(seed):
    x, w, options = random_case(seed)
    del options["groups"]
    window, layout = w.shape[2:], "NHWC" if seed % 2 else "NCHW"
    images = np.moveaxis(x, 1, -1) if layout == "NHWC" else x
    expected = reference.im2col(x, window, options["stride"], options["padding"], options["dilation"])
    if options["flip"]:
        expected = expected.reshape(*x.shape[:2], -1, expected.shape[2])[:, :, ::-1].reshape(expected.shape)
    table, g = timl.im2col_indices(x.shape[2:], window, **options), normal(*expected.shape)
    for how in ({"window": window, **options}, {"indices": table}):
        unfold = functools.partial(timl.im2col, layout=layout, **how)
        fold = functools.partial(timl.col2im, size=x.shape[2:], layout=layout, **how)
        np.testing.assert_array_equal(unfold(images), expected)
        np.testing.assert_array_equal(jax.jit(jax.vmap(unfold))(images), expected)
        assert_close([fold(g), jax.jit(jax.vmap(fold))(g)], [jax.vjp(unfold, images)[1](g)[0]] * 2)


def test_im2col_copies_infinity_and_checks_a_callers_table():
    x = np.array([[[np.inf, 1.0]]], np.float32)
    np.testing.assert_array_equal(timl.im2col(x, (1, 2), padding=(0, 1)), [[0, np.inf, 1], [np.inf, 1, 0]])
    with refuses("from -1 to 1, but one is 2"):
        timl.im2col(x, indices=np.array([[2]]))
    assert np.isnan(jax.jit(lambda table: timl.im2col(x, indices=table))(np.array([[2]]))).all()
    assert np.isnan(jax.jit(lambda table: timl.col2im(x[0, :, 1:], (1, 2), indices=table))(np.array([[2]]))).all()


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "channels", "filters"), [(8, 1, 2), (6, 2, 2), (4, 4, 1), (5, 3, 3)])
def test_narrow_groups_and_dilations_under_auto(groups, channels, filters):
    x, w = normal(3, groups * channels, 17, 14), normal(groups * filters, channels, 3, 3, seed=1)
    options = {"groups": groups, "dilation": (2, 3), "padding": ((2, 2), (0, 3))}
    g = normal(*(expected := reference.conv2d(x, w, **options)).shape, seed=2)
    for method in ("auto", "winograd"):
        found = with_gradients(functools.partial(timl.conv2d, method=method, **options), x, w, g)
        assert_close(found, (expected, reference.conv2d(x, w, g, **options)))

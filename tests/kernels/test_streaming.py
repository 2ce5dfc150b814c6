"""The kernels that pass over their arrays once, called directly."""

import fractions

import numpy as np
import pytest

from tests import reference
from tests.helpers import assert_close
from tests.kernels.guarded import SEEDS, TARGETS, last, run
from tests.layers.cases import CASES, centres, resized
from timl_jax._windows import Windows
from timl_jax.kernels import _moments, _remainder, _resample
from timl_jax.kernels._finish import Finish
from timl_jax.kernels._kernel import Buffer
from timl_jax.kernels._layer_norm import LayerNormKernels
from timl_jax.kernels._lrn import LrnKernels
from timl_jax.kernels._planes import Planes
from timl_jax.kernels._pool import Pool
from timl_jax.ops._reductions import divisors
from timl_jax.ops._resize import Stretch

SIZES = [1, 1, 2, 3, 7, 8, 16, 19, 37, 70]


def drawn_pool(rng, size):
    window, stride = rng.choice([1, 2, 3, 3, 4, 12], 2).tolist(), rng.integers(1, 5, 2).tolist()
    padding = [rng.integers(0, n, 2).tolist() for n in window]
    size = [max(side, n - sum(pads)) for side, n, pads in zip(size, window, padding, strict=True)]
    options = window, stride, padding, bool(rng.integers(2))
    return Pool(str(rng.choice(["max", "mean"])), Windows.pooling(size, *options), bool(rng.integers(2))), options


def pooled(values, pool, options, cotangent):
    """Give the pooled NCHW values, and the cotangent carried back to them."""
    maxima, indices, means = reference.pool(values, *options, pool.count_padding)
    if pool.kind == "max":
        back = [np.bincount(i.ravel(), g.ravel(), values[0].size) for i, g in zip(indices, cotangent, strict=True)]
        return maxima, np.reshape(back, values.shape)
    impulses = np.eye(values[0, 0].size).reshape(-1, 1, *values.shape[2:])
    shares = reference.pool(impulses, *options, pool.count_padding)[2][:, 0]
    return means, np.einsum("ncpq,ipq->nci", cotangent, shares).reshape(values.shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_steps_after_a_convolution_and_their_gradients_match_float64(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    batch, channels, size = int(rng.integers(1, 4)), int(rng.choice(SIZES)), rng.integers(1, 10, 2).tolist()
    pool, options = drawn_pool(rng, size) if seed % 4 else (None, None)
    shape = (batch, *(pool.windows.size if pool else size), channels)
    steps = Finish(shape, [None, "relu"][rng.integers(2)], pool, in_place=seed % 8 == 0)
    terms = [name for names in (["mean", "gain"], ["offset"], ["residual"]) if rng.integers(2) for name in names]
    # Whole numbers make ties, and zeros at the ReLU.
    every = ["x", "cotangent", "mean", "gain", "offset", "residual", "level", "slope"]
    given = {name: rng.integers(-3, 4, steps.buffer(name).shape).astype("f") for name in every}
    given["mask"] = rng.random(batch) < 0.7
    used = {"mean": 0, "gain": 1, "offset": 0, "residual": 0} | {name: given[name] for name in terms}

    centred = reference.wide(given["x"]) - used["mean"]
    before = centred * used["gain"] + used["offset"] + used["residual"]
    y, g = np.maximum(before, 0) if steps.activation else before, given["cotangent"]
    if pool:
        y, g = map(last, pooled(np.moveaxis(y, -1, 1), pool, options, np.moveaxis(g, -1, 1)))
    g = g * (before > 0) if steps.activation else g
    expected = {"d_x": g * used["gain"], "d_residual": g, "d_offset": g.sum((0, 1, 2))}
    statistics = ["level", "slope", "mask"] if "gain" in terms else []
    if statistics:
        expected["d_gain"] = (g * centred).sum((0, 1, 2))
        expected["d_x"] += (given["level"] + given["slope"] * centred) * given["mask"][:, None, None, None]

    inputs, outputs = ["x", *terms], ["y", *["winner"] * bool(pool and pool.kind == "max")]
    given |= zip(outputs, run(steps.forward(inputs, outputs, target), target, *map(given.get, inputs)), strict=True)
    assert_close(given["y"], y)
    inputs += [*outputs[1:], "cotangent", *statistics]
    found = run(steps.backward(inputs, list(expected), target), target, *map(given.get, inputs))
    for each, wanted in zip(found, expected.values(), strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling_planes_and_its_gradient_match_float64(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    pool, options = drawn_pool(rng, [int(rng.integers(1, 5)), int(rng.choice(SIZES))])
    planes, windows = Planes((2, int(rng.integers(1, 3)), *pool.windows.size), pool), pool.windows
    x, g = (rng.integers(-3, 4, (*planes.shape[:2], *size)).astype("f") for size in (windows.size, windows.out))
    x[x == -3] = -np.inf if pool.kind == "max" else 3
    areas = [np.outer(*(divisors(slide, pool.count_padding) for slide in windows))] * (pool.kind == "mean")
    y, *winner = run(planes.forward(not areas, target), target, x, *areas)
    assert_close((y, *run(planes.backward(target), target, *areas, *winner, g)), pooled(x, pool, options, g))


@pytest.mark.parametrize("seed", SEEDS)
def test_moments_match_float64_whatever_the_mean(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    shape = (int(rng.choice([1, 3, 50])), *rng.choice(SIZES, rng.integers(1, 3)).tolist())
    shape = (2, 3, 40_003) if seed % 12 == 5 else shape
    axis, masked = int(rng.integers(1, len(shape))), bool(rng.integers(2))
    x, mask = (rng.choice([0, 1e4]) + rng.standard_normal(shape)).astype("f"), rng.random(shape[0]) < 0.6
    mask = (mask | (np.arange(len(x)) == len(x) - 1)) if masked else np.ones(len(x), bool)
    x[~mask] = np.nan
    centre, rest, variance = run(_moments.moments_kernel(shape, axis, masked, target), target, x, *[mask] * masked)
    values = np.moveaxis(reference.wide(x[mask]), axis, 0).reshape(shape[axis], -1)
    np.testing.assert_allclose(reference.wide(centre) + rest, values.mean(1), rtol=0, atol=1e-6)
    np.testing.assert_allclose(variance, values.var(1), rtol=2e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("period", [16, 4096])
def test_moments_bear_outliers_in_the_rows_that_others_are_measured_from(target, period):
    rng = np.random.default_rng(0)
    x = np.tile(rng.standard_normal(4200, "f"), (64, 1))
    x[::period] = 1e4 * rng.standard_normal(4200)
    variance = run(_moments.moments_kernel(x.shape, 1, False, target), target, x)[2]
    np.testing.assert_allclose(variance**-0.5, reference.wide(x).var(0) ** -0.5, rtol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_lrn_and_its_gradient_match_float64(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    shape = (int(rng.integers(1, 3)), *rng.choice(SIZES[:-2], 3).tolist()) if seed % 9 else (1, 31, 9, 40)
    size, within, order = int(rng.integers(1, 8)), bool(rng.integers(2)), [(0, 1, 2, 3), (0, 2, 3, 1)][seed % 2]
    x, g, direction = rng.standard_normal((3, *shape), "f")
    axes = tuple(order.index(axis) for axis in ((2, 3) if within else (1,)))
    operation = LrnKernels(x.transpose(order).shape, size, axes, 0.7, 1.5)
    y, s = run(operation.forward(True, target), target, x.transpose(order))
    assert_close(
        (y, reference.wide(s) ** -4),
        tuple(each.transpose(order) for each in reference.lrn(x, size, 0.7, 0.75, 1.5, within)),
    )
    (gradient,) = run(operation.backward(target), target, x.transpose(order), s, g.transpose(order))
    ends = [
        reference.lrn(reference.wide(x) + h * direction, size, 0.7, 0.75, 1.5, within)[0] for h in (2**-20, -(2**-20))
    ]
    slope = ((ends[0] - ends[1]) * g).sum() * 2**19
    assert abs((reference.wide(gradient) * direction.transpose(order)).sum() - slope) < 1e-5 * np.sqrt(x.size)


@pytest.mark.parametrize("seed", SEEDS)
def test_remainders_are_exact(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    size = int(rng.choice([*SIZES, 1001])) if seed % 18 else 20_011

    def draw(count, whole):
        if whole:
            return (rng.integers(-(2**31), 2**31, count) >> rng.integers(0, 31, count) | 1).astype("i4")
        return (rng.choice([-1, 1], count) * 10 ** rng.uniform(-30, 38, count)).astype("f")

    kinds = [(False, False), (True, True), (True, False), (False, False)][seed % 4]
    x, divisor = draw(size, kinds[0]), draw(size if rng.integers(2) else 1, kinds[1])
    buffers = (Buffer(each.shape, each.dtype.name) for each in (x, divisor))
    (found,) = run(
        _remainder.remainder_kernel(*buffers, True, seed % 4 == 1 or seed % 4 == 3, target), target, x, divisor
    )
    pairs = zip(x.tolist(), np.broadcast_to(divisor, x.shape).tolist(), strict=True)
    exact = np.array([float(fractions.Fraction(a) % fractions.Fraction(b)) for a, b in pairs]).astype(divisor.dtype)
    np.testing.assert_array_equal(found, np.where(exact == divisor, np.nextafter(exact, np.float32(0)), exact))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["Relu6", "Silu", "Gelu", "HardSwish"])
def test_activations_and_their_slopes_match_float64(name, target):
    meaning, x = CASES[name].meaning, np.geomspace([1e-6, -1e-6], [200, -200], 1001, dtype="f").reshape(1, 2, 77, 13)
    steps, wide = Finish(x.shape, name.lower().replace("hard", "hard_"), None), reference.wide(x)
    (y,) = run(steps.forward(["x"], ["y"], target), target, x)
    (slope,) = run(steps.backward(["x", "cotangent"], ["d_x"], target), target, x, np.ones_like(x))
    assert np.abs((y - meaning(wide)) / x).max() < 4e-7
    np.testing.assert_allclose(slope, (meaning(wide + 1e-7) - meaning(wide - 1e-7)) / 2e-7, rtol=0, atol=2e-6)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_layer_norm_and_its_gradients_match_float64(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    shape = (int(rng.choice([1, 3, 500])), int(rng.choice([*SIZES[3:], 200])))
    (x, g), (scale, bias) = rng.standard_normal((2, *shape), "f"), rng.standard_normal((2, shape[1]), "f")
    x += rng.choice([0, 1e3])
    invstd = 1 / np.sqrt(reference.wide(x).var(1, keepdims=True) + 1e-5)
    unit, h = (x - reference.wide(x).mean(1, keepdims=True)) * invstd, reference.wide(g) * scale
    d_x = (h - h.mean(1, keepdims=True) - unit * (h * unit).mean(1, keepdims=True)) * invstd
    norm = LayerNormKernels(shape, 1e-5)
    assert_close(run(norm.forward(target), target, x, scale, bias), [unit * scale + bias])
    assert_close(run(norm.backward(target), target, x, scale, g), [d_x, (g * unit).sum(0), g.sum(0)])


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_resampling_and_its_adjoint_match_float64(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    (old, new), channels = rng.choice(SIZES[:-2], (2, 2)).tolist(), int(rng.choice(SIZES))
    x, g = (rng.standard_normal((2, channels, *size), "f") for size in (old, new))
    axes = [Stretch(a, b, b / a, "bilinear", "centers") for a, b in zip(old, new, strict=True)]
    (y,) = run(_resample.resample_kernel(last(x).shape, *(axis.taps for axis in axes), target), target, last(x))
    (back,) = run(_resample.resample_kernel(last(g).shape, *(axis.readers for axis in axes), target), target, last(g))
    shares = resized(np.eye(x[0, 0].size).reshape(-1, 1, *old), new, centres)[:, 0]
    expected = resized(reference.wide(x), new, centres), np.einsum("ncpq,ipq->nci", g, shares).reshape(x.shape)
    assert_close([y, back], [*map(last, expected)])

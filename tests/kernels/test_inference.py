"""The kernels for packed weights, and the small ones around them, between guard pages and against float64."""

import dataclasses

import numpy as np
import pytest

from tests import reference
from tests.helpers import assert_close
from tests.kernels.guarded import SEEDS, TARGETS, last, run
from tests.kernels.test_convolution import drawn
from timl_jax._windows import Windows
from timl_jax.kernels import _chain_choice, _ends, _ranking, _scatter
from timl_jax.kernels._columns import Columns
from timl_jax.kernels._conv._chain import ConvChain
from timl_jax.kernels._conv._convolution import Convolution
from timl_jax.kernels._kernel import LINE, Buffer
from timl_jax.kernels._pool import Pool

ACTIVATIONS = {None: lambda x: x, "relu": lambda x: np.maximum(x, 0), "silu": lambda x: x / (1 + np.exp(-x))}


def check(packed, target, x, w, options, rng):
    chain, batch = packed.chain, len(x)
    offset, gate = rng.standard_normal(len(w), "f"), rng.standard_normal((batch, x.shape[1]), "f")
    y = reference.conv2d(x * gate[..., None, None] if chain.gated else x, w, **options) + offset[:, None, None]
    residual = rng.standard_normal(y.shape, "f")
    y = ACTIVATIONS[chain.activation](y + residual * chain.residual)
    if chain.pool:
        window = chain.pool.windows.window
        y = reference.pool(y, window, window, ((0, 0), (0, 0)), False)[0 if chain.pool.kind == "max" else 2]

    weights = packed.arrange(w)
    weights = run(packed.transform, target, weights)[0] if packed.transform else weights
    store = np.full(LINE + chain.header + packed.floats, np.nan, "f")
    store[LINE:][: len(w)], store[LINE + chain.header :] = offset, weights
    kernel = dataclasses.replace(packed.kernel, inputs=[Buffer(store.shape), *packed.kernel.inputs[1:]])
    images = x if chain.planar else last(x), *[last(residual)] * chain.residual, *[gate] * chain.gated
    assert_close(run(kernel, target, store, 1, *images)[0], last(y), 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_chain_matches_float64(seed):
    rng, target, kind = np.random.default_rng([seed, 3]), TARGETS[seed % 3], seed // 3 % 4
    x, w, _, windows, options = drawn(rng, depthwise=kind == 0)
    if kind == 1:  # the usual layers, which take the gate and the pooling
        side, (channels, filters) = int(rng.choice([1, 1, 3])), rng.choice([3, 16, 21, 70], 2)
        x, w = rng.standard_normal((2, channels, 9, 14), "f"), rng.standard_normal((filters, channels, side, side), "f")
        windows, options = Windows.over((9, 14), side), {"groups": 1}
    window = np.minimum(rng.integers(1, 4, 2), windows.out).tolist()
    pool = Pool(("max", "mean")[seed % 2], Windows.pooling(windows.out, window, ceil_mode=False))
    convolution = Convolution("y", len(x), windows, x.shape[1], len(w), options["groups"])
    planar, residual, pools = (rng.random(3) < [0.3, 0.5, 0.6]).tolist()
    chain = ConvChain(convolution, planar, True, residual, list(ACTIVATIONS)[rng.integers(3)], pool if pools else None)
    options_by_kind = {
        (each.kernel.name, each.chain.pool): each for each in _chain_choice.packed_candidates(chain, target, 8)
    }
    for packed in options_by_kind.values():
        check(packed, target, x, w / np.sqrt(w[0].size, dtype="f"), options, rng)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_im2col_and_its_adjoint(seed):
    rng, target, flip = np.random.default_rng([seed, 4]), TARGETS[seed // 3 % 3], bool(seed % 2)
    x, _, _, windows, options = drawn(rng)
    of, order = Columns(x.shape[:2], windows, flip), -1 if flip else 1
    expected = reference.im2col(x, windows.window, options["stride"], options["padding"], options["dilation"])
    expected = expected.reshape(*x.shape[:2], -1, expected.shape[-1])[:, :, ::order].reshape(expected.shape)
    np.testing.assert_array_equal(run(of.kernel(target, fold=False), target, x)[0], expected)
    columns = rng.standard_normal(expected.shape, "f")
    (folded,) = run(of.kernel(target, fold=True), target, columns)
    assert np.vdot(reference.wide(x), folded) == pytest.approx(np.vdot(expected, columns), abs=1e-5 * x.size**0.5 * 9)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [3, 37])
def test_ranks_means_pixels_and_scattering(target, count):
    rng = np.random.default_rng(count)
    scores = rng.choice(np.float32([-np.inf, -2, -0.0, 0.0, 1e-3, 7, np.inf]), (9, count))
    scores[1], scores[2, -1] = -np.inf, np.nan
    expected = np.where(np.arange(9)[:, None] == 2, -1, np.argsort(-scores, kind="stable")[:, :3])
    np.testing.assert_array_equal(run(_ranking.ranking_kernel(scores.shape, 3, target), target, scores)[0], expected)

    pixels, (mean, scale) = rng.integers(0, 256, (2, 3, 1, count), np.uint8), rng.standard_normal((2, 3), "f")
    for x in (pixels, np.float32(pixels)):
        (found,) = run(_ends.standardize_kernel(Buffer(x.shape, x.dtype.name), target), target, x, mean, scale)
        np.testing.assert_array_equal(found, (x - mean[:, None, None]) * scale[:, None, None])

    x = rng.standard_normal((2, 31, 29, count), "f") + 5
    assert_close(run(_ends.image_means_kernel(x.shape, target), target, x)[0], reference.wide(x).mean((1, 2)), 1e-6)

    indices = rng.integers(0, 4 * count, (2, 1, 3, count), np.int32)
    indices[1, 0, 2, 1] = 4 * count
    (found,) = run(
        _scatter.scatter_kernel(indices.shape, (count, 2, 2), True, True, target), target, x[:, :1, :3], indices
    )
    sums = np.bincount(indices[0].ravel(), x[0, :1, :3].ravel(), 4 * count).reshape(1, count, 2, 2)
    assert_close(found[:1], last(sums))
    assert np.isnan(found[1]).all()

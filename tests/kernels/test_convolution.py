import numpy as np
import pytest

from tests import reference
from tests.helpers import assert_close
from tests.kernels.guarded import SEEDS, TARGETS, last, run
from timl_jax._windows import Windows
from timl_jax.kernels import _depthwise
from timl_jax.kernels._conv._convolution import Convolution


def drawn(rng, depthwise=False):
    """Give x, w, y in NCHW, and the options of `conv2d`."""

    def pair(*choices):
        return tuple(rng.choice(choices, 2).tolist())

    window, padding = pair(1, 1, 2, 3, 3, 4, 5, 7, 9), (pair(0, 0, 1, 2, 10), pair(0, 1, 1, 3))
    options = {"stride": pair(1, 1, 1, 2, 2, 3, 5), "dilation": pair(1, 1, 1, 1, 2, 3), "padding": padding}
    spans = [(n - 1) * d + 1 - sum(sides) for n, d, sides in zip(window, options["dilation"], padding, strict=True)]
    size = [max(span + extra, 1) for span, extra in zip(spans, pair(0, 1, 4, 9, 14), strict=True)]
    channels, filters = (1, 1) if depthwise else pair(1, 2, 3, 5, 8, 13, 16, 17, 35)
    groups = int(rng.choice([1, 3, 8, 21, 70] if depthwise else [1, 1, 1, 2, 3]))
    windows, batch = Windows.over(size, window, **options), int(rng.choice([1, 2, 5]))
    shapes = (batch, channels * groups, *size), (filters * groups, channels, *window)
    x, w, y = (rng.standard_normal(shape, "f") for shape in (*shapes, (batch, filters * groups, *windows.out)))
    return x, w, y, windows, options | {"groups": groups}


def check(build, target, x, w, y, windows, options, order=(0, 1, 2, 3)):
    dx, dw = reference.conv2d(x, w, y, **options)
    given, expected = {"x": last(x), "w": w.transpose(order), "y": last(y)}, {"x": last(dx), "w": dw.transpose(order)}
    for result, wanted in (expected | {"y": last(reference.conv2d(x, w, **options))}).items():
        kernel = build(Convolution(result, len(x), windows, x.shape[1], len(w), options["groups"], order))
        (found,) = run(kernel, target, *(given[name] for name in given if name != result))
        if wanted.any():
            assert_close(found, wanted, 1e-4)
        else:  # every window is in the padding, and a transform may round such a zero
            assert abs(found).max() < 1e-4


@pytest.mark.parametrize("seed", SEEDS)
def test_any_plan_for_any_geometry_matches_float64(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]

    def any_plan(convolution):
        tilings = convolution.tilings()
        option = convolution.option(tilings[rng.integers(len(tilings))], target)
        return convolution.kernel(option, int(rng.integers(len(option.plans.rows))))

    check(any_plan, target, *drawn(rng), order=tuple(rng.permutation(4).tolist()) if seed % 2 else (0, 1, 2, 3))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_the_chosen_plans_match_float64(seed):
    target, choose = TARGETS[seed // 3 % 3], (Convolution.fastest, Convolution.winograd)[seed % 2]
    check(lambda convolution: choose(convolution, target), target, *drawn(np.random.default_rng([seed, 1])))


@pytest.mark.parametrize("seed", SEEDS)
def test_depthwise_matches_float64(seed):
    target = TARGETS[seed % 3]
    check(
        lambda each: _depthwise.depthwise_kernel(each, target),
        target,
        *drawn(np.random.default_rng(seed), depthwise=True),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_stacked_kernel_gives_each_member_its_own_result(target):
    x, w, _, windows, options = drawn(np.random.default_rng(target.lanes))
    kernel = Convolution("y", len(x), windows, x.shape[1], len(w), options["groups"]).fastest(target)
    (found,) = run(kernel.stacked((1, 2)), target, [[last(x), last(x + 1)]], [[w, 2 * w]])
    assert_close(
        found[0], np.stack([last(reference.conv2d(*each, **options)) for each in [(x, w), (x + 1, 2 * w)]]), 1e-4
    )


@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.parametrize("result", "xy")
def test_no_image_affects_another(seed, result):
    target, (x, w, y, windows, options) = TARGETS[seed // 3 % 3], drawn(np.random.default_rng([seed, 2]))
    kernel = Convolution(result, 3, windows, x.shape[1], len(w), options["groups"]).fastest(target)
    images = np.stack([last(x if result == "y" else y)[0]] * 3)
    spoilt = images * np.float32([np.nan, 1, np.inf])[:, None, None, None]
    clean, found = (run(kernel, target, *((each, w) if result == "y" else (w, each)))[0] for each in (images, spoilt))
    assert found[1].tobytes() == clean[1].tobytes() == clean[2].tobytes()

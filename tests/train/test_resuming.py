"""A checkpoint belongs to one run."""

import dataclasses
import shutil
import signal
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import timl_jax as timl
from tests.helpers import refuses
from tests.nets import busy_weights
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform

NET = timl.Net((1, 16, 16), [L.MeanPool(8), L.Dense(4)])
START = timl.Model(NET, *busy_weights(NET), Transform(mean=128, scale=1 / 64))
DATA = Dataset(np.random.default_rng(0).integers(0, 256, (20_000, 1, 16, 16), np.uint8), np.arange(20_000) % 4)


def adam(rate=1e-3, drop=1000, clip=1.0, **options):
    schedule = optax.piecewise_constant_schedule(rate, {drop: 0.1})
    return optax.chain(optax.clip_by_global_norm(clip), optax.adamw(schedule, **options))


def smoothed(share=0.1):
    return lambda x, labels: optax.softmax_cross_entropy(x, optax.smooth_labels(jax.nn.one_hot(labels, 4), share))


def fit(path, start=START, data=DATA, **options):
    shared = {"optimizer": adam(), "cost": smoothed(), "validation": DATA[:9], "epochs": 2, "batch_size": 500}
    return timl.fit(start, data, checkpoint=path, resume=True, progress=False, **shared | options)


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """A checkpoint that Ctrl-C left after one of two epochs, and its model."""
    path = tmp_path_factory.mktemp("run") / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        fit(path, callback=lambda model, history: signal.default_int_handler(signal.SIGINT, None))
    return path, timl.load(path)


def changed(array, place):
    array = np.array(array)
    array[place] = array[place] + 1 if array.dtype.kind == "f" else array[place] ^ 1
    return array


def nudged(factor):
    return jax.tree.map(lambda leaf: leaf * np.float32(factor), START)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": nudged(1.001)}, "starting weights"),
        ({"start": dataclasses.replace(START, params=None)}, "starting weights"),
        ({"start": dataclasses.replace(START, transform=Transform(mean=127, scale=1 / 64))}, "mean or scale"),
        ({"start": dataclasses.replace(START, class_names=list("abcd"))}, "class names"),
        ({"start": dataclasses.replace(START, net=timl.Net((1, 16, 16), [L.MaxPool(8), L.Dense(4)]))}, "net changed"),
        ({"optimizer": adam(1.01e-3)}, "optimizer or its learning rate"),
        ({"optimizer": adam(drop=1100)}, "optimizer"),
        ({"optimizer": adam(clip=5.0)}, "optimizer"),
        ({"optimizer": adam(b2=0.99)}, "optimizer"),
        ({"optimizer": adam(eps=1e-7)}, "optimizer"),
        ({"optimizer": adam(weight_decay=2e-4)}, "optimizer"),
        ({"optimizer": optax.sgd(1e-3)}, "optimizer"),
        ({"cost": smoothed(0.11)}, "cost function"),
        ({"cost": lambda x, labels: smoothed()(x, labels) * jnp.where(labels == 3, 2, 1)}, "cost function"),
        ({"validation": DATA[1:10]}, "validation set"),
        ({"validation": None}, "validation set"),
        ({"data": Dataset(changed(DATA.images, (12_345, 0, 3, 3)), DATA.labels)}, "training data"),
        ({"data": Dataset(DATA.images, changed(DATA.labels, 7))}, "training data"),
        ({"transform": Transform(mirror="random")}, "transform"),
    ],
)
def test_another_run_is_refused_by_name(half, change, message):
    before = half[0].read_bytes()
    with refuses(f"of another run: [^;]*{message}.*overwrite=True"):
        fit(half[0], **change)
    assert half[0].read_bytes() == before


def sparing(least):
    return optax.adamw(0.1, weight_decay=1.0, mask=lambda params: jax.tree.map(lambda p: p.size > least, params))


def on_plateau(rtol):
    return optax.chain(optax.sgd(1e-3), optax.contrib.reduce_on_plateau(patience=1, rtol=rtol))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make", "values"),
    [
        ("optimizer", sparing, (12, 100)),
        ("optimizer", on_plateau, (1e-4, 0.5)),
        ("cost", lambda delta: lambda x, t: optax.huber_loss(x, t, delta=delta).sum(1), (50, 200)),
        ("cost", lambda weight: lambda x, t: (jnp.where(t == 1, weight, 1) * (x - t) ** 2).sum(1), (1, 10)),
    ],
)
def test_a_change_that_shows_only_at_some_sizes_or_values_is_refused(tmp_path, name, make, values):
    options = {"data": Dataset(DATA.images[:8], np.ones((8, 4))), "validation": None, "cost": None}
    fit(tmp_path / "a", **options | {name: make(values[0])})
    with refuses(f"the {name}"):
        fit(tmp_path / "a", **options | {name: make(values[1])})


def test_the_arrays_behind_a_loader_are_compared(tmp_path):
    class Loader:
        def __init__(self, data):
            self.dataset = types.SimpleNamespace(tensors=(data.images, data.labels))

        def __iter__(self):
            yield self.dataset.tensors

    first = fit(tmp_path / "a", data=Loader(DATA[:8]), batch_size=8)[1]
    assert fit(tmp_path / "a", data=Loader(DATA[:8]), batch_size=8)[1].loss == first.loss
    with refuses("the training data changed"):
        fit(tmp_path / "a", data=Loader(DATA[8:16]), batch_size=8)


@pytest.mark.slow
def test_what_is_the_same_to_rounding_resumes(half, tmp_path):
    def rewritten(x, labels):
        logs = jax.nn.log_softmax(x)
        return -0.9 * jnp.take_along_axis(logs, labels[:, None], 1)[:, 0] - 0.1 * logs.mean(1)

    expected, _ = fit(tmp_path / "whole")
    same = {"start": nudged(1 + 3e-7), "optimizer": adam(1e-3 * (1 + 3e-7)), "cost": rewritten}
    chex.assert_trees_all_close(fit(shutil.copy(half[0], tmp_path / "a"), **same)[0], expected, atol=1e-5)
    chex.assert_trees_all_equal(fit(path := shutil.copy(half[0], tmp_path / "b"), start=half[1])[0], expected)
    with refuses("the starting weights changed"):
        fit(path, start=expected)
    assert len(fit(path, epochs=3)[1]) == 3
    with refuses("has done 3 epochs, more than 2"):
        fit(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.MultiSteps(optax.inject_hyperparams(optax.adam)(1e-3), 2),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.stateless(lambda grads, params: jax.tree.map(lambda g, p: -g * jnp.abs(p), grads, START.params)),
    ],
)
def test_unusual_optimisers_can_be_probed(tmp_path, optimizer):
    options = {"data": DATA[:20], "optimizer": optimizer, "cost": None, "validation": None}
    assert fit(tmp_path / "a", **options)[1].loss == fit(tmp_path / "a", **options)[1].loss

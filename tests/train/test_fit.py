import dataclasses
import gc
import io
import multiprocessing
import re
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, compilations, cpu_mesh, normal, refuses, tiny_net
from tests.nets import Gate
from timl_jax import layers as L
from timl_jax._programs import MOST_KEPT, cached_program
from timl_jax.data import Dataset, Transform
from timl_jax.train import _run
from timl_jax.train._optimizer import Rates, Rules, default_optimizer

LINEAR = timl.Net((1, 8, 8), [L.Dense(10)])
STILL = optax.sgd(0.0)


def fit(*arguments, **options):
    return timl.fit(*arguments, **{"epochs": 2, "progress": False} | options)


def test_it_learns_and_normalises_from_the_training_set(trained, digits):
    model, history = trained
    assert model.evaluate(digits.test).accuracy > 0.95 and history.loss[-1] < history["loss"][0] / 5
    x = np.asarray(model.transform(digits.train.images))
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=1e-4)
    assert model.transform.mirror == "never" and len(history) == 12


def test_the_seed_decides_the_weights_and_nothing_compiles_twice(digits):
    first = fit(tiny_net(), digits.train, validation=digits.test)[0]
    with compilations() as compiled:
        again, other = (fit(tiny_net(), digits.train, validation=digits.test, seed=seed)[0] for seed in (0, 1))
    assert not compiled
    chex.assert_trees_all_equal(first, again)
    assert not np.array_equal(first.params["dense1"]["weight"], other.params["dense1"]["weight"])


def test_another_rate_or_length_compiles_nothing_and_still_counts(digits):
    data, net = (
        Dataset(digits.train.images[:32].repeat(2, 2).repeat(2, 3), digits.train.labels[:32]),
        LINEAR.with_input_shape((16, 16)),
    )
    first = fit(net, data, validation=data)[1].step_loss
    with compilations() as compiled:
        faster = fit(net, data, validation=data, learning_rate=0.03)[1].step_loss
        still, shifted = (fit(net, data, validation=data, learning_rate=0, epochs=n)[1].loss for n in (9, 10))
    assert not compiled
    assert faster[0] == first[0] and faster[1] != first[1]
    assert np.ptp(still) < 1e-5 and np.ptp(shifted) > 1e-3


@pytest.mark.parametrize("steps", [3, 57])
@pytest.mark.parametrize("linear", [False, True])
def test_the_default_rates_follow_optaxs_schedules(steps, linear):
    rise, rest = steps // 10, steps - steps // 10
    fall = optax.linear_schedule(0.5, 0, rest) if linear else optax.cosine_decay_schedule(0.5, rest)
    schedule = optax.join_schedules([optax.linear_schedule(0.02, 0.5, rise), fall], [rise])
    optimizer, ones = default_optimizer(Rules("head", linear=linear)), {"body": jnp.ones(()), "head": jnp.ones(())}

    def step(state, _):  # under a constant gradient, Adam moves by its rate
        return optimizer.update(ones, state, ones, rates=Rates(0.5, steps, 3.0))[::-1]

    expected = -jax.vmap(schedule)(jnp.arange(steps))
    assert_close(jax.lax.scan(step, optimizer.init(ones), length=steps)[1], [expected, 3 * expected], 1e-4)


def test_only_the_latest_programs_are_kept():
    def scaled(factor, x):
        return x * factor

    def alive():
        gc.collect()
        return sum("scaled" in each.hlo_modules()[0].name for each in jax.devices()[0].client.live_executables())

    assert [cached_program(scaled, n)(2) for n in range(MOST_KEPT + 3)] == [2 * n for n in range(MOST_KEPT + 3)]
    assert alive() == MOST_KEPT


@pytest.mark.parametrize("class_weight", [None, "balanced", {"3": 5.0, 4: 0.0}])
def test_every_example_counts_once_with_its_class_weight(digits, class_weight):
    data = digits.train[:70]
    model, history = fit(LINEAR, data, batch_size=32, optimizer=STILL, class_weight=class_weight, top_n=3)
    probabilities = model.predict(data)
    weights = {"None": np.ones(10), "balanced": 1 / np.bincount(data.labels)}.get(
        str(class_weight), np.r_[1, 1, 1, 5, 0, [1] * 5]
    )
    expected = np.average(-np.log(probabilities[range(70), data.labels]), weights=weights[data.labels])
    assert history.loss == pytest.approx([expected] * 2, rel=1e-5) and len(history.step_loss) == 6
    result = model.evaluate(data, top_n=3)
    assert (history.accuracy, history.top_n_accuracy) == ([result.accuracy] * 2, [result.top_n_accuracy] * 2)


def test_one_step_is_the_gradient_worked_by_hand(digits):
    data, start = digits.train[:5], timl.Model(LINEAR, *LINEAR.init(jax.random.key(0)), Transform(scale=1 / 256))
    model, _ = fit(start, data, epochs=1, optimizer=optax.sgd(0.5))
    x, weight = data.images.reshape(5, -1) / 256, np.asarray(start.params["dense1"]["weight"])
    error = (reference.softmax(x @ weight.T) - np.eye(10)[data.labels]) / 5
    assert_close(model.params["dense1"], {"weight": weight - 0.5 * error.T @ x, "bias": -0.5 * error.sum(0)})
    assert model.transform == start.transform


def test_a_final_softmax_is_not_applied_twice(digits):
    plain, history = fit(LINEAR, digits.train)
    ending, same_history = fit(dataclasses.replace(LINEAR, layers=[*LINEAR.layers, L.Softmax()]), digits.train)
    assert same_history.loss == pytest.approx(history.loss)
    assert_close(
        [ending.predict(digits.test), ending.apply(ending.transform(digits.test.images))],
        [plain.predict(digits.test)] * 2,
    )


@jax.numpy_rank_promotion("allow")
def test_a_column_of_outputs_is_never_broadcast_against_flat_targets(digits):
    net, data = timl.Net((1, 8, 8), [L.Dense(1)]), Dataset(digits.train.images[:64], normal(64))
    model, history = fit(net, data, optimizer=STILL)
    assert history.loss[0] == pytest.approx(((model.predict(data)[:, 0] - data.labels) ** 2).mean() / 2, rel=1e-5)
    model, history = fit(net, data, optimizer=STILL, cost=lambda outputs, targets: ((outputs - targets) ** 2).mean(-1))
    assert history.loss[0] == pytest.approx(((model.predict(data)[:, 0] - data.labels) ** 2).mean(), rel=1e-5)
    with refuses("one value an example"):
        fit(LINEAR, digits.train, cost=lambda outputs, targets: outputs.mean())


def test_frozen_layers_keep_their_weights_and_statistics(trained, digits):
    start = trained[0].with_classes(["even", "odd"])
    data = Dataset(digits.train.images, digits.train.labels % 2, ["even", "odd"])
    model, history = fit(start, data, freeze=["conv*", "batchnorm1"], learning_rate=0.02, epochs=6)
    for name in ("conv1", "batchnorm1"):
        chex.assert_trees_all_equal((model.params[name], model.state), (start.params[name], start.state))
    assert history.accuracy[-1] > 0.85


def test_only_validation_selects_and_a_callback_stops(digits):
    seen = []

    def callback(model, history):
        seen.append(model)
        return len(history) == 3

    # The more a net learns, the worse it does on wrong labels.
    wrong = Dataset(digits.test.images, (digits.test.labels + 1) % 10)
    model, history = fit(LINEAR, digits.train, validation=wrong, keep_best=True, callback=callback, epochs=30)
    assert len(history) == 3 and history.best_epoch == 1 + np.argmax(history.validation_accuracy) < 3
    chex.assert_trees_all_equal(model, seen[history.best_epoch - 1])
    with refuses("keep_best needs a validation set"):
        fit(LINEAR, digits.train, keep_best=True)


@pytest.mark.slow
def test_bfloat16_augmentation_two_heads_and_a_users_layer_train(digits):
    net = timl.Net(
        (1, 8, 8), [L.Conv(8, 3), L.BatchNorm(), Gate(), L.Dense(10, name="side"), L.Dense(10, inputs="gate1")]
    )
    model, history = fit(
        net,
        digits.train,
        compute_dtype=jnp.bfloat16,
        learning_rate=0.02,
        epochs=4,
        transform=Transform(crop="random", padding=1),
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model.params)} == {"float32"}
    assert model.state["gate1"]["calls"] == len(history.step_loss) and model.transform.crop == "center"
    assert all((y.argmax(1) == digits.test.labels).mean() > 0.8 for y in model.predict(digits.test).values())


@pytest.mark.parametrize(
    "options",
    [{"optimizer": optax.lbfgs(), "batch_size": 200, "epochs": 15}, {"cost": timl.mean_square_error, "epochs": 30}],
)
def test_other_optimisers_and_costs(digits, options):
    assert fit(LINEAR, digits.train[:200], **options)[1].accuracy[-1] > 0.8


def test_an_autoencoder_trains_and_predicts_its_own_output(digits):
    net = timl.Net((1, 8, 8), [L.Conv(8, 4, stride=2, padding=1), L.Relu(), L.ConvTranspose(1, 4, stride=2, padding=1)])
    targets = digits.train.images / np.float32(255)
    model, history = fit(
        net, Dataset(digits.train.images, targets), epochs=20, learning_rate=0.03, transform=Transform(mirror="random")
    )
    assert np.abs(model.predict(digits.train) - targets).mean() < 0.1 and not history.accuracy


def test_a_segmentation_net_trains_with_an_ignored_label(digits):
    labels = (digits.train.images[:, 0] > 127).astype(np.uint8)
    labels[:, 0] = 255
    net, data = timl.Net((1, 6, 6), [L.Conv(4, 1), L.Relu(), L.Conv(2, 1)]), Dataset(digits.train.images, labels)
    model, _ = fit(
        net, data, ignore_label=255, epochs=8, learning_rate=0.05, transform=Transform(crop="random", mirror="random")
    )
    result = model.evaluate(data)
    assert result.accuracy > 0.97 and result.confusion.sum() == len(data) * 36
    with refuses("but one is 255"):
        fit(net, data, transform=Transform(crop="random"))


def test_a_memory_mapped_set_trains_like_one_in_memory(digits, tmp_path):
    np.save(tmp_path / "images.npy", digits.train.images)
    mapped = dataclasses.replace(digits.train, images=np.load(tmp_path / "images.npy", mmap_mode="r"))
    assert_close(*(fit(LINEAR, data, batch_size=10)[0] for data in (mapped, digits.train)))


def test_any_re_iterable_of_batches_trains(digits):
    class Loader:
        def __iter__(self):
            return ((digits.train.images[i : i + 50], digits.train.labels[i : i + 50]) for i in range(0, 1438, 50))

    model, history = fit(LINEAR, Loader(), optimizer=STILL)
    assert history.loss == pytest.approx([model.evaluate(digits.train).loss] * 2, rel=1e-5)
    with refuses("afresh each time"):
        fit(LINEAR, iter(Loader()))
    with refuses("but one is 10"):
        fit(LINEAR, [*Loader(), (digits.train.images[:1], [10])])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_may_fork_workers(digits):
    exits = []

    class Loader:
        def __iter__(self):
            for start in range(0, 2600, 10):  # three blocks, so that the later workers start on the reading thread
                if start % 1300 == 0:
                    (worker := multiprocessing.get_context("fork").Process()).start()
                    worker.join()
                    exits.append(worker.exitcode)
                yield digits.train.images[start // 2 :][:5], digits.train.labels[start // 2 :][:5]

    model, _ = fit(LINEAR, Loader())
    assert exits == [0] * 6 and len(model.trained_on.digests) == 1300


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"device_id": ["cpu:0", "cpu:1"]}, {"keep_best": True}])
def test_batch_statistics_fit_the_returned_weights(digits, options):
    layers = [L.Conv(4, 3), L.Dropout(0.5, name="before"), L.BatchNorm(), L.Conv(4, 1), L.BatchNorm(), L.Dense(10)]
    net = timl.Net((1, 8, 8), layers)
    data = digits.train[:101]
    model, history = fit(net, data, batch_size=20, optimizer=optax.adam(0.05), validation=digits.test, **options)
    x = np.asarray(model.net.activations(*model.weights, model.transform(data.images))["before"], np.float64)
    assert_close(model.state["batchnorm1"], {"mean": x.mean((0, 2, 3)), "variance": x.var((0, 2, 3), ddof=1)}, 1e-4)
    assert history.validation_accuracy[(history.best_epoch or 2) - 1] == model.evaluate(digits.test).accuracy


def test_a_loaders_statistics_come_from_all_over_its_epoch_and_cost_no_pass():
    class Loader:
        passes = 0

        def __len__(self):
            return 94

        def __iter__(self):
            self.passes += 1
            return ((np.full((2, 1, 1, 1), step, np.uint8), [0, 1]) for step in range(94))

    net, loader = timl.Net((1, 1, 1), [L.BatchNorm(), L.Dense(2)]), Loader()
    model, _ = fit(net, loader, transform=Transform(scale=1), callback=lambda model, history: None)
    assert model.state["batchnorm1"]["mean"] == pytest.approx(46.5) and loader.passes == 3


@pytest.mark.parametrize("constant", [0.1, 0.7, -1234.567, 0, normal(300, 5, 5, dtype=float) * 1e-25])
def test_a_constant_channel_is_not_scaled(constant):
    images = np.stack([normal(300, 5, 5, dtype=float) * 1e-9, np.full((300, 5, 5), constant)], 1)
    model, _ = fit(timl.Net((2, 5, 5), [L.Dense(2)]), Dataset(images, np.arange(300) % 2), epochs=1)
    assert model.transform.scale == pytest.approx([1e9, 1], rel=0.05)


def test_a_broken_stderr_costs_no_run(digits, monkeypatch):
    (closed := io.StringIO()).close()
    for stream in (closed, None):
        monkeypatch.setattr(sys, "stderr", stream)
        assert len(fit(LINEAR, digits.train, progress=True)[1]) == 2


def test_the_estimate_leaves_compiling_out(digits, monkeypatch, capsys):
    monkeypatch.setattr(_run, "_release_freed_memory", lambda: clock.append(clock[-1] + 3600))
    clock, now = [0], time.time
    monkeypatch.setattr(time, "time", lambda: now() + clock[-1])
    monkeypatch.setattr("tqdm.std.time", time.time)
    fit(LINEAR, digits.train, progress=True)
    assert len(clock) == 2 and set(re.findall(r"<(\d+):\d\d", capsys.readouterr().err)) == {"00"}


def on_four(mapping, step, state, *batch):
    """Take a step on four devices, and give each one's copy of the result."""
    split = [each.reshape(4, -1, *each.shape[1:]) for each in batch]
    copies = jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), state)
    if mapping == "vmap":
        return jax.jit(jax.vmap(step, (None, 0, 0, 0), axis_name="i"))(state, *split)
    if mapping == "pmap":
        return jax.pmap(step, "i", devices=jax.devices("cpu"))(copies, *split)

    def stacked(state, *batch):
        state = jax.tree.map(lambda leaf: leaf[0], state) if mapping == "copies" else state
        return jax.tree.map(lambda leaf: leaf[None], step(state, *batch))

    specs = (jax.P("i") if mapping == "copies" else jax.P(), *[jax.P("i")] * 3)
    options = {"mesh": cpu_mesh("i", jax.sharding.AxisType.Auto), "check_vma": mapping != "unchecked"}
    mapped = jax.shard_map(stacked, in_specs=specs, out_specs=jax.P("i"), **options)
    return jax.jit(mapped)(copies if mapping == "copies" else state, *batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mapping", "optimizer"),
    [
        *((mapping, optax.sgd(0.1)) for mapping in ("vmap", "pmap", "shard_map", "unchecked", "copies")),
        ("vmap", optax.lbfgs()),
    ],
)
def test_every_mapping_gives_the_weights_of_one_device(digits, mapping, optimizer):
    net = timl.Net((1, 8, 8), [L.Conv(2, 3), L.BatchNorm(), L.Dropout(0.1), L.Dense(10)])
    batch = digits.train.images[:16] / np.float32(255), digits.train.labels[:16], np.arange(16) < 11
    with jax.default_device(jax.devices("cpu")[0]):
        state = timl.TrainState.create(*net.init(jax.random.key(0)), optimizer, jax.random.key(1))
        expected, metrics = jax.jit(timl.make_train_step(net, optimizer))(state, *batch)
        found, each = on_four(mapping, timl.make_train_step(net, optimizer, axis_name="i"), state, *batch)
    for one, four in zip(jax.tree.leaves((expected[:2], metrics)), jax.tree.leaves((found[:2], each)), strict=True):
        np.testing.assert_allclose(four, np.stack([one] * 4), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: Dataset(d.images, d.labels + 1), {}, "from 0 to 9, but one is 10"),
        (lambda d: Dataset(d.images, d.labels - 1), {}, "but one is -1"),
        (lambda d: Dataset(d.images[..., :7], d.labels), {}, r"takes images of shape \(1, 8, 8\)"),
        (lambda d: Dataset(d.images.transpose(0, 2, 3, 1), d.labels), {}, "channels-last"),
        (lambda d: Dataset(d.images, d.labels * 0, ["cat"]), {}, "only one class, 'cat'"),
        (lambda d: d[:0], {}, "empty"),
        (lambda d: (d.images, d.labels), {}, r"Dataset\(images, labels\)"),
        (lambda d: d, {"device_id": 9}, "no device 9"),
        (lambda d: d, {"freeze": ["conv1"]}, "no layer is named 'conv1'"),
        (lambda d: d, {"cost": "hinge"}, "cost must be one of"),
        (lambda d: d, {"class_weight": [1, 2]}, "10 numbers"),
        (lambda d: d, {"optimizer": optax.adam}, "optax optimiser"),
    ],
)
def test_mistakes_are_one_line(digits, change, options, message):
    with refuses(message):
        fit(LINEAR, change(digits.train), **options)


def test_a_users_own_scan_compiles_once_and_gives_per_example_gradients(digits):
    net, optimizer = timl.Net((1, 8, 8), [L.Conv(4, 3), L.Relu(), L.Dense(10)]), optax.adam(0.01)
    x, y = digits.train.images[:256] / np.float32(255), digits.train.labels[:256]

    def loss(params, x, y):
        return timl.cross_entropy(net.apply(params, {}, x)[0], y)

    def step(carry, batch):
        value, grads = jax.value_and_grad(loss)(carry[0], *batch)
        updates, opt_state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), opt_state), value

    epoch = jax.jit(chex.assert_max_traces(lambda carry, batches: jax.lax.scan(step, carry, batches), n=1))
    params, _ = net.init(jax.random.key(0))
    carry = params, optimizer.init(params)
    for _ in range(8):
        carry, losses = epoch(carry, (x.reshape(8, 32, 1, 8, 8), y.reshape(8, 32)))
    assert losses.mean() < 0.5
    each = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(params, x[:4], y[:4])
    assert_close(jax.tree.map(lambda leaf: leaf[2], each), jax.jit(jax.grad(loss))(params, x[2:3], y[2:3]))


@pytest.mark.slow
def test_a_sweep_under_vmap_equals_its_members(digits):
    net, batch = tiny_net(dropout=True), (digits.train.images[:32] / np.float32(255), digits.train.labels[:32])

    def train(key, rate):
        optimizer = optax.sgd(rate)
        step, state = timl.make_train_step(net, optimizer), timl.TrainState.create(*net.init(key), optimizer, key)
        return jax.lax.scan(lambda state, _: step(state, *batch), state, length=4)[1].loss

    keys, rates = jax.random.split(jax.random.key(0), 3), jnp.array([0.01, 0.05, 0.1])
    assert_close(jax.jit(jax.vmap(train))(keys, rates)[2], jax.jit(train)(keys[2], rates[2]), 1e-4)

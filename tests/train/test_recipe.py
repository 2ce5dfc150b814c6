import dataclasses
import json
import re

import chex
import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import timl_jax as timl
from tests.helpers import assert_close, normal, refuses, tiny_net
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform
from timl_jax.model._model_file import ModelFile
from timl_jax.train._optimizer import orthogonalized
from timl_jax.train._recipe import tuning_rate
from timl_jax.train._stopping import Stopping

LINEAR = timl.Net((1, 8, 8), [L.Dense(10)])


def fit(*arguments, **options):
    return timl.fit(*arguments, **{"epochs": 2, "progress": False} | options)


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (40, 6, 1, 1)])
def test_muon_evens_out_singular_values_and_keeps_their_vectors(shape):
    kernel = normal(*shape) * np.geomspace(1, 0.2, shape[0], dtype="f")[:, None, None, None]
    left, _, right = np.linalg.svd(matrix := kernel.reshape(shape[0], -1).astype(float), full_matrices=False)
    for scale in (1e-25, 1e25):
        values = left.T @ np.asarray(orthogonalized(scale * kernel)).reshape(matrix.shape) @ right.T
        values /= np.sqrt(max(matrix.shape))
        assert_close(values, np.diag(values.diagonal()), 1e-3)
        assert 0.65 < values.diagonal().min() < values.max() < 1.25
    assert not orthogonalized(0 * kernel).any()


def test_smoothing_changes_the_gradient_and_not_the_reported_loss(digits):
    data, start = digits.train[:5], timl.Model(LINEAR, *LINEAR.init(jax.random.key(0)), Transform(scale=1 / 256))
    model, history = fit(start, data, epochs=1, optimizer=optax.sgd(1.0), label_smoothing=0.2)
    wanted = 0.8 * np.eye(10)[data.labels] + 0.02
    assert_close(model.params["dense1"]["bias"], (wanted - start.predict(data)).mean(0))
    assert history.loss == pytest.approx([start.evaluate(data).loss])
    with refuses("label_smoothing goes with"):
        fit(LINEAR, Dataset(data.images, normal(5, 10)), label_smoothing=0.1)


@pytest.mark.slow
def test_a_new_head_starts_as_the_best_on_the_frozen_features(trained, digits):
    data = Dataset(digits.train.images[:300], digits.train.labels[:300] % 3, ["a", "b", "c"])
    start = trained[0].with_classes(data.class_names)
    model, _ = fit(start, data, epochs=1, learning_rate=0, label_smoothing=0)
    x = np.asarray(start.net.activations(*start.weights, start.transform(data.images))["maxpool1"]).reshape(300, -1)
    x = (x - x.mean(0)) / (x - x.mean(0)).std()
    weight, bias = np.zeros((x.shape[1], 3)), np.zeros((1, 3))
    for _ in range(5000):  # plain gradient descent, in float64
        error = softmax(x @ weight + bias, 1) - np.eye(3)[data.labels]
        weight, bias = weight - (x.T @ error + 0.5 * x.shape[1] * weight) / 3000, bias - error.sum(0) / 3000
    assert_close(model.predict(data), softmax(x @ weight + bias, 1), 5e-3)
    chex.assert_trees_all_equal(fit(model, data[:100], epochs=1, learning_rate=0)[0].weights, model.weights)


def test_a_head_that_was_set_by_hand_or_has_its_own_cost_is_kept(trained, digits):
    start, data = trained[0].with_classes(digits.train.class_names), digits.train[:64]
    by_hand = start.params | {"dense1": start.params["dense1"] | {"weight": trained[0].params["dense1"]["weight"]}}
    for model, cost in [(dataclasses.replace(start, params=by_hand), None), (start, lambda y, _: (y**2).sum(1))]:
        chex.assert_trees_all_equal(fit(model, data, epochs=1, learning_rate=0, cost=cost)[0].params, model.params)


def test_the_units_of_sorted_batches_come_from_all_of_them():
    targets = np.repeat([0.0, 1, 2], 64) + normal(192) / 1000
    images = np.zeros((192, 1, 1, 1), np.uint8)
    batches = [(images[at : at + 4], targets[at : at + 4]) for at in range(0, 192, 4)]
    model, _ = fit(timl.Net((1, 1, 1), [L.Dense(1)]), batches, learning_rate=0)
    assert_close(model.predict(images[:1]), np.array([[targets.mean()]]))


def test_the_best_epoch_goes_by_accuracy_if_the_first_have_no_iou():
    history = timl.History(loss=[1.0], validation_accuracy=[0.9], best_epoch=1)
    history.record(loss=1.0, validation_accuracy=0.1, validation_mean_iou=0.05)
    assert len(history.validation_mean_iou) == 2 and not Stopping(5, [], True, None, None).last_is_best(history)


def test_the_rate_of_fine_tuning_follows_the_size_of_the_kernels():
    def rate(size, depth):
        net = timl.Net((1, 1, 1), [L.Conv(1, 1, bias=False)] * depth)
        return tuning_rate(timl.Model(net, {layer.name: {"weight": np.full((1,) * 4, size)} for layer in net.layers}))

    # Folding a normalisation into its kernel, as exporters do, makes that about this small.
    assert [rate(0.02, 20), rate(0.05, 20), rate(0.5, 20), rate(0.05, 4)] == [8e-5, 2e-4, 6e-4, 8e-4]


def test_fine_tuning_keeps_the_statistics_and_trains_their_scales(trained, digits):
    start, data = trained[0], Dataset(255 - digits.train.images[:64], digits.train.labels[:64])
    model, _ = fit(start, data)
    chex.assert_trees_all_equal(model.state, start.state)
    assert (model.params["batchnorm1"]["scale"] != start.params["batchnorm1"]["scale"]).all()
    drawn = timl.Model(start.net, *start.net.init(jax.random.key(0)), start.transform)
    for first, options in ((start, {"freeze_statistics": False}), (start, {"learning_rate": 0.01}), (drawn, {})):
        assert (fit(first, data, **options)[0].state["batchnorm1"]["mean"] != first.state["batchnorm1"]["mean"]).all()


def test_frozen_layers_cost_no_backward_pass_and_no_optimiser_state(tmp_path):
    layers = [L.Conv(4, 3), L.BatchNorm(), L.Relu(), L.Conv(4, 3), L.Relu(), L.Conv(3, 4)]
    net, data = timl.Net((1, 8, 8), layers, conv_method="lax"), Dataset(normal(8, 1, 8, 8), np.arange(8) % 3)
    state = timl.TrainState.create(*net.init(jax.random.key(0)), optax.sgd(0.1), jax.random.key(0))

    def convolutions(freeze):
        step = jax.jit(timl.make_train_step(net, optax.sgd(0.1), freeze=freeze))
        return len(re.findall("stablehlo.convolution", step.lower(state, data.images, data.labels).as_text()))

    assert list(map(convolutions, [(), ["conv1", "batchnorm1"], ["conv[12]", "batchnorm1"]])) == [8, 6, 4]
    fit(net, data, freeze="conv[12]", checkpoint=tmp_path / "run")
    kept = " ".join(name for name in ModelFile(tmp_path / "run").tensors if name.startswith("opt_state"))
    assert "conv3" in kept and not re.search("conv[12]", kept)


@pytest.mark.parametrize("head", [L.Dense(2), L.ConvTranspose(2, 3, padding=1)], ids=["numbers", "maps"])
def test_regression_learns_the_same_in_any_units(head, digits):
    net, images = timl.Net((1, 8, 8), [L.Conv(4, 3, padding=1), L.Tanh(), head]), digits.train.images[:64]
    targets = normal(64, *net.output_shape)
    scale, offset = (np.reshape(each, (1, 2, *[1] * (targets.ndim - 2))) for each in ([120, 1e-3], [370, -0.02]))
    plain, _ = fit(net, Dataset(images, targets))
    model, history = fit(net, data := Dataset(images, scale * targets + offset), validation=data)
    assert_close((model.predict(images) - offset) / scale, plain.predict(images), 1e-3)
    assert_close(net.apply(*model.weights, model.transform(images))[0], model.predict(images))
    assert history.loss[-1] == pytest.approx(history.validation_loss[-1], rel=0.2)
    assert_close(fit(model, data, learning_rate=0)[0].predict(images), model.predict(images))


def test_a_classifier_is_tuned_into_a_regression(trained, digits):
    train, test = (Dataset(each.images, 2000 + each.images.mean((1, 2, 3))) for each in (digits.train, digits.test))
    model, _ = fit(trained[0].with_classes(["ink"]), train, epochs=1)
    assert model.task == "regression" and model.evaluate(test).mean_absolute_error < 0.4 * test.labels.std()


@pytest.mark.slow
def test_a_default_may_shift_but_never_a_number_and_never_mirrors(tmp_path):
    images = np.broadcast_to(np.arange(16, dtype=np.uint8), (16, 1, 16, 16)) * np.uint8([1, 9] * 8)[:, None, None, None]
    net, labels = timl.Net((1, 16, 16), [L.Dense(2)]), np.arange(16) % 2

    def is_shifted(targets, epochs, **options):
        fit(net, Dataset(images, targets), epochs=epochs, checkpoint=tmp_path / "run", **options)
        found = ModelFile(tmp_path / "run").header["run"]["probes"]["augmentation"]
        if found is not None:
            options |= {"augment": timl.augment.shift(1), "resume": True, "checkpoint": tmp_path / "run"}
            fit(net, Dataset(images, targets), epochs=epochs, **options)  # any other would be refused
        return found is not None

    assert is_shifted(labels, 10) and not is_shifted(labels, 9) and not is_shifted(labels, 10, augment=None)
    assert not is_shifted(normal(16, 2), 10)


def test_patience_stops_at_the_best_epoch_and_stays_stopped(digits, tmp_path):
    wrong = Dataset(digits.test.images, (digits.test.labels + 1) % 10)
    batches = [(wrong.images[at : at + 200], wrong.labels[at : at + 200]) for at in (0, 200)]
    options = {"validation": batches, "patience": 2, "epochs": 30, "checkpoint": tmp_path / "run"}
    model, history = fit(LINEAR, digits.train, **options)
    assert history.stopped_early and len(history) == np.argmax(history.validation_accuracy) + 3 < 30
    assert model.evaluate(wrong).accuracy == max(history.validation_accuracy)
    for resume in (True, False):
        again, same = fit(LINEAR, digits.train, **options, resume=resume)
        chex.assert_trees_all_equal((again, same.loss), (model, history.loss))
    for options, message in [
        ({"patience": 2}, "patience needs a validation"),
        ({"validation": iter(batches)}, "afresh"),
    ]:
        with refuses(message):
            fit(LINEAR, digits.train, **options)


def test_a_resumed_run_keeps_its_recipe_though_the_defaults_change(digits, tmp_path, monkeypatch):
    net = dataclasses.replace(tiny_net(), layers=[L.Conv(4, 1), *(L.Conv(4, 3), L.Relu()), L.Dense(10)])
    whole, _ = fit(net, data := digits.train[:200])
    fit(net, data, checkpoint=tmp_path / "run", callback=lambda model, history: True)
    assert "conv2" in json.dumps(ModelFile(tmp_path / "run").header["run"]["recipe"]["orthogonal"])
    monkeypatch.setattr("timl_jax.train._recipe._SMOOTHING", 0.3)
    chex.assert_trees_all_equal(fit(net, data, checkpoint=tmp_path / "run", resume=True)[0], whole)
    with refuses("its label_smoothing was 0.1, and is now 0.0"):
        fit(net, data, checkpoint=tmp_path / "run", resume=True, label_smoothing=0)

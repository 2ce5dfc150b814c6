import dataclasses
import gc
import json
import os
import weakref
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, refuses, write_folder
from tests.nets import Gate, busy_weights
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform


@pytest.fixture
def model(trained):
    return trained[0]


def test_predict_takes_arrays_and_paths_in_any_batches(model, digits, tmp_path):
    images = digits.test.images[:11]
    expected = reference.softmax(model.apply((images - model.transform.mean) * model.transform.scale))
    paths = sorted(write_folder(tmp_path, digits.test[:11]).rglob("*.png"), key=lambda path: path.name)
    found = [model.predict(images, batch_size=4), model.predict(paths), model.predict(digits.test[:11])]
    assert_close([*found, model.predict(paths[2]), model.predict(images[2])], [expected] * 3 + [expected[2]] * 2)
    assert model.predict(images[:0]).shape == (0, 10)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_predict_matches_the_lax_convolution(batch_size):
    layers = [L.Conv(32, 3), L.Conv(32, 3, padding=1), L.Conv(32, 5), L.Conv(32, 3, groups=32), L.Conv(4, 2, groups=2)]
    net, images = timl.Net((3, 16, 16), layers), normal(35, 3, 16, 16)
    model = timl.Model(net, *net.init(jax.random.key(0)), classifier=False)
    expected, _ = dataclasses.replace(net, conv_method="lax").apply(*model.weights, images)
    assert_close(model.predict(images, batch_size=batch_size), expected, 1e-4)


@pytest.mark.parametrize("kind", [jnp.array, np.array])
def test_predict_sees_weights_that_were_changed_in_place(kind):
    model = timl.Model(timl.Net((1, 2, 2), [L.Conv(1, 2, bias=False)]), {"conv1": {"weight": kind(normal(1, 1, 2, 2))}})
    before = model.predict(images := normal(1, 1, 2, 2, seed=1))
    model.params["conv1"]["weight"] *= 2
    assert_close(model.predict(images), 2 * before)


def test_predict_keeps_neither_the_model_nor_its_weights_alive():
    net = timl.Net((1, 2, 2), [L.Conv(1, 2)])
    model = timl.Model(net, *net.init(jax.random.key(0)))
    model.predict(normal(3, 1, 2, 2), batch_size=1)
    references = [weakref.ref(each) for each in (model, *jax.tree.leaves(model))]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_mistaken_predict_under_jit_does_not_spoil_the_model():
    net, images = timl.Net((1, 2, 2), [L.Conv(1, 2)]), normal(1, 1, 2, 2)
    model = timl.Model(net, *net.init(jax.random.key(0)))
    with pytest.raises((TypeError, ValueError)):
        jax.jit(lambda: model.predict(images))()
    assert_close(model.predict(images), model.apply(images))


def test_every_batch_keeps_float64():
    with jax.enable_x64():
        weight, images = normal(1, 1, 2, 2, dtype=float), normal(5, 1, 2, 2, seed=1, dtype=float)
        model = timl.Model(timl.Net((1, 2, 2), [L.Conv(1, 2, bias=False)]), {"conv1": {"weight": jnp.array(weight)}})
        assert_close(model.predict(images, batch_size=2), reference.conv2d(images, weight), 1e-12)


def test_evaluate_matches_counting_by_hand(model, digits):
    probabilities, labels = model.predict(digits.test), digits.test.labels
    result, best = model.evaluate(digits.test, top_n=2, batch_size=100), probabilities.argmax(1)
    assert result.accuracy == (best == labels).mean()
    assert result.top_n_accuracy == (np.argsort(-probabilities)[:, :2] == labels[:, None]).any(1).mean()
    assert result.loss == pytest.approx(-np.log(probabilities[range(len(labels)), labels]).mean(), rel=1e-4)
    assert result.confusion.tolist() == [[((labels == a) & (best == b)).sum() for b in range(10)] for a in range(10)]
    assert result.recall.tolist() == [(best[labels == label] == label).mean() for label in range(10)]


def test_classes_are_matched_by_name_and_an_unknown_one_is_refused(model, digits):
    some = digits.test[np.isin(digits.test.labels, [7, 2])]
    reordered = model.evaluate(Dataset(some.images, (some.labels == 2).astype(int), ["7", "2"]))
    assert reordered.accuracy == model.evaluate(some).accuracy > 0.8 and np.isnan(reordered.recall[0])
    with refuses("does not know the classes 'cat'"):
        model.evaluate(Dataset(some.images[:2], [0, 1], ["7", "cat"]))


def test_the_wrong_range_or_layout_is_refused_with_the_cure(model, digits):
    images = digits.test.images
    with refuses("multiply them by 255"):
        model.predict(images / 255)
    with refuses("multiply them by 255"):
        model.evaluate(Dataset(images / 255, digits.test.labels))
    with refuses("channels-last"):
        model.predict(images.transpose(0, 2, 3, 1))
    with refuses("divide them by 255"):
        dataclasses.replace(model, transform=Transform(pixel_max=1)).predict(images)


def test_a_nan_image_counts_as_wrong(model, digits):
    result = model.evaluate(Dataset(np.full((2, 1, 8, 8), np.nan), [0, 1]))
    assert result.accuracy == result.top_n_accuracy == 0


def test_a_model_is_a_pytree(model, digits):
    x = model.transform(digits.test.images[:2])
    assert_close(jax.jit(timl.Model.apply)(model, x), model.apply(x))
    assert jax.grad(lambda model: model.apply(x).sum())(model).params["dense1"]["bias"].tolist() == [2] * 10


def test_a_new_head_keeps_the_rest(model):
    tuned = model.with_classes(["<cat>", "dog"])
    assert tuned.net.output_shape == (2,) and tuned.transform == model.transform
    chex.assert_trees_all_equal((tuned.params["conv1"], tuned.state), (model.params["conv1"], model.state))
    assert "&lt;cat&gt;" in tuned._repr_html_()


def test_a_saved_model_is_the_same_model(model, tmp_path):
    timl.save(tmp_path / "a.timl", model)
    loaded = timl.load(tmp_path / "a.timl", device_id="cpu:2")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    chex.assert_trees_all_equal(*jax.device_get((loaded, model)))
    assert jax.tree.leaves(loaded)[0].devices() == {jax.devices("cpu")[2]}


def test_saving_keeps_permissions_and_replaces_only_files(model, tmp_path):
    (tmp_path / "plain").touch()
    timl.save(path := tmp_path / "a.timl", model)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    timl.save(path, model)
    assert path.stat().st_mode & 0o777 == 0o640
    os.mkfifo(tmp_path / "pipe")
    with refuses("a device or a pipe", OSError):
        timl.save(tmp_path / "pipe", model)


def test_bfloat16_transposed_arrays_odd_names_and_a_users_layer_round_trip(tmp_path):
    net = timl.Net((1, 3, 3), [L.Conv(2, 1, name="a/b"), Gate(2.0, name="a"), L.Dense(4, name="é.%")])
    params, state = busy_weights(net)
    params = jax.tree.map(lambda leaf: np.asfortranarray(leaf.astype(jnp.bfloat16)), params)
    timl.save(tmp_path / "a.timl", timl.Model(net, params, state))
    loaded = timl.load(tmp_path / "a.timl")
    assert loaded.net == net
    chex.assert_trees_all_equal(loaded.weights, (params, state), strict=False)
    chex.assert_trees_all_equal_dtypes(loaded.params, params)


def test_the_three_levels(model, digits, tmp_path):
    path, optimizer = tmp_path / "a.timl", optax.adam(1e-3)
    timl.save(path, model, level="structure")
    assert (timl.load(path).net, timl.load(path).class_names) == (model.net, model.class_names)
    with refuses("structure only"):
        timl.load(path).predict(digits.test)
    with refuses("no training state"):
        timl.load_train_state(path, optimizer)
    step, batch = jax.jit(timl.make_train_step(model.net, optimizer)), (digits.test.images[:4], digits.test.labels[:4])
    state, _ = step(timl.TrainState.create(*model.weights, optimizer, jax.random.key(3)), *batch)
    timl.save(path, model, level="state", train_state=state)
    restored = timl.load_train_state(path, optimizer)
    assert restored.key == state.key
    chex.assert_trees_all_equal(step(restored, *batch)[0][:4], step(state, *batch)[0][:4])
    chex.assert_trees_all_equal(timl.load(path).params, state.params)
    with refuses("another optimiser"):
        timl.load_train_state(path, optax.sgd(0.1, 0.9))


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["timl_jax"])
    tensors = safetensors.numpy.load_file(path)
    change(header, tensors)
    safetensors.numpy.save_file(tensors, path, {"timl_jax": json.dumps(header)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"), "checksum"),
        (lambda path: safetensors.numpy.save_file({"a": np.ones(1)}, path), "not a timl-jax model"),
        (lambda path: rewrite(path, lambda header, _: header.update(format=99)), "format 99, newer"),
        (lambda path: rewrite(path, lambda header, _: header.pop("transform")), "corrupt header"),
        (lambda path: rewrite(path, lambda header, _: header["net"]["layers"][0].update(type="os.system")), "unknown"),
        (
            lambda path: rewrite(path, lambda _, tensors: tensors.pop("state/batchnorm1/mean")),
            "lacks state/batchnorm1/mean",
        ),
        (
            lambda path: rewrite(path, lambda _, tensors: tensors.update({"params/dense1/bias": np.ones(3)})),
            "dense1/bias with shape",
        ),
        (lambda path: path.unlink(), "does not exist"),
    ],
)
def test_a_damaged_file_is_refused_by_name(model, tmp_path, damage, message):
    timl.save(path := tmp_path / "mine.timl", model)
    damage(path)
    with refuses(f"mine.timl.*{message}", OSError):
        timl.load(path)


def test_a_file_of_format_1_opens_whole(digits):
    path = Path(__file__).with_name("format_1.timl")
    model, state = timl.load(path), timl.load_train_state(path, optax.adam(0.01))
    recorded = json.loads(path.with_suffix(".json").read_text())
    assert_close(model.predict(digits.test.images[:2]), [np.array(recorded["probabilities"])])
    assert (int(state.step), model.class_names, model.held_out.seed) == (recorded["step"], digits.test.class_names, 5)

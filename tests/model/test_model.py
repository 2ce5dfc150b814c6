import dataclasses
import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, refuses, write_folder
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
    model = timl.Model(net, *net.init(jax.random.key(0)), task="features")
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


def scored_by_brightness(outputs):
    """Give a model without class names whose best class is the number of the one bright pixel."""
    net = timl.Net((1, 1, outputs), [L.Dense(outputs, bias=False)])
    return timl.Model(net, {"dense1": {"weight": np.eye(outputs, dtype="f")}})


def by_name(names, pixels, outputs=12):
    """Give what the folder reader would: one image a class, numbered in the order of the names."""
    images = 255 * np.eye(outputs, dtype=np.uint8)[list(pixels), None, None]
    return Dataset(images, [sorted(names).index(name) for name in names], sorted(names))


@pytest.mark.parametrize(("form", "numbers"), [("{}", range(12)), ("{:03}", range(12)), ("{}", [2, 10, 11])])
def test_numbered_classes_are_the_outputs_of_a_model_without_names(form, numbers):
    model, data = scored_by_brightness(12), by_name([form.format(n) for n in numbers], numbers)
    assert model.evaluate(data).accuracy == 1
    tuned, history = timl.fit(model, data, epochs=1, learning_rate=0, progress=False)
    assert history.accuracy == [1] and int(tuned.class_names[10]) == 10


@pytest.mark.parametrize("names", [[str(n + 1) for n in range(12)], [f"class{n}" for n in range(12)], ["cat", "dog"]])
def test_classes_that_match_no_outputs_for_certain_are_refused(names):
    with refuses("not certain which of its 12 outputs.*class_names="):
        scored_by_brightness(12).evaluate(by_name(names, range(len(names))))


def test_the_order_of_sorted_names_holds_only_if_the_answers_bear_it_out():
    assert scored_by_brightness(3).evaluate(by_name(["ant", "bee", "cat"], range(3), 3)).accuracy == 1
    for names in (["zero", "one", "two"], ["ant", "Bee", "cat"], ["1", "2"]):
        with refuses("not certain"):
            scored_by_brightness(3).evaluate(by_name(names, range(len(names)), 3))


def test_names_match_but_for_case_and_separators_unless_two_would():
    model = dataclasses.replace(scored_by_brightness(3), class_names=["Sea_lion", "a", "A"])
    assert model.evaluate(by_name(["sea lion", "A"], [0, 2], 3)).accuracy == 1
    with refuses("does not know the classes ' a'"):
        model.evaluate(by_name([" a"], [1], 3))


def test_all_unreadable_files_are_named_at_once(model, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.png").write_bytes(b"no image")
    with refuses("3 images cannot be read: .*a.png.*b.png.*c.png", OSError):
        model.predict(sorted(tmp_path.iterdir()), batch_size=2)


def test_the_wrong_range_or_layout_is_refused_with_the_cure(model, digits):
    images = digits.test.images
    with refuses("multiply them by 255"):
        model.predict(images / 255)
    with refuses("multiply them by 255"):
        model.evaluate(Dataset(images / 255, digits.test.labels))
    with refuses(r"one channels-last \(HWC\) image.*\(2, 0, 1\)"):
        model.predict(images[0].transpose(1, 2, 0))
    with refuses(r"one grey image.*image\[None\]"):
        model.predict(images[0, 0])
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

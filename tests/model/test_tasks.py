import dataclasses

import jax
import numpy as np
import optax
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, onnx_runtime, refuses
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform

IMAGES, LABELS = normal(12, 1, 2, 2), np.arange(12) % 3
ONE_HOT, MULTI_HOT = np.eye(3)[LABELS], (normal(12, 3, seed=1) > 0).astype(int)
VECTOR, MAPS = timl.Net((1, 2, 2), [L.Dense(3)]), timl.Net((1, 2, 2), [L.Conv(3, 1)])
STILL = optax.sgd(0.0)


def fit(net, data, **options):
    return timl.fit(net, data, **{"epochs": 1, "optimizer": STILL, "progress": False} | options)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def ending_in(layer):
    return dataclasses.replace(VECTOR, layers=[*VECTOR.layers, layer])


@pytest.mark.parametrize(
    ("targets", "stated", "task"),
    [
        (LABELS, None, "classification"),
        (0.7 * ONE_HOT + 0.1, None, "classification"),
        (MULTI_HOT, None, "multi_label"),
        (ONE_HOT, "multi_label", "multi_label"),
        (normal(12, 3), None, "regression"),
        (MULTI_HOT, "regression", "regression"),
        (LABELS, "features", "features"),
    ],
)
def test_the_task_gives_the_cost_the_output_and_the_accuracy(tmp_path, targets, stated, task):
    data = Dataset(IMAGES, targets, task=stated)[:]
    model, history = fit(VECTOR, data)
    timl.save(tmp_path / "a.timl", model)
    timl.interop.export_onnx(model := timl.load(tmp_path / "a.timl"), tmp_path / "a.onnx")
    scores, wanted = np.asarray(model.apply(model.transform(IMAGES)), float), ONE_HOT if targets.ndim == 1 else targets
    outputs = {"classification": reference.softmax(scores), "multi_label": sigmoid(scores)}.get(task, scores)
    loss = {
        "multi_label": -np.log(np.where(wanted, sigmoid(scores), 1 - sigmoid(scores))).mean(),
        "regression": np.square(scores - wanted).sum(1).mean() / 2,
    }.get(task, -(wanted * np.log(reference.softmax(scores))).sum(1).mean())
    result = model.evaluate(data)
    assert model.task == task and [result.loss, *history.loss] == pytest.approx([loss] * 2, rel=1e-5)
    assert result.accuracy == (None if task in ("multi_label", "regression") else (scores.argmax(1) == LABELS).mean())
    exported = onnx_runtime().InferenceSession(tmp_path / "a.onnx").run(None, {"input": IMAGES})
    assert_close([model.predict(IMAGES), *exported], [outputs] * 2)


@pytest.mark.parametrize(("layer", "targets"), [(L.Sigmoid(), MULTI_HOT), (L.Softmax(), ONE_HOT)])
def test_a_net_that_ends_in_the_tasks_function_gets_it_once(layer, targets):
    (plain, history), (ending, same) = (fit(net, Dataset(IMAGES, targets)) for net in (VECTOR, ending_in(layer)))
    assert (ending.task, same.loss) == (plain.task, pytest.approx(history.loss))
    assert_close(ending.predict(IMAGES), plain.predict(IMAGES))


def test_ones_own_cost_sees_a_final_sigmoid_and_leaves_plain_outputs_plain():
    model, history = fit(ending_in(L.Sigmoid()), data := Dataset(IMAGES, MULTI_HOT))
    own = model.evaluate(data, cost=lambda p, t: -jax.numpy.log(t * p + (1 - t) * (1 - p)).mean(1))
    assert own.loss == pytest.approx(history.loss[0], rel=1e-5)
    start = timl.Model(VECTOR, *VECTOR.init(jax.random.key(0)))
    assert fit(start, Dataset(IMAGES, ONE_HOT), cost=lambda y, t: ((y - t) ** 2).sum(1))[0].task == "regression"


def test_a_cost_that_is_asked_for_takes_rows_without_a_label():
    model, history = fit(VECTOR, data := Dataset(IMAGES, ONE_HOT * (LABELS > 0)[:, None]), cost="cross_entropy")
    right = model.predict(IMAGES).argmax(1) == LABELS
    assert [model.evaluate(data).accuracy, *history.accuracy] == [right[LABELS > 0].mean()] * 2


def test_a_softmax_that_is_averaged_over_pixels_is_not_applied_again():
    net = dataclasses.replace(MAPS, layers=[*MAPS.layers, L.Softmax(), L.GlobalMeanPool()])
    model, history = fit(net, Dataset(IMAGES, LABELS))
    assert_close(probabilities := model.predict(IMAGES), model.apply(model.transform(IMAGES)))
    assert history.loss == pytest.approx([-np.log(probabilities[range(12), LABELS]).mean()], rel=1e-5)


def test_each_head_that_was_trained_gives_probabilities():
    net = timl.Net((1, 2, 2), [L.Dense(3, name="side"), L.Dense(3, inputs="input"), L.Softmax(), L.Flatten()])
    model, _ = fit(net, Dataset(IMAGES, LABELS))
    assert_close([y.sum(1) for y in model.predict(IMAGES).values()], [np.ones(12)] * 2)
    assert [y.shape for y in model.with_classes("a b c d".split()).predict(IMAGES).values()] == [(12, 4)] * 2


def test_what_is_left_unsaid():
    def task(start, targets, **options):
        return fit(start, Dataset(IMAGES, targets), **options)[0].task

    assert task(MAPS, np.zeros((12, 2, 2), int)) == timl.Model(MAPS, None).task == "segmentation"
    assert task(ending_in(L.Tanh()), ONE_HOT) == task(VECTOR, ONE_HOT, cost="mean_square_error") == "regression"
    assert task(timl.Model(VECTOR, None, task="multi_label"), ONE_HOT) == "multi_label"
    assert task(timl.Model(VECTOR, None), normal(12, 3)) == "regression"
    assert task(VECTOR, LABELS % 2, cost=lambda outputs, labels: outputs.sum(1)) == "features"


def test_whole_numbers_may_be_targets_and_evaluate_keeps_a_built_in_cost():
    model, history = fit(timl.Net((1, 2, 2), [L.Dense(1)]), data := Dataset(IMAGES, 40 + LABELS), task="regression")
    expected = np.square(model.predict(IMAGES)[:, 0] - data.labels).mean() / 2
    assert [model.evaluate(data).loss, *history.loss] == pytest.approx([expected] * 2, rel=1e-5)
    model, history = fit(VECTOR, data := Dataset(IMAGES, LABELS), cost="mean_square_error")
    assert model.evaluate(data).loss == pytest.approx(history.loss[0], rel=1e-5)


def test_columns_of_classes_are_matched_by_name():
    model, history = fit(VECTOR, Dataset(IMAGES, MULTI_HOT, ["a", "b", "c"]))
    assert model.evaluate(Dataset(IMAGES, MULTI_HOT[:, [2, 0, 1]], ["c", "a", "b"])).loss == pytest.approx(
        history.loss[0]
    )
    assert model.with_classes(["x"]).task == "multi_label"


def test_a_mask_of_another_size_is_mirrored_with_its_image():
    images = np.tile(np.arange(4.0), (20, 1, 4, 1))
    x, masks = Transform(mirror="random").with_targets(
        images, images[:, 0, ::2, ::3], key=jax.random.key(0), task="segmentation"
    )
    assert set(masks[:, 0, 0].tolist()) == {0, 3} and np.array_equal(masks, x[:, 0, ::2, ::3])
    with refuses("cannot follow a random crop"):
        Transform(crop="random", padding=1).with_targets(images, masks, key=jax.random.key(0), task="segmentation")


@pytest.mark.parametrize(
    ("data", "task", "message"),
    [
        (Dataset(IMAGES, LABELS), "detection", "task must be one of"),
        (Dataset(IMAGES, LABELS), "multi_label", "a number from 0 to 1 for each output"),
        (Dataset(IMAGES, MULTI_HOT), "classification", "probabilities that sum to 1"),
        (Dataset(IMAGES, LABELS), "segmentation", r"cannot have the outputs \(3,\)"),
        (Dataset(IMAGES, 1.0 * LABELS), None, "regression .* but the targets are float64"),
        (Dataset(IMAGES, MULTI_HOT, task="multi_label"), "regression", "the data's task is 'multi_label'"),
    ],
)
def test_targets_of_another_task_are_refused(data, task, message):
    with refuses(message):
        fit(VECTOR, data, task=task)

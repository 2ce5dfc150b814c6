import dataclasses

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from sklearn import metrics

import timl_jax as timl
from tests.helpers import assert_close, normal, refuses, write_folder
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform

RNG, NAMES = np.random.default_rng(0), ["a", "b", "c", "d"]


def passing(shape, task, *layers, **options):
    """A model whose scores are its input."""
    return timl.Model(timl.Net(shape, [L.Linear(), *layers]), {}, {}, task=task, **options)


def test_segmentation_agrees_with_scikit_learn():
    scores, masks = normal(7, 4, 5, 6), RNG.choice([0, 1, 2, 255], (7, 5, 6))
    scores[:, 3], masks[2] = -9, scores[2, :3].argmax(0)
    result = passing((4, 5, 6), "segmentation").evaluate(Dataset(scores, masks, ignore_label=255), batch_size=4)
    known = masks != 255
    expected = metrics.jaccard_score(masks[known], scores.argmax(1)[known], average=None)
    assert_close([result.iou, result.mean_iou], [np.r_[expected, np.nan], expected.mean()])
    costs = -np.log(np.take_along_axis(softmax(scores, 1), masks[:, None] % 255, 1))[:, 0]
    losses = (costs * known).sum((1, 2)) / known.sum((1, 2))
    assert [each.index for each in result.mistakes] == [row for row in np.argsort(-losses) if row != 2]
    assert result.f1 is result.mean_absolute_error is None


def test_two_ignored_labels_both_count_for_nothing():
    data = Dataset(normal(3, 3, 4, 4), RNG.choice([0, 1, 2, 255], (3, 4, 4)).astype(np.uint8), ignore_label=255)
    result = passing((3, 4, 4), "segmentation", ignore_label=0).evaluate(data)
    assert result.support.tolist() == [0, (data.labels == 1).sum(), (data.labels == 2).sum()]


@pytest.mark.parametrize("ending", [[], [L.Sigmoid()]])
def test_multi_label_agrees_with_scikit_learn(ending):
    scores, flags = normal(30, 4), RNG.integers(0, 2, (30, 4))
    model = passing((4, 1, 1), "multi_label", L.Flatten(), *ending, class_names=NAMES)
    data = Dataset(scores[..., None, None], flags)
    result, own = model.evaluate(data), model.evaluate(data, cost=lambda y, t: abs(y - t).sum(1))
    assert result.f1 == own.f1 == pytest.approx(metrics.f1_score(flags, scores > 0, average="macro"))
    assert_close(result.precision, metrics.precision_score(flags, scores > 0, average=None))
    assert {each.index for each in result.mistakes} == {*np.flatnonzero((flags != (scores > 0)).any(1))}
    worst = result.mistakes[0]
    assert worst.label == tuple(np.array(NAMES)[flags[worst.index] > 0]) and result.mean_iou is None


def test_regression_is_scored_in_its_own_units():
    outputs, targets = 100 * normal(9, 2), 100 * normal(9, 2, seed=1)
    result = passing((2, 1, 1), "regression").evaluate(Dataset(outputs[..., None, None], targets), batch_size=4)
    assert result.mean_absolute_error == pytest.approx(np.abs(outputs - targets).mean())
    assert result.mistakes[0].prediction == tuple(outputs[np.square(outputs - targets).sum(1).argmax()])
    with refuses("not labels"):
        timl.plot.confusion(result)


def test_mistakes_come_worst_first_with_their_files(trained, digits, tmp_path):
    model, data = trained[0], timl.data.load(write_folder(tmp_path, digits.test)).train
    probabilities, found = model.predict(tmp_path), model.evaluate(data).mistakes
    wrong = np.flatnonzero(probabilities.argmax(1) != data.labels)
    assert [each.index for each in found] == sorted(wrong, key=lambda row: probabilities[row, data.labels[row]]) != []
    for each in found:
        with Image.open(each.path) as image:
            assert (each.label, each.prediction) == (each.path.parent.name, str(model.predict(image).argmax()))


def test_a_pil_image_is_read_like_its_file_and_left_as_it_was(tmp_path):
    model, exif = passing((3, 4, 4), "features"), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RNG.integers(0, 256, (40, 60, 3), np.uint8)).save(path := tmp_path / "a.png", exif=exif)
    with Image.open(path) as image:
        first, second = model.predict([image, path])
        assert np.array_equal(first, second) and image.size == (60, 40)


def test_batches_are_scored_like_a_dataset(trained, digits):
    model, data = trained[0], digits.test
    batches = [(data.images[at : at + 128], data.labels[at : at + 128]) for at in range(0, len(data), 128)]
    whole, parts = model.evaluate(data), model.evaluate(iter(batches))
    assert (parts.loss, parts.accuracy) == pytest.approx((whole.loss, whole.accuracy))
    assert [each.index for each in parts.mistakes] == [each.index for each in whole.mistakes]
    for data, message in [([], "at least one batch"), (digits, "must be a Dataset"), (batches[0], "a pair")]:
        with refuses(message):
            model.evaluate(data)


@pytest.mark.parametrize("options", [{}, {"mirror": "always"}, {"size": 64, "crop_size": 48}])
def test_a_file_is_segmented_whole_at_its_own_size(tmp_path, options):
    side, pixels = options.get("crop_size", 64), RNG.integers(0, 256, (3, 64, 96), np.uint8)
    model = passing((3, side, side), "segmentation", transform=Transform(scale=0.02, **options))
    Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / "a.png")
    expected = softmax(0.02 * pixels[None], 1)
    assert_close([model.predict(tmp_path), model.predict(pixels)], [expected, expected[0]])


def test_files_of_other_scales_give_masks_of_their_sizes(tmp_path):
    model = passing((3, 32, 32), "segmentation", L.MeanPool(2), transform=Transform(scale=0.02))
    masks = [RNG.integers(0, 3, shape).repeat(zoom, 0).repeat(zoom, 1) for shape, zoom in [((2, 5), 50), ((3, 2), 9)]]
    images = [Image.fromarray(255 * np.eye(3, dtype=np.uint8)[mask]) for mask in masks]
    for found, mask in zip(model.predict(images), masks, strict=True):
        assert (found.argmax(0) == mask).mean() > 0.97 and np.allclose(found.sum(0), 1, atol=1e-5)
    with refuses("lost.png does not exist"):
        dataclasses.replace(model, class_names=NAMES[:3]).predict([images[0], tmp_path / "lost.png"])


def test_maps_of_numbers_at_another_resolution_are_mirrored_too():
    images = np.arange(4.0).reshape(1, 1, 1, 4).repeat(4, 2)
    _, maps = Transform(mirror="always").with_targets(images, images[..., ::2, ::2], task="regression")
    assert maps[0, 0, 0].tolist() == [2, 0]

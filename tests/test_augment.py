import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import ndimage

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, refuses
from timl_jax import augment as A
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform

KEY = jax.random.key(0)
PHOTOS = np.random.default_rng(0).integers(0, 256, (16, 3, 12, 20), np.uint8)
# Each pixel holds its own row and column, so a result shows where it came from.
PLACES = np.tile(np.indices((12, 20), "f"), (64, 1, 1, 1))
STEPS = [A.flip(), A.shift(2), A.resized_crop(), A.rotate(), A.color(hue=0.1), A.erase(), A.mixup(), A.cutmix()]


@pytest.mark.slow
@pytest.mark.parametrize("step", [*STEPS, A.photos()], ids=lambda step: type(step).__name__)
def test_a_step_is_a_pure_function_of_its_key(step):
    batch = PHOTOS, normal(16, 4)
    results = jax.jit(jax.vmap(step, (0, None)))(jnp.stack([KEY, jax.random.key(1)]), batch)
    images, targets = step(KEY, batch)
    assert (images.shape, images.dtype, targets.shape) == (PHOTOS.shape, np.uint8, (16, 4))
    assert np.abs(results[0][0].astype(int) - images).max() <= 1 and (results[0][1] != images).any()


def test_flip_mirrors_some_images_each_way():
    found = np.asarray(A.flip(vertical=True)(KEY, PLACES))
    assert {(*image[:, 0, 0],) for image in found} == {(0, 0), (0, 19), (11, 0), (11, 19)}
    assert all(np.array_equal(x, PLACES[0, :, :: -1 if x[0, 0, 0] else 1, :: -1 if x[1, 0, 0] else 1]) for x in found)
    assert (A.flip()(KEY, PLACES)[:, 0] == PLACES[:, 0]).all()


def test_shift_moves_each_image_by_whole_pixels_and_reflects():
    found = np.asarray(A.shift((1, 3))(KEY, PLACES))
    moves = (found - PLACES)[:, :, 6, 10].astype(int)
    assert (set(moves[:, 0]), set(moves[:, 1])) == ({-1, 0, 1}, set(range(-3, 4)))
    padded = np.pad(PLACES[0], [(0, 0), (3, 3), (3, 3)], "symmetric")
    assert all(
        np.array_equal(x, padded[:, 3 + r : 15 + r, 3 + c : 23 + c]) for x, (r, c) in zip(found, moves, strict=True)
    )


def test_resized_crop_is_a_bilinear_window_of_the_asked_area():
    step, noise = A.resized_crop((0.3, 0.6)), normal(64, 1, 12, 20)
    places, found = np.asarray(step(KEY, PLACES), float), step(KEY, noise)
    zooms = np.stack([places[:, 0, 6, 9] - places[:, 0, 5, 9], places[:, 1, 5, 10] - places[:, 1, 5, 9]])
    assert 0.3 < zooms.prod(0).min() < 0.33 and 0.57 < zooms.prod(0).max() < 0.6
    assert 0.75 < (zooms[1] / zooms[0]).min() < 0.8 and 1.25 < (zooms[1] / zooms[0]).max() < 1.34
    assert_close(
        found[:, 0],
        np.stack([ndimage.map_coordinates(*each, order=1) for each in zip(noise[:, 0], places, strict=True)]),
    )


def test_rotate_agrees_with_scipy():
    step, noise = A.rotate(40), normal(64, 1, 12, 20)
    places = np.asarray(step(KEY, PLACES), float)
    angles = np.degrees(np.arctan2(*(places[:, :, 5, 10] - places[:, :, 5, 9]).T))
    assert -40 < angles.min() < -30 and 30 < angles.max() < 40
    expected = [
        ndimage.rotate(x, a, reshape=False, order=1, mode="reflect") for x, a in zip(noise[:, 0], angles, strict=True)
    ]
    assert_close(step(KEY, noise)[:, 0], np.stack(expected), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS[:4], ids=lambda step: type(step).__name__)
def test_masks_follow_at_any_resolution_and_keep_their_labels(step):
    for zoom in (1, 2):
        masks = np.tile(7 * np.arange(240).reshape(12, 20)[::zoom, ::zoom], (64, 1, 1))
        places, moved = map(np.asarray, step(KEY, (PLACES, masks)))
        assert np.isin(moved, masks).all() and (moved != masks).any()
        own = np.stack(np.divmod(moved // 7, 20), 1) + (zoom - 1) / 2
        centres = places.reshape(64, 2, 12 // zoom, zoom, 20 // zoom, zoom).mean((3, 5))
        assert np.abs(own - centres).max() <= zoom / 2 + 1e-3 + 0.3 * (zoom > 1)
    assert_close(*step(KEY, (PLACES, PLACES)))
    assert (step(KEY, (PLACES, depths := PLACES[:, 1, ::2, ::2]))[1] != depths).any()
    assert (step(KEY, (PLACES, corners := normal(64, 4, 2)))[1] == corners).all()


@pytest.mark.slow
def test_color_follows_its_formulas_and_never_wraps():
    x, off = PHOTOS.astype("f"), {"brightness": 0, "contrast": 0, "saturation": 0}
    for name, centre in {
        "brightness": 0,
        "contrast": x.mean((1, 2, 3), keepdims=True),
        "saturation": x.mean(1, keepdims=True),
    }.items():
        y = np.asarray(A.color(**off | {name: 0.5})(KEY, x)) - centre
        factors = (y * (x - centre)).sum((1, 2, 3), keepdims=True) / np.square(x - centre).sum((1, 2, 3), keepdims=True)
        assert_close(y, factors * (x - centre))
        assert 0.5 < factors.min() < 0.8 and 1.2 < factors.max() < 1.5
    y = np.asarray(A.color(**off, hue=0.5)(KEY, x))
    assert_close([y.mean(1), y.std(1)], [x.mean(1), x.std(1)])
    assert np.abs(y - x).mean() > 20
    assert np.abs(A.color(1)(KEY, PHOTOS) - A.color(1)(KEY, x).clip(0, 255)).max() <= 0.501


def test_erase_fills_one_rectangle_of_some_images():
    x = normal(64, 2, 24, 24)
    y = np.asarray(A.erase(0.5, area=(0.2, 0.3))(KEY, x))
    filled = (y != x)[:, 0]
    assert_close(y, np.where(filled[:, None], x.mean((2, 3), keepdims=True), x))
    assert (filled == filled.any(1, keepdims=True) & filled.any(2, keepdims=True)).all()
    shares = filled.mean((1, 2))
    assert 20 < (shares > 0).sum() < 44 and 0.17 < shares[shares > 0].min() < shares.max() < 0.34


@pytest.mark.slow
@pytest.mark.parametrize("make", [A.mixup, A.cutmix])
def test_mixed_labels_are_the_shares_of_the_images(make):
    flat = np.broadcast_to(np.eye(16, dtype="f")[:, :, None, None], (16, 16, 12, 20))
    images, targets = map(np.asarray, make(1.0, num_classes=16)(KEY, (flat, np.arange(16))))
    assert_close([targets, targets.sum(1)], [images.mean((2, 3)), np.ones(16)])
    assert targets.diagonal().min() > 0.45 and ((targets > 0).sum(1) == 2).mean() > 0.8
    images, masks = make(1.0, num_classes=16)(KEY, (flat, flat.argmax(1)))
    assert_close(masks, images if make is A.mixup else images.argmax(1))


def test_mistakes_are_one_line():
    for call, message in [
        (lambda: A.mixup()(KEY, (PHOTOS, np.arange(16))), "pass num_classes="),
        (lambda: A.flip()(PHOTOS, KEY), "one random key and then a batch"),
        (lambda: A.flip()(KEY, (PHOTOS, np.arange(3))), "differ in their batch"),
        (lambda: A.flip()(KEY, (PHOTOS, PHOTOS.transpose(0, 2, 3, 1))), "look channels-last"),
        (lambda: A.chain(A.flip), r"call it: flip\(\)"),
        (lambda: A.chain(lambda key, batch: batch[0])(KEY, PHOTOS), "takes and gives a pair"),
        (lambda: A.resized_crop((0.9, 0.5)), "the most area must be between 0.9 and 1"),
        (lambda: fit(augment="photos"), r"such as timl.augment.photos\(\)"),
        (lambda: fit(augment=lambda key, batch: (batch[0][:2], batch[1][:2])), "keep the batch's 6 examples"),
    ]:
        with refuses(message):
            call()


NET, DATA = timl.Net((3, 12, 20), [L.Dense(3)]), Dataset(PHOTOS[:14], np.arange(14) % 3)
SGD, STILL = optax.sgd(1e-3), optax.sgd(0.0)


def fit(net=NET, data=DATA, **options):
    return timl.fit(net, data, **{"epochs": 2, "batch_size": 6, "optimizer": SGD, "progress": False} | options)


def noisy(key, batch):
    images, labels = batch
    return images + 30 * jax.random.normal(key, images.shape), labels


@pytest.mark.slow
@pytest.mark.parametrize("step", [A.photos(), A.chain(noisy, A.mixup(1.0))], ids=["per image", "across the batch"])
def test_training_is_the_same_on_four_devices_and_after_a_resume(step, tmp_path):
    model, history = fit(augment=step, validation=DATA)
    assert_close(fit(augment=step, device_id=[f"cpu:{each}" for each in range(4)])[0], model)
    assert model.task == "classification" and abs(history.loss[0] - fit()[1].loss[0]) > 1e-3
    assert history.validation_loss[-1] == pytest.approx(model.evaluate(DATA).loss)
    options = {"checkpoint": tmp_path / "run", "resume": True}
    fit(augment=step, callback=lambda model, history: True, **options)
    for other in (None, A.chain(step, A.flip(0.1))):
        with refuses("the augmentation changed"):
            fit(augment=other, **options)
    chex.assert_trees_all_equal(fit(augment=step, **options)[0], model)


@pytest.mark.slow
def test_mixed_labels_keep_their_class_weights_and_stay_ignored():
    options = {"class_weight": [1, 3, 0.5], "ignore_label": 9, "augment": A.mixup(5.0)}
    params, labels = {"dense1": {"weight": normal(3, 4), "bias": np.zeros(3, "f")}}, np.array([0, 1, 2, 9])
    step = timl.make_train_step(timl.Net((4, 1, 1), [L.Dense(3)]), STILL, **options)
    # Each image is its label, one-hot, so the mixed images show the mixed labels.
    images, state = np.eye(4, dtype="f")[:, :, None, None], timl.TrainState.create(params, {}, STILL, KEY)
    key = jax.random.fold_in(jax.random.fold_in(KEY, 0), 2)
    mixed = np.asarray(A.mixup(5.0)(key, images))[:, :, 0, 0]
    shares = mixed[:, :3] * [1, 3, 0.5]
    expected = -(shares * np.log(reference.softmax(mixed @ params["dense1"]["weight"].T))).sum() / shares.sum()
    assert jax.jit(step)(state, images, labels)[1].loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_masks_follow_in_training():
    masks = (PHOTOS[:, 0] > 127).astype(np.uint8)
    net, weight = timl.Net((3, 12, 20), [L.Conv(2, 1, bias=False)]), np.float32([[-1, 0, 0], [1, 0, 0]])
    exact = timl.Model(net, {"conv1": {"weight": weight[..., None, None]}}, {}, Transform(mean=127.5))
    step = A.chain(A.flip(), A.shift(3), A.cutmix())
    assert fit(exact, Dataset(PHOTOS, masks), augment=step, optimizer=STILL)[1].accuracy == [1, 1]

"""A model knows the range and the depth of its input."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from tests.helpers import assert_close, normal, refuses, write_folder
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform

NET = timl.Net((1, 8, 8), [L.Dense(2)])
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 1, 8, 8), np.uint8)
FORMS = {
    "bytes": PIXELS,
    "floats": PIXELS.astype("f"),
    "unit": PIXELS / 255,
    "standardised": (PIXELS - 120.0) / 60,
    "twelve bits": PIXELS * np.uint16(16),
}
NAMES = ["a", "b"]


def labelled(images):
    return Dataset(images, np.arange(len(images)) % 2, NAMES)


def fit(start, data, **options):
    return timl.fit(start, data, epochs=1, progress=False, **options)[0]


def files(folder, images):
    return sorted(write_folder(folder, labelled(images)).rglob("*.png"), key=lambda path: path.name)


@pytest.mark.parametrize("trained", FORMS)
def test_plainly_other_input_is_refused_after_saving_too(tmp_path, trained):
    timl.save(tmp_path / "a.timl", fit(NET, labelled(FORMS[trained])))
    model, paths = timl.load(tmp_path / "a.timl"), files(tmp_path, PIXELS)
    expected = model.predict(FORMS[trained])
    for given, images in FORMS.items():
        if {given, trained} == {"bytes", "floats"}:
            assert_close(model.predict(images), expected)
        elif given != trained and (trained, given) != ("twelve bits", "floats"):  # those could be dark images
            with refuses("the model takes .* but these pixels are in"):
                model.evaluate(labelled(images))
    if trained in ("standardised", "twelve bits"):
        with refuses("40 images cannot be read: .*0000.png: the model takes values like those of its training"):
            model.predict(paths)
    else:
        assert_close(model.predict(paths), expected)


@pytest.mark.parametrize("form", ["floats", "unit", "standardised"])
def test_noisy_dark_and_blank_input_is_taken(tmp_path, form):
    images, model = FORMS[form], fit(NET, labelled(FORMS[form]))
    noisy = images + np.random.default_rng(1).normal(0, np.ptp(images) / 5, images.shape)
    for given in (noisy, images / 8, images * 0, images[:1, :, ::-1]):
        assert np.isfinite(model.predict(given)).all()
    assert form == "standardised" or np.isfinite(model.predict(files(tmp_path, PIXELS // 200))).all()


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (PIXELS, PIXELS / 250),
        (PIXELS, PIXELS / 58),
        (PIXELS, PIXELS // 2 - 50.0),
        (PIXELS / 255, (PIXELS // 2 + 90) / 127.5 - 1),
        (FORMS["standardised"], (PIXELS // 2 + 60) / 255),
        (PIXELS - 120.0, PIXELS.astype(int)),
        ((PIXELS // 3 * 2 + 85) / 127.5 - 1, PIXELS),
    ],
)
def test_other_common_scalings_are_told_apart(trained, given):
    model = fit(NET, labelled(trained))
    assert np.isfinite([model.predict(image) for image in trained]).all()
    with refuses("the model takes"):
        model.predict(given)


@pytest.mark.parametrize("images", [PIXELS / 255 + normal(*PIXELS.shape) / 15 - 0.05, PIXELS // 86 - 1.0])
def test_a_model_takes_the_dim_parts_of_its_own_training_images(images):
    dim = np.minimum(images, 0.5) if np.ptp(images) < 2 else np.maximum(images, 0)
    assert np.isfinite(fit(NET, labelled(images)).predict(dim)).all()


def test_a_normalised_loader_is_refused_by_a_model_that_normalises():
    model, data = fit(NET, labelled(PIXELS)), labelled(FORMS["standardised"])
    with refuses("look normalised, which the model does itself"):
        fit(model, [(data.images, data.labels)])
    assert fit(model, data, transform=Transform(mean=0, scale=1)).transform.pixel_max is None


def test_faint_sixteen_bit_differences_reach_predict(cli, tmp_path):
    images = (2000 + 20 * labelled(PIXELS).labels[:, None, None, None] + PIXELS // 64).astype(np.uint16)
    paths = files(tmp_path / "set", images)
    (tmp_path / "net.json").write_text(NET.to_json())
    options = "--out", tmp_path / "a.timl", "--learning-rate", 0.03
    assert cli("train", tmp_path / "set", "--net", tmp_path / "net.json", *options)["accuracy"] == 1
    assert cli("eval", tmp_path / "a.timl", tmp_path / "set")["count"] == 8
    model = timl.load(tmp_path / "a.timl")
    assert_close(model.predict(paths), model.predict(images))


def test_a_model_of_eight_bits_reads_sixteen_and_is_fine_tuned_on_all_twelve(tmp_path):
    model = fit(NET, labelled(PIXELS))
    assert_close(model.predict(files(tmp_path / "wide", PIXELS * np.uint16(257))), model.predict(PIXELS))
    twelve = np.random.default_rng(1).integers(0, 4096, PIXELS.shape, np.uint16)
    tuned = fit(model, labelled(twelve), learning_rate=0)
    assert_close(tuned.predict(files(tmp_path / "twelve", twelve)), model.predict(twelve * (255 / 4095)))


def test_float_files_keep_their_values(tmp_path):
    for row, image in enumerate(images := FORMS["standardised"].astype("f")):
        (tmp_path / NAMES[row % 2]).mkdir(exist_ok=True)
        Image.fromarray(image[0]).save(tmp_path / NAMES[row % 2] / f"{row:02}.tif")
    model = fit(NET, timl.data.load(tmp_path).train)
    assert_close(model.predict(tmp_path / "b" / "01.tif"), model.predict(images[1]))
    with refuses("01.tif has float"):
        dataclasses.replace(model, transform=Transform(pixel_max=255)).predict(tmp_path / "b" / "01.tif")

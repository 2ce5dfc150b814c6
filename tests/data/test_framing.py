import numpy as np
import pytest
from PIL import Image, ImageOps

import timl_jax as timl
from tests.helpers import refuses
from timl_jax import layers as L
from timl_jax.data import Transform

SIZES = [(50, 70), (91, 33), (17, 12), (24, 24), (300, 301)]


def picture(size):
    """Give noise in mid greys. Past black or white, a result depends on which axis Pillow resizes first."""
    return Image.fromarray(np.random.default_rng(0).integers(48, 208, (*size, 3), np.uint8))


def channels_first(image):
    return np.moveaxis(np.asarray(image), -1, 0)


def seen_by_the_net(images, **framing):
    net = timl.Net((3, 20, 20), [L.Linear()])
    return timl.Model(net, {}, {}, Transform(resize=True, **framing), task="features").predict(images)


@pytest.mark.parametrize("size", SIZES)
def test_a_plain_size_takes_the_whole_of_the_shorter_side(tmp_path, size):
    picture(size).save(path := tmp_path / "a.png")
    expected = ImageOps.fit(picture(size), (30, 20), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(timl.data.read_image(path, size=(20, 30)), channels_first(expected))


@pytest.mark.parametrize("size", SIZES)
def test_a_crop_fraction_scales_the_shorter_side_and_cuts_the_centre_as_torchvision(tmp_path, size):
    picture(size).save(path := tmp_path / "a.png")
    height, width = (int(22 * side / min(size)) for side in size)
    top, left = round((height - 20) / 2), round((width - 20) / 2)
    expected = channels_first(picture(size).resize((width, height), Image.Resampling.BICUBIC))
    found = seen_by_the_net(path, crop_fraction=0.875, interpolation="bicubic")
    np.testing.assert_allclose(found, expected[:, top : top + 20, left : left + 20], rtol=0, atol=1)


@pytest.mark.parametrize("framing", [{}, {"crop_fraction": 0.875, "interpolation": "bicubic"}])
@pytest.mark.parametrize("size", [*SIZES, (20, 20)])
def test_a_file_and_its_array_give_the_same_pixels_to_rounding(tmp_path, size, framing):
    picture(size).save(path := tmp_path / "a.png")
    of_file, of_array = (seen_by_the_net(each, **framing) for each in (path, channels_first(picture(size))))
    np.testing.assert_allclose(of_array, of_file, rtol=0, atol=1)


@pytest.mark.parametrize("option", [{"crop_fraction": 0}, {"crop_fraction": 1.2}, {"interpolation": "nearest"}])
def test_a_wrong_framing_is_named(option):
    with refuses(next(iter(option))):
        Transform(**option)

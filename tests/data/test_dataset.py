import dataclasses
import functools
import gc
import hashlib
import http.server
import threading
import warnings

import jax
import numpy as np
import pytest

import timl_jax as timl
from tests.helpers import assert_close, idx_bytes, refuses
from timl_jax.data import Dataset, Transform, _named

KEY = jax.random.key(0)
IMAGES = np.arange(2 * 3 * 5 * 6, dtype=np.uint8).reshape(2, 3, 5, 6)


def test_split_is_seeded_stratified_and_loses_nothing(tmp_path):
    labels = np.repeat([0, 1, 2], [50, 10, 1])
    np.save(tmp_path / "images.npy", np.arange(61.0).reshape(61, 1, 1, 1))
    data = Dataset(np.load(tmp_path / "images.npy", mmap_mode="r"), labels)
    rest, held = data.split(0.2, seed=1)
    assert np.bincount(held.labels, minlength=3).tolist() == [10, 2, 0] and not isinstance(rest.images, np.ndarray)
    assert sorted(np.concatenate([rest.images, held.images]).ravel()) == list(range(61))
    assert labels[rest[3:].images[:, 0, 0, 0].astype(int)].tolist() == rest.labels[3:].tolist()
    assert [np.array_equal(held.images, data.split(seed=seed)[1].images) for seed in (1, 2)] == [True, False]


def test_exact_copies_stay_on_one_side_of_a_split():
    numbers = np.r_[:50, :50, :10]
    rest, held = Dataset(numbers.reshape(-1, 1, 1, 1), numbers % 2).split(0.2)
    assert not np.isin(held.images, rest.images).any()
    assert (len(np.unique(held.images)), len(rest) + len(held)) == (10, 110)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES, [0]), "2 images, but labels"),
        ((IMAGES[0, 0], [0] * 5), "images must be"),
        ((IMAGES, ["a", "b"]), "labels must be numbers"),
        ((IMAGES, [0, 2], ["a", "b"]), "but one is 2"),
        ((IMAGES, [0, 1], ["a", "a"]), "distinct names"),
        (([IMAGES[0], IMAGES[0, :2]], [0, 1]), "one shape"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with refuses(message):
        Dataset(*arguments)


def test_the_mean_is_taken_at_the_source_pixel_after_the_channel_order():
    mean, scale = np.random.default_rng(0).uniform(0, 255, (3, 5, 6)), np.float32([1, 2, 3])
    transform = Transform(mean=mean, scale=scale, bgr=True, crop_size=(2, 3), mirror="always")
    expected = (IMAGES[:, ::-1] - mean) * scale[:, None, None]
    for run in (transform, jax.jit(transform), jax.vmap(transform)):
        assert_close(run(IMAGES), expected[..., 1:3, 1:4][..., ::-1])
    assert_close(dataclasses.replace(transform, crop=(3, 0), mirror="never")(IMAGES), expected[..., 3:, :3])


def test_random_choices_are_per_image_and_targets_follow():
    images = np.repeat(IMAGES[:1], 400, 0)
    transform = Transform(crop="random", padding=1, mirror="random")
    found, targets = transform.with_targets(images, images[:, 0], key=KEY)
    np.testing.assert_array_equal(targets, found[:, 0])
    padded = np.pad(IMAGES[0].astype("f"), ((0, 0), (1, 1), (1, 1)), "reflect")
    possible = {
        padded[:, top : top + 5, left : left + 6][..., ::step].tobytes()
        for top, left in np.ndindex(3, 3)
        for step in (1, -1)
    }
    assert {image.tobytes() for image in np.asarray(found)} == possible
    np.testing.assert_array_equal(transform.for_testing()(IMAGES), IMAGES)
    with refuses("needs key="):
        transform(IMAGES)


def test_another_size_is_refused_unless_resizing():
    flat = np.full((1, 3, 5, 6), 7, np.uint8)
    assert_close(Transform(size=9, resize=True)(flat), np.full((1, 3, 9, 9), 7))
    for options, message in [
        ({"size": 9}, "resize=True"),
        ({"crop_size": 6}, "does not fit"),
        ({"mean": [1, 2]}, "does not fit"),
    ]:
        with refuses(message):
            Transform(**options)(flat)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve a small "mnist" on loopback, and give its folder."""
    (served := tmp_path / "served").mkdir()
    sums = {}
    for name in _named.DOWNLOADS["mnist"].files:
        (served / name).write_bytes(content := idx_bytes(IMAGES[:, 0] if "images" in name else np.uint8([3, 4])))
        sums[name] = hashlib.md5(content).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = dataclasses.replace(
            _named.DOWNLOADS["mnist"], url=f"http://127.0.0.1:{server.server_port}/", files=sums
        )
        monkeypatch.setitem(_named.DOWNLOADS, "mnist", local)
        monkeypatch.setenv("TIML_DATA_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        server.shutdown()
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()  # pooch leaves the response of a failed download open


def test_a_named_set_is_downloaded_once(mirror):
    assert timl.data.load("mnist").train.labels.tolist() == [3, 4]
    for file in mirror.iterdir():
        file.unlink()
    assert timl.data.load("mnist").test.class_names[3] == "3"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda file: file.write_bytes(b"other"), "checksum"), (lambda file: file.unlink(), "HTTPError")],
)
def test_a_failed_download_leaves_nothing_and_says_which_files_go_where(mirror, tmp_path, damage, cause):
    damage(mirror / "train-images-idx3-ubyte.gz")
    with refuses(f"{cause}.*get train-images-idx3-ubyte.gz, .* put them in .*cache.mnist", OSError):
        timl.data.load("mnist", progress=False)
    assert not list((tmp_path / "cache" / "mnist").iterdir())

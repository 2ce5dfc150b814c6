import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from tests.helpers import refuses
from timl_jax.data import read_image

ROWS, COLS = np.mgrid[:24, :32]
PICTURE = np.stack([ROWS * 10, COLS * 8, 255 - ROWS * 4 - COLS * 4]).astype(np.uint8)


def save(path, pixels=PICTURE, mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.transpose(1, 2, 0)).convert(mode).save(path, **options)
    return path


def difference(a, b):
    assert a.shape == b.shape and a.dtype == np.uint8
    return np.abs(a.astype(int) - b).max()


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.png", "RGB", {}, 0),
        ("a.png", "RGBA", {}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("a.jpg", "RGB", {"quality": 98, "subsampling": 0, "progressive": True}, 4),
        ("a.jpg", "CMYK", {"quality": 98}, 4),
    ],
)
def test_colour_formats(tmp_path, name, mode, options, tolerance):
    assert difference(read_image(save(tmp_path / name, mode=mode, **options)), PICTURE) <= tolerance


def test_grey_palette_alpha_and_sixteen_bits(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(np.uint16([[0, 257, 32896, 65535]])).save(path)
    assert read_image(path).tolist() == [[[0, 1, 128, 255]]]
    assert read_image(path, channels=3).tolist() == [[[0, 1, 128, 255]]] * 3
    palette = Image.frombytes("P", (2, 1), bytes([1, 0]))
    palette.putpalette([9, 8, 7, 200, 100, 50])
    palette.save(path)
    assert read_image(path).tolist() == [[[200, 9]], [[100, 8]], [[50, 7]]]
    Image.frombytes("LA", (2, 1), bytes([0, 0, 0, 255])).save(path)
    assert read_image(path).tolist() == [[[255, 0]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(tmp_path, orientation):
    across = PICTURE.swapaxes(1, 2)
    stored = [
        PICTURE,
        PICTURE[..., ::-1],
        PICTURE[:, ::-1, ::-1],
        PICTURE[:, ::-1],
        across,
        across[:, ::-1],
        across[:, ::-1, ::-1],
        across[..., ::-1],
    ]
    (exif := Image.Exif())[0x0112] = orientation
    path = save(tmp_path / "a.jpg", stored[orientation - 1], exif=exif, quality=98, subsampling=0)
    assert difference(read_image(path, size=(24, 32), resize=False), PICTURE) <= 4
    assert difference(read_image(path, size=(6, 4)), read_image(save(tmp_path / "b.png"), size=(6, 4))) <= 12


def test_resizing_covers_and_cuts_the_centre(tmp_path):
    path = save(tmp_path / "a.png")
    assert difference(read_image(path, size=24), PICTURE[..., 4:28]) == 0
    halved = PICTURE[..., 4:28].reshape(3, 12, 2, 12, 2).mean((2, 4))
    assert difference(read_image(path, size=12), halved) <= 3
    with refuses("a.png is 24x32, not 12"):
        read_image(path, size=12, resize=False)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
def test_a_truncated_image_is_refused_by_name(tmp_path, name, kept):
    path = save(tmp_path / "class" / name, np.random.default_rng(0).integers(0, 256, (3, 64, 64), np.uint8))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    for read in (lambda: read_image(path), lambda: timl.data.load(tmp_path, size=8)):
        with refuses(f"{name} is truncated", OSError):
            read()


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    content = bytearray(save(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 60000, 60000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with refuses("a.png .*exceeds limit"):
        read_image(tmp_path / "a.png")


def test_litter_changes_nothing(tmp_path):
    names = ["b c/1.JPG", "b c/deeper/2.jpeg", "a/ä.png", unicodedata.normalize("NFD", "été/1.png")]
    for name in [*names, ".ipynb_checkpoints/1.png", "a/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png"]:
        save(tmp_path / "unzipped" / name)
    for name in ["a/._1.png", "a/.DS_Store", "a/Thumbs.db", "README.txt"]:
        (tmp_path / "unzipped" / name).write_bytes(b"litter")
    for root in (tmp_path, tmp_path / "unzipped"):
        train, validation, test = timl.data.load(root)
        assert (train.class_names, train.labels.tolist(), validation, test) == (
            ("a", "b c", "été"),
            [0, 1, 1, 2],
            None,
            None,
        )
    assert timl.data.list_images(tmp_path / "unzipped" / "a") == [tmp_path / "unzipped" / "a" / "ä.png"]


def test_splits_share_one_class_list_and_a_class_may_be_called_train(tmp_path):
    for name in ["Train/bus/1.png", "Train/train/1.png", "val/train/1.png", "test/bus/1.png"]:
        save(tmp_path / name)
    splits = timl.data.load(tmp_path)
    assert [(each.class_names, each.labels.tolist()) for each in splits] == [
        (("bus", "train"), labels) for labels in ([0, 1], [1], [0])
    ]
    assert timl.data.load(tmp_path / "Train").train.class_names == ("bus", "train")
    with refuses("no class folders"):
        timl.data.load(tmp_path / "val" / "train")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/seg_test/b", "seg_pred/seg_pred"],
            [[0, 1], None, [1]],
        ),
        (["training_set/a", "training_set/b", "test_set/a", "single_prediction"], [[0, 1], None, [0]]),
        (["train/a", "train/b", "test"], [[0, 1], None, None]),
        (["bus", "train/steam", "train/diesel"], [[0, 1, 1], None, None]),
        (["train/a", "dev/a"], "cannot tell the splits"),
        (["train/a", "val/a", "valid/a"], "cannot tell the splits"),
        (["train", "test"], "no class folders"),
    ],
)
def test_split_folders_under_other_names(tmp_path, names, expected):
    for name in names:
        save(tmp_path / name / "1.png")
    if isinstance(expected, str):
        with refuses(expected):
            timl.data.load(tmp_path)
    else:
        assert [each and each.labels.tolist() for each in timl.data.load(tmp_path)] == expected


def test_mixed_sizes_and_channels(tmp_path):
    save(tmp_path / "a/1.png", mode="L")
    assert timl.data.load(tmp_path).train.image_shape == (1, 24, 32)
    save(tmp_path / "b/1.png", PICTURE[:, :, :24])
    assert timl.data.load(tmp_path).train.image_shape == (3, 24, 24)
    assert timl.data.load(tmp_path, size=(5, 7), channels=1).train.image_shape == (1, 5, 7)


def test_the_cache_clears_what_a_killed_process_left_but_not_work_in_progress(tmp_path):
    save(tmp_path / "images/a/1.png")
    timl.data.load(tmp_path / "images", cache=(cache := tmp_path / "cache"))
    (file,) = cache.iterdir()
    old, new = (cache / f".{file.name}.{letter * 8}.partial" for letter in "ab")
    for folder in (old, new):
        folder.mkdir()
    os.utime(old, (0, 0))
    timl.data.load(tmp_path / "images", cache=cache)
    assert set(cache.iterdir()) == {file, new}


def test_the_cache_is_memory_mapped_and_notices_changes(tmp_path):
    root, cache = tmp_path / "images", tmp_path / "cache"
    path = save(root / "a/1.png")

    def load():
        images = timl.data.load(root, cache=cache).train.images
        (file,) = cache.iterdir()
        assert isinstance(images, np.memmap)
        return np.array(images), file.stat().st_mtime_ns

    (images, written), (_, again) = load(), load()
    assert difference(images[0], PICTURE) == 0 and written == again
    save(path, PICTURE[::-1])
    assert difference(load()[0][0], PICTURE[::-1]) == 0
    save(root / "a/2.png")
    assert len(load()[0]) == 2


def test_published_jpegs(reference_data):
    root = reference_data / "jpeg"
    pairs = [(path, path.with_suffix(".png"), 3) for path in (root / "reftest").glob("*.jpg")]
    turbo = root / "libjpeg_turbo"
    pairs += [
        (turbo / f"{name}.jpg", turbo / "testorig.ppm", limit)
        for name, limit in [("testorig", 3), ("testimgint", 17), ("testimgari", 17)]
    ]
    assert len(pairs) > 12
    for path, expected, limit in pairs:
        assert difference(read_image(path, channels=3), read_image(expected, channels=3)) <= limit, path
    with refuses("monkey12.jpg"):
        read_image(turbo / "monkey12.jpg")
    upright = [read_image(root / "exif" / f"Landscape_{number}.jpg").astype(int) for number in range(1, 9)]
    assert all(each.shape == (3, 450, 600) and np.abs(each - upright[0]).mean() < 16 for each in upright)

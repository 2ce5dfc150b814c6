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
    assert read_image(path).tolist() == [[[0, 257, 32896, 65535]]]
    assert read_image(path, channels=3, depth=8).tolist() == [[[0, 1, 128, 255]]] * 3
    palette = Image.frombytes("P", (2, 1), bytes([1, 0]))
    palette.putpalette([9, 8, 7, 200, 100, 50])
    palette.save(path)
    assert read_image(path).tolist() == [[[200, 9]], [[100, 8]], [[50, 7]]]
    Image.frombytes("LA", (2, 1), bytes([0, 0, 0, 255])).save(path)
    assert read_image(path).tolist() == [[[255, 0]]]


def as_stored(picture, orientation):
    """Give the pixels that a camera stores for an upright picture, under each EXIF orientation."""
    across = picture.swapaxes(1, 2)
    return [
        *(picture, picture[..., ::-1], picture[:, ::-1, ::-1], picture[:, ::-1]),
        *(across, across[:, ::-1], across[:, ::-1, ::-1], across[..., ::-1]),
    ][orientation - 1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    path = save(tmp_path / "a.jpg", as_stored(PICTURE, orientation), exif=exif, quality=98, subsampling=0)
    assert difference(read_image(path, size=(24, 32), resize=False), PICTURE) <= 4
    assert difference(read_image(path, size=(6, 4)), read_image(save(tmp_path / "b.png"), size=(6, 4))) <= 12


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.tif", "RGB", {}),
        ("a.tif", "L", {}),
        ("a.tif", "I;16", {}),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}),
        ("a.png", "I;16", {}),
        ("a.webp", "RGB", {"lossless": True}),
    ],
)
def test_other_formats_are_turned_once(tmp_path, orientation, name, mode, options):
    picture = PICTURE if mode == "RGB" else PICTURE[:1] + PICTURE[1:2] // 16
    stored = as_stored(picture, orientation).transpose(1, 2, 0).squeeze().astype("u2" if mode == "I;16" else "u1")
    (exif := Image.Exif())[0x0112] = orientation
    (tmp_path / "class").mkdir()
    Image.fromarray(stored).save(path := tmp_path / "class" / name, exif=exif, **options)
    np.testing.assert_array_equal(read_image(path, size=(24, 32), resize=False), picture)
    np.testing.assert_array_equal(timl.data.load(tmp_path).train.images[0], picture)


def exif_block(*entries):
    """Encode (tag, type, count, four bytes) entries."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


SIDEWAYS = (0x0112, 3, 1, b"\6")


@pytest.mark.filterwarnings("ignore:.*(EXIF|Metadata|Truncated File Read).*")
@pytest.mark.parametrize(
    ("exif", "orientation"),
    [
        (exif_block(SIDEWAYS, (0x011A, 2, 3, b"72")), 6),
        (exif_block((0x010F, 4, 1, b"\1"), SIDEWAYS, (0x8769, 2, 2, b"x")), 6),
        (exif_block((0x0112, 4, 1, b"\6")), 6),
        (exif_block((0x0112, 1, 1, b"\6")), 6),
        (exif_block(SIDEWAYS, (0x011A, 2, 2, b"7"), (0x0128, 3, 1, b"\2")), 6),
        (exif_block((0x0112, 2, 3, b"up")), 1),
        (exif_block((0x0112, 3, 1, b"\x63")), 1),
        (b"Exif\0\0", 1),
        (b"Exif\0\0" + bytes(40), 1),
        (b"Exif\0\0II*\0\xff\xff", 1),
    ],
)
def test_odd_exif_data_spoils_no_image(tmp_path, exif, orientation):
    path = save(tmp_path / "a.jpg", as_stored(PICTURE, orientation), exif=exif, quality=98, subsampling=0)
    assert difference(read_image(path), PICTURE) <= 4


def write_deep(path, samples, tags=None):
    """Encode (channels, height, width) 16-bit samples by hand, since Pillow writes no such colour."""
    channels, height, width = samples.shape
    if path.suffix == ".png":

        def chunk(content):
            return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples.transpose(1, 2, 0))
        header = b"IHDR" + struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][channels - 1])
        content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"]))
    elif path.suffix == ".ppm":
        content = (
            f"P{5 + channels // 3} {width} {height} 65535\n".encode()
            + samples.transpose(1, 2, 0).astype(">u2").tobytes()
        )
    else:
        pixels, zipped = samples.transpose(1, 2, 0).astype("<u2").tobytes(), path.suffix == ".tiff"
        pixels = zlib.compress(pixels) if zipped else pixels
        usual = {256: width, 257: height, 258: 16, 259: 8 if zipped else 1, 262: min(channels, 2), 273: 146}
        tags = usual | {277: channels, 278: height, 279: len(pixels), 284: 1, 339: 1} | (tags or {})
        table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
        content = b"II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4) + pixels
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.tiff", "a.ppm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_in_sixteen_lose_nothing(tmp_path, name, channels):
    samples = np.random.default_rng(0).integers(0, 4096, (channels, 6, 8), np.uint16)
    path = write_deep(tmp_path / name, samples)
    np.testing.assert_array_equal(read_image(path), samples, strict=True)
    np.testing.assert_array_equal(read_image(path, size=6), samples[..., 1:7], strict=True)
    luma = np.tensordot([0.299, 0.587, 0.114] if channels == 3 else [1], samples, 1)
    assert np.abs(read_image(path, channels=1) - luma).max() <= 0.501
    assert np.abs(read_image(path, depth=8) - samples / 257).max() <= 1


@pytest.mark.parametrize(("channels", "tags"), [(1, {262: 0}), (3, {284: 2}), (1, {258: 8, 339: 2}), (1, {258: 32})])
@pytest.mark.parametrize("depth", [None, 8])
def test_a_tiff_that_would_be_misread_is_refused(tmp_path, channels, tags, depth):
    with refuses("a.tif has "):
        read_image(write_deep(tmp_path / "a.tif", np.ones((channels, 2, 2)), tags), depth=depth)


def test_compressed_big_endian_floats_keep_their_values(tmp_path):
    pixels = zlib.compress(np.array([1.5, -700], ">f4").tobytes())
    tags = {256: 2, 257: 1, 258: 32, 259: 8, 262: 1, 273: 122, 278: 1, 279: len(pixels), 339: 3}
    table = b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"MM\0*" + struct.pack(">IH", 8, len(tags)) + table + bytes(4) + pixels)
    assert read_image(tmp_path / "a.tif").tolist() == [[[1.5, -700]]]


@pytest.mark.parametrize("channels", [2, 4])
def test_deep_transparent_pixels_lie_on_white(tmp_path, channels):
    samples = np.uint16([[[1000, 1000]]] * (channels - 1) + [[[65535, 0]]])
    assert read_image(write_deep(tmp_path / "a.png", samples)).tolist() == [[[1000, 65535]]] * (channels - 1)


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_folder_has_the_depth_of_its_deepest_file(tmp_path, cache):
    save(tmp_path / "set/a/1.png")
    write_deep(tmp_path / "set/a/2.png", deep := PICTURE * np.uint16(16))
    images = timl.data.load(tmp_path / "set", cache=cache and tmp_path / cache).train.images
    np.testing.assert_array_equal(images, [PICTURE * np.uint16(257), deep])
    Image.fromarray(floats := np.float32(ROWS / 7 - 1)).save(tmp_path / "set/a/3.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "set/a/3.tif"), floats[None], strict=True)
    with refuses("3.tif has floats and .* has pixels"):
        timl.data.load(tmp_path / "set")


@pytest.mark.parametrize("size", [None, 8])
def test_every_broken_file_is_named_at_once(tmp_path, size):
    good = save(tmp_path / "a/good.png")
    (tmp_path / "a/cut.png").write_bytes(good.read_bytes()[:60])
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "a/pipe.png")
    with refuses(
        "4 images cannot be read: .*cut.png.*empty.jpg.*link.png.*pipe.png: it is a device or a pipe", OSError
    ):
        timl.data.load(tmp_path, size=size)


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
        assert difference(read_image(path, channels=3), read_image(expected, channels=3, depth=8)) <= limit, path
    with refuses("monkey12.jpg"):
        read_image(turbo / "monkey12.jpg")
    upright = [read_image(root / "exif" / f"Landscape_{number}.jpg").astype(int) for number in range(1, 9)]
    assert all(each.shape == (3, 450, 600) and np.abs(each - upright[0]).mean() < 16 for each in upright)

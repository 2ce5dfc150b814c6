import numpy as np
import pytest
from PIL import Image, ImageFilter

import timl_jax as timl
from tests.helpers import refuses
from timl_jax.data._masks import as_picture

LABELS = np.random.default_rng(0).integers(0, 3, (4, 2, 3), np.uint8).repeat(32, 1).repeat(32, 2)
LABELS[:, 0, :3] = range(3)
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def paletted(labels, colours=COLOURS):
    image = Image.fromarray(labels)
    image.putpalette(np.resize(colours, 768).tobytes())
    return image


def repacked(labels):
    order = np.random.default_rng(int(labels.sum())).permutation(3).astype(np.uint8)
    return paletted(order[labels], COLOURS[np.argsort(order)])


def write(root, as_mask=Image.fromarray, images="images/{}.png", masks="masks/{}.png", labels=LABELS):
    for row, own in enumerate(labels):
        for name, image in ((images, Image.fromarray(own % 5 * 50)), (masks, as_mask(own))):
            (path := root / name.format(row)).parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    return root


@pytest.mark.parametrize(
    ("as_mask", "names"),
    [
        (Image.fromarray, "0 1 2"),
        (paletted, "0 1 2"),
        (lambda labels: Image.fromarray(labels.astype(np.uint16)), "0 1 2"),
        (lambda labels: Image.fromarray(labels).convert("RGBA"), "0 1 2"),
        (lambda labels: Image.fromarray(labels[1::2, 1::2]).resize((192, 128), 0), "0 1 2"),
        (lambda labels: Image.fromarray(np.uint8([0, 128, 255])[labels]), "0 128 255"),
        (lambda labels: Image.fromarray(COLOURS[labels]), "#000000 #008000 #800000"),
        (lambda labels: Image.fromarray(labels * 20), "0 20 40"),
        (repacked, "#000000 #008000 #800000"),
    ],
)
def test_every_form_of_mask_gives_the_same_labels(tmp_path, as_mask, names):
    data = timl.data.load(write(tmp_path, as_mask)).train
    assert (data.task, data.class_names, data.ignore_label) == ("segmentation", tuple(names.split()), None)
    assert np.array_equal(data.labels[:, 1:], LABELS[:, 1:]) and np.array_equal(data.images[:, 0], LABELS * 50)
    again = timl.data.load(write(tmp_path / "again", lambda labels: as_picture(labels, data.class_names))).train
    assert again.class_names == data.class_names and np.array_equal(again.labels, LABELS)


def on_a_clear_layer(labels):
    return Image.fromarray(np.dstack([0 * labels] * 3 + [255 * labels]))


@pytest.mark.parametrize(
    ("as_mask", "suffix", "share"),
    [
        (lambda labels: Image.fromarray(255 * labels), "png", 1),
        (lambda labels: Image.fromarray(255 * labels), "gif", 1),
        (lambda labels: Image.fromarray(labels > 0), "png", 1),
        (on_a_clear_layer, "png", 1),
        (lambda labels: Image.fromarray(255 * labels).convert("RGB"), "jpg", 0.999),
        (lambda labels: Image.fromarray(255 * labels).filter(ImageFilter.GaussianBlur(1)), "png", 0.99),
    ],
)
def test_black_and_white_masks_are_two_classes(tmp_path, as_mask, suffix, share):
    data = timl.data.load(write(tmp_path, as_mask, masks=f"masks/{{}}.{suffix}", labels=LABELS % 2)).train
    assert (data.num_classes, data.ignore_label) == (2, None) and (data.labels == LABELS % 2).mean() >= share


@pytest.mark.parametrize("as_mask", [Image.fromarray, paletted])
def test_white_beside_class_numbers_is_ignored(tmp_path, as_mask):
    labels = np.where(np.arange(96) < 90, LABELS, 255).astype(np.uint8)
    data = timl.data.load(write(tmp_path, as_mask, labels=labels)).train
    assert (data.num_classes, data[1:].ignore_label) == (3, 255) and np.array_equal(data.labels, labels)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("SPLIT/images/{}.jpg", "SPLIT/masks/{}.png"),
        ("set/Images/SPLIT/{}.png", "set/annotations/SPLIT/{}_mask.png"),
        ("SPLIT/a/{}.PNG", "SPLIT_masks/a/{}.png.png"),
        ("img_dir/SPLIT/img_{}.png", "ann_dir/SPLIT/mask_{}.png"),
        ("SPLIT/Original/{}.png", "SPLIT/Ground Truth/{}_L.png"),
        ("SPLIT/images/{}.png", "SPLIT/annotations/trimaps/{}.png"),
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("SPLIT_images/{}.png", "SPLIT_labels/{}.tif"),
    ],
)
def test_layouts_with_splits(tmp_path, images, masks):
    for split, labels in (("train", LABELS), ("val", LABELS[:1] % 2)):
        write(tmp_path, paletted, images.replace("SPLIT", split), masks.replace("SPLIT", split), labels)
    train, validation, test = timl.data.load(tmp_path)
    assert np.array_equal(train.labels, LABELS) and np.array_equal(validation.labels, LABELS[:1] % 2) and test is None
    assert validation.num_classes == 3 and train.paths[2] == tmp_path / images.replace("SPLIT", "train").format(2)


def test_masks_are_framed_with_their_images_and_cached(tmp_path):
    for _ in range(2):
        data = timl.data.load(write(tmp_path / "set"), size=16, cache=tmp_path / "cache").train
        assert isinstance(data.labels, np.memmap) and np.array_equal(data.labels, LABELS[:, 2::4, 18:80:4])
        assert (data.images[:, 0] == data.labels * 50).mean() > 0.6 and len(list(tmp_path.glob("cache/*"))) == 2


def test_mistakes_name_the_file(tmp_path):
    write(tmp_path)
    Image.fromarray(LABELS[0].T).save(tmp_path / "masks" / "1.png")
    with refuses("1.png is 96x64, but its image is 64x96"):
        timl.data.load(tmp_path)
    (tmp_path / "masks" / "1.png").unlink()
    with refuses("no mask for '1.png'"):
        timl.data.load(tmp_path)
    Image.fromarray(LABELS[1] * 100).save(tmp_path / "masks" / "1.jpg")
    with refuses("compressed or smoothed, and .*1.jpg"):
        timl.data.load(tmp_path)
    assert timl.data.load(tmp_path, classes="outer").train.class_names == ("images", "masks")


def test_classes_of_face_masks_stay_classes(tmp_path):
    assert timl.data.load(write(tmp_path, images="no_mask/{}.png", masks="mask/{}.png")).train.task is None

"""Which folders are splits, and which are classes."""

import re

import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from tests.helpers import refuses


def load(root, folders, **options):
    """Write one image into each folder, and give each split's class names, one an image."""
    for folder in folders.split():
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((2, 2), np.uint8)).save(root / folder / "1.png")
    splits = timl.data.load(root, **options)
    assert set(splits.train.labels) == set(range(splits.train.num_classes))
    return [each and " ".join(each.class_names[label] for label in each.labels) for each in splits]


@pytest.mark.parametrize(
    ("folders", "expected", "left_out"),
    [
        ("train/a/images train/b/images val/images test/images", ["a b", None, None], ["val", "test"]),
        ("train/a/images train/b/images test/b/images", ["a b", None, "b"], []),
        ("train/a train/b test/unknown", ["a b", None, None], ["test"]),
        ("train/a train/b test", ["a b", None, None], ["test"]),
        ("train/a train/b test samples", ["a b", None, None], ["samples", "test"]),
        ("train/Cat train/Sea_lion test/cat test/sea-lion", ["Cat Sea_lion", None, "Cat Sea_lion"], []),
        ("train/A train/a test/a", ["A a", None, "a"], []),
        ("train/a train/b dev/a test/b", ["a b", "a", "b"], []),
        ("train/a train/b test/b extra/a", ["a b", None, "b"], ["extra"]),
        ("trainImages/a trainImages/b valImages/b", ["a b", "b", None], []),
        (
            "seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/b seg_pred/x",
            ["a b", None, "b"],
            ["seg_pred"],
        ),
        ("training_set/a training_set/b test_set/a single_prediction", ["a b", None, "a"], ["single_prediction"]),
        ("freight_train steam_train", ["freight_train steam_train", None, None], []),
        ("crash_test freight_train", ["crash_test freight_train", None, None], []),
        ("crash_test/images freight_train/images", ["crash_test freight_train", None, None], []),
        (
            "train/freight_train train/steam_train test/steam_train",
            ["freight_train steam_train", None, "steam_train"],
            [],
        ),
        ("train_set/a train_set/b test_images", ["a b", None, None], ["test_images"]),
        ("bus train", ["bus train", None, None], []),
        ("a b .", ["a b", None, None], ["1 images in"]),
    ],
)
def test_trees_as_people_have_them(tmp_path, capsys, folders, expected, left_out):
    assert load(tmp_path, folders) == expected
    notes = capsys.readouterr().err.replace(f"{tmp_path}/", "").splitlines()
    assert len(notes) == len(left_out) and all(
        map(str.startswith, notes, (f"left out {name}" for name in left_out), strict=True)
    )


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/a val/a valid/a", "cannot tell the splits"),
        ("train test", "no class folders"),
        ("train test/a", "no class folders"),
        ("train/a train/b test/a test/c", "has the classes 'c', but the training classes are 'a', 'b'"),
        ("train/a train/b holdout/a holdout/b", "whether 'train' .* is a split"),
        ("bus train/steam train/diesel", "whether 'train' .* is a split"),
        ("animals/cat animals/dog vehicles/car", "outer folders .*'animals'.* inner ones .*'cat'.*classes="),
        ("images/cat images/dog figures", "outer folders"),
        ("train/x/cat train/x/dog train/y/cat test/x/cat", "outer folders"),
        ("cat/train cat/test dog/train dog/test", "outer folders"),
    ],
)
def test_a_tree_with_two_readings_is_refused(tmp_path, folders, message):
    with refuses(message):
        load(tmp_path, folders)


@pytest.mark.parametrize(("classes", "expected"), [("outer", "x x y"), ("inner", "a b a"), ("both", "x/a x/b y/a")])
def test_the_level_of_the_classes_may_be_stated(tmp_path, classes, expected):
    splits = load(tmp_path, "train/x/a train/x/b train/y/a test/y/a", classes=classes)
    assert splits == [expected, None, expected.split()[-1]]


def test_a_class_of_unknown_files_is_not_dropped_silently(tmp_path, capsys):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "1.dcm").touch()
    (tmp_path / "moved").symlink_to("nowhere")
    assert load(tmp_path, "a b")[0] == "a b"
    assert re.search("scans: its files, such as 1.dcm.*broken links.*moved", capsys.readouterr().err, re.DOTALL)


def test_an_index_of_mxnets_is_no_idx_file(tmp_path):
    (tmp_path / "train.idx").write_text("0\t0\n")
    assert load(tmp_path, "a b")[0] == "a b"

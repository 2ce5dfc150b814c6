import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import timl_jax as timl
from tests.helpers import idx_bytes, tiny_net, write_folder


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.json").write_text(tiny_net().to_json())
    return tmp_path / "net.json"


@pytest.fixture
def saved(trained, tmp_path):
    timl.save(tmp_path / "saved.timl", trained[0])
    return tmp_path / "saved.timl"


def test_the_first_command_reaches_97_percent_and_prints_only_json(tmp_path, cli):
    command = [sys.executable, "-m", "timl_jax", "train", "digits", "--json", "--out", tmp_path / "a.timl"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["accuracy"] >= 0.97 and result["count"] == 359
    assert cli("eval", tmp_path / "a.timl", "digits")["accuracy"] == result["accuracy"]
    assert [path.name for path in tmp_path.iterdir()] == ["a.timl"]


def test_eval_scores_only_the_held_out_part_of_the_folder_that_was_split(cli, digits, net, tmp_path):
    folder, out = write_folder(tmp_path / "images", digits.train[:200]), tmp_path / "a.timl"
    result = cli("train", folder, "--net", net, "--out", out, "--seed", 3, "--plot", tmp_path / "a.png")
    assert (result["split"], result["count"]) == ("held-out", 40)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    moved = folder.rename(tmp_path / "moved")
    again = cli("eval", out, moved)
    assert (again["count"], again["accuracy"], again["loss"]) == (40, result["accuracy"], result["loss"])
    assert cli("eval", out, write_folder(tmp_path / "other", digits.test[:30]))["count"] == 30
    cli("train", moved, "--net", out, "--out", tmp_path / "further.timl", "--epochs", 1)
    assert timl.load(tmp_path / "further.timl").held_out == timl.load(out).held_out
    next(moved.rglob("*.png")).unlink()
    assert "has changed since it was split" in cli("eval", out, moved, fails=True)
    assert cli("eval", out, moved, "--all")["count"] == 199


def test_the_test_split_never_selects_the_epoch(cli, digits, net, tmp_path):
    write_folder(tmp_path / "set/train", digits.train[:100])
    write_folder(tmp_path / "set/test", digits.test[:30])
    history = cli("train", tmp_path / "set", "--net", net, "--epochs", 2)["history"]
    assert history["best_epoch"] is None and not history["validation_accuracy"]
    write_folder(tmp_path / "set/val", digits.test[30:50])
    result = cli("train", tmp_path / "set", "--net", net, "--epochs", 2)
    assert result["history"]["best_epoch"] and (result["split"], result["count"]) == ("test", 30)


def test_a_folder_that_lacks_classes_is_matched_by_name(cli, digits, saved, trained, tmp_path):
    some = digits.test[digits.test.labels > 7]
    folder = write_folder(tmp_path / "some", some)
    assert cli("eval", saved, folder)["accuracy"] == trained[0].evaluate(some).accuracy
    shutil.copytree(folder / "8", folder / "eight")
    assert "does not know the classes 'eight'" in cli("eval", saved, folder, fails=True)


def test_predict_summary_convert_and_devices(cli, digits, saved, trained, tmp_path):
    (entry,) = cli("predict", saved, write_folder(tmp_path / "one", digits.test[:1]), "--top", 3)["predictions"]
    expected = trained[0].predict(digits.test.images[0])
    assert (entry["class"], entry["probability"], len(entry["top"])) == (
        str(expected.argmax()),
        pytest.approx(expected.max()),
        3,
    )
    assert cli("summary", "lenet")["parameters"] == 431_080
    for name in ("a.onnx", "a.json", "a.timl"):
        cli("convert", saved, tmp_path / name)
    assert cli("summary", tmp_path / "a.json")["layers"] == cli("summary", tmp_path / "a.timl")["layers"]
    assert len(cli("devices")["devices"]) == len(timl.devices())


def test_fine_tuning_a_saved_model_gives_it_a_new_head(cli, digits, saved, tmp_path):
    folder = write_folder(tmp_path / "parity", digits.train[:200], ["even", "odd"] * 5)
    cli("train", folder, "--net", saved, "--freeze", "conv1", "--shift", 1, "--out", tmp_path / "a.timl", "--epochs", 1)
    before, after = timl.load(saved), timl.load(tmp_path / "a.timl")
    assert after.class_names == ("even", "odd") and np.array_equal(after.transform.mean, before.transform.mean)
    np.testing.assert_array_equal(after.params["conv1"]["weight"], before.params["conv1"]["weight"])


def test_caffe_models_convert_and_prototxts_train(cli, reference_data, tmp_path):
    folder, out = reference_data / "caffe_models" / "cifar10_quick", tmp_path / "a.timl"
    weights = "--weights", folder / "cifar10_quick_iter_5000.caffemodel", "--mean", folder / "mean.binaryproto"
    cli("convert", folder / "cifar10_quick.prototxt", out, *weights)
    assert cli("eval", out, reference_data / "cifar10" / "test")["accuracy"] > 0.72
    result = cli(
        "train",
        reference_data / "cifar10" / "test",
        "--net",
        folder / "cifar10_quick_train_test.prototxt",
        "--epochs",
        2,
    )
    assert result["history"]["loss"][1] < result["history"]["loss"][0]


def test_divergence_overwrites_no_saved_model(cli, net, saved):
    before = saved.read_bytes()
    assert "diverged at step" in cli(
        "train", "digits", "--net", net, "--learning-rate", 1e30, "--out", saved, fails=True
    )
    assert saved.read_bytes() == before


def test_mistakes_are_one_line(cli, saved, tmp_path):
    def idx_folder(name, images, label, cut=None):
        (folder := tmp_path / name).mkdir()
        (folder / "t10k-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros(images, np.uint8))[:cut])
        (folder / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8([label])))
        return folder

    for words, message in [
        (["train", tmp_path / "nowhere"], "does not exist"),
        (["train", "digits", "--device", "gpu:9"], "no device 'gpu:9'"),
        (["train", "digits", "--net", "lennet"], "not one of the nets"),
        (["train", "digits", "--net", "lenet"], "layer 'conv2'"),
        (["train", "digits", "--out", tmp_path / "no/folder"], "does not exist"),
        (["train", "digits", "--size", 16], "--size"),
        (["eval", saved, idx_folder("short", (1, 8, 8), 0, -1)], "is truncated"),
        (["eval", saved, idx_folder("label", (1, 8, 8), 12)], "but one is 12"),
        (["eval", saved, idx_folder("shape", (1, 9, 9), 0)], "takes images of shape (1, 8, 8)"),
        (["predict", saved, saved], "not an image"),
        (["convert", "lenet", tmp_path / "a.onnx"], "has no weights"),
    ]:
        assert message in cli(*words, fails=True)

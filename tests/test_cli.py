import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from tests.helpers import idx_bytes, normal, tiny_net, write_folder
from tests.interop.caffe_files import HEADER, caffemodel
from tests.interop.test_caffe import layer
from timl_jax import layers as L
from timl_jax.cli import main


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


@pytest.mark.slow
def test_eval_scores_only_the_held_out_part_of_the_folder_that_was_split(cli, digits, net, tmp_path):
    folder, out = write_folder(tmp_path / "images", digits.train[:200]), tmp_path / "a.timl"
    result = cli("train", folder, "--net", net, "--out", out, "--seed", 3, "--plot", tmp_path / "a.png")
    assert (result["split"], result["count"]) == ("held-out", 40)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    moved = folder.rename(tmp_path / "moved")
    again = cli("eval", out, moved)
    assert (again["count"], again["accuracy"], again["loss"]) == (40, result["accuracy"], result["loss"])
    assert cli("eval", out, write_folder(tmp_path / "other", digits.test[:30]))["count"] == 30
    further = cli("train", moved, "--net", out, "--out", tmp_path / "further.timl", "--epochs", 1)
    assert further["count"] == 40
    np.testing.assert_array_equal(*(timl.load(each).trained_on.digests for each in (out, further["out"])))
    assert cli("eval", out, moved, "--all")["count"] == 200


def noise(count, seed):
    """Give images with random labels, on which only a leak scores above chance."""
    rng = np.random.default_rng(seed)
    return timl.data.Dataset(rng.integers(0, 256, (count, 1, 8, 8), np.uint8), np.arange(count) % 2, ["a", "b"])


@pytest.mark.slow
def test_no_trained_image_or_copy_of_one_is_scored_as_held_out(cli, tmp_path):
    (net := tmp_path / "net.json").write_text(timl.Net((1, 8, 8), [L.Dense(256), L.Relu(), L.Dense(2)]).to_json())
    folder, out = write_folder(tmp_path / "set", noise(200, 0)), tmp_path / "a.timl"
    for path in list(folder.rglob("*.png")):
        shutil.copy(path, path.with_suffix(".copy.png"))
    first = cli("train", folder, "--net", net, "--out", out, "--epochs", 30)
    assert first["history"]["accuracy"][-1] == 1 and first["count"] == 80 and first["accuracy"] < 0.7
    Image.fromarray(noise(1, 1).images[0, 0]).save(folder / "a" / "000.png")
    assert cli("eval", out, folder)["count"] == 81
    further = cli("train", folder, "--net", out, "--out", out, "--epochs", 1, "--seed", 7)
    assert further["split"] == "held-out" and 76 <= further["count"] <= 81 and further["accuracy"] < 0.7
    write_folder(tmp_path / "split/train", noise(20, 2))
    write_folder(tmp_path / "split/test", noise(30, 2))
    assert cli("train", tmp_path / "split", "--net", net, "--epochs", 1)["count"] == 10


def test_what_fit_trained_on_is_known_in_any_range(cli, tmp_path):
    data = noise(60, 0)
    floats = dataclasses.replace(data, images=data.images / 255)[:50]
    model, _ = timl.fit(timl.Net((1, 8, 8), [L.Dense(2)]), floats, epochs=1, progress=False)
    timl.save(out := tmp_path / "a.timl", model)
    result = cli("eval", out, write_folder(tmp_path / "all", data))
    expected = model.evaluate(dataclasses.replace(data, images=data.images / 255)[50:]).loss
    assert (result["split"], result["count"], result["loss"]) == ("held-out", 10, pytest.approx(expected, rel=1e-5))
    seen = write_folder(tmp_path / "seen", data[:50])
    assert cli("eval", out, seen)["split"] == cli("train", seen, "--net", out, "--epochs", 1)["split"] == "training"


@pytest.mark.parametrize("scaled", [lambda x: x, lambda x: x / 256, lambda x: (x / 255).astype(np.float16)])
def test_training_images_are_known_though_the_transform_resized_them(cli, tmp_path, scaled):
    data, transform = noise(30, 0), timl.data.Transform(size=4, resize=True)
    part = dataclasses.replace(data, images=scaled(data.images.astype(float)))[:20]
    model, _ = timl.fit(timl.Net((1, 4, 4), [L.Dense(2)]), part, transform=transform, epochs=1, progress=False)
    timl.save(tmp_path / "a.timl", model)
    assert cli("eval", tmp_path / "a.timl", write_folder(tmp_path / "all", data))["count"] == 10


def test_predict_prints_the_rest_and_names_every_broken_file(saved, trained, digits, tmp_path, capfd):
    folder = write_folder(tmp_path / "some", digits.test[:2], ["x"] * 10) / "x"
    (folder / "0000.png").rename(folder / os.fsdecode(b"\x1b[2J\t\xff.png"))
    for name in ("a.png", "b.png"):
        (folder / name).touch()
    os.mkfifo(folder / "c.png")
    best = trained[0].predict(digits.test[:2]).argmax(1)
    assert main(["predict", str(saved), str(folder)]) == 1
    out, err = capfd.readouterr()
    assert [line.split("\t")[:2] for line in out.splitlines()] == [
        [f"{folder}/{name}", str(label)] for name, label in zip([r"\x1b[2J\t\udcff.png", "0001.png"], best, strict=True)
    ]
    assert re.findall(r"^timl: .*/(\w).png", err, re.MULTILINE) == ["a", "b", "c"]


def test_class_names_stay_text(net, digits, tmp_path, capfd):
    folder = write_folder(tmp_path / "set", digits.train[:60], ["\x1b]0;title\x07", os.fsdecode(b"caf\xe9")] * 5)
    out = str(tmp_path / "a.timl")
    for words in (
        ["train", folder, "--net", net, "--out", out, "--epochs", 1],
        ["eval", out, folder],
        ["summary", out],
    ):
        assert main(list(map(str, words))) == 0
    text = "".join(capfd.readouterr())
    assert "\x1b" not in text and r"\x1b]0;title\x07" in text and r"caf\xe9" in text


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full", ">&- 2>&-"])
def test_a_closed_stream_loses_no_run(net, digits, tmp_path, redirect):
    folder, out = write_folder(tmp_path / "set", digits.train[:60]), tmp_path / "a.timl"
    command = [sys.executable, "-m", "timl_jax", "train", folder, "--net", net, "--epochs", "1", "--out", out, "--json"]
    result = subprocess.run(["sh", "-c", f'"$@" {redirect}', "sh", *command], stdout=subprocess.PIPE, check=True)
    assert timl.load(out).class_names == digits.train.class_names
    assert redirect.startswith(">") or json.loads(result.stdout)["count"] == 12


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


@pytest.mark.slow
def test_fine_tuning_a_saved_model_gives_it_a_new_head(cli, digits, saved, tmp_path):
    folder = write_folder(tmp_path / "parity", digits.train[:200], ["even", "odd"] * 5)
    cli("train", folder, "--net", saved, "--freeze", "conv1", "--shift", 1, "--out", tmp_path / "a.timl", "--epochs", 1)
    before, after = timl.load(saved), timl.load(tmp_path / "a.timl")
    assert after.class_names == ("even", "odd") and np.array_equal(after.transform.mean, before.transform.mean)
    np.testing.assert_array_equal(after.params["conv1"]["weight"], before.params["conv1"]["weight"])


@pytest.mark.slow
def test_caffe_models_convert_and_prototxts_train(cli, reference_data, tmp_path):
    folder, out = reference_data / "caffe_models" / "cifar10_quick", tmp_path / "a.timl"
    weights = "--weights", folder / "cifar10_quick_iter_5000.caffemodel", "--mean", folder / "mean.binaryproto"
    assert "--bgr or --rgb" in cli("convert", folder / "cifar10_quick.prototxt", out, *weights, fails=True)
    cli("convert", folder / "cifar10_quick.prototxt", out, *weights, "--rgb")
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


def test_a_prototxt_with_weights_takes_a_size_and_names(cli, digits, tmp_path):
    text = HEADER.replace("dim: 2", "dim: 1") + layer(
        "a", "Convolution", "data", "convolution_param { num_output: 2 kernel_size: 3 }"
    )
    (net := tmp_path / "a.prototxt").write_text(
        text + layer("b", "Pooling", "a", "pooling_param { global_pooling: true }")
    )
    (tmp_path / "weights").write_bytes(caffemodel({"a": [normal(2, 1, 3, 3), normal(2)]}))
    options = "--weights", tmp_path / "weights", "--size", 8
    cli("convert", net, tmp_path / "a.timl", *options, "--class-names", "no", "yes", "--task", "classification")
    model = timl.load(tmp_path / "a.timl")
    assert (model.raw_shape, model.class_names, model.task) == ((1, 8, 8), ("no", "yes"), "classification")
    folder = write_folder(tmp_path / "set", digits.train[:40], ["no", "yes"] * 5)
    assert cli("train", folder, "--net", net, *options, "--epochs", 1)["count"] == 8


def test_divergence_overwrites_no_saved_model(cli, net, saved):
    before = saved.read_bytes()
    assert "diverged at step" in cli(
        "train", "digits", "--net", net, "--learning-rate", 1e30, "--out", saved, fails=True
    )
    assert saved.read_bytes() == before


def test_mistakes_are_one_line(cli, digits, saved, tmp_path):
    def idx_folder(name, images, label, cut=None):
        (folder := tmp_path / name).mkdir()
        (folder / "t10k-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros(images, np.uint8))[:cut])
        (folder / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8([label])))
        return folder

    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "link.png").symlink_to("a.png")
    (tmp_path / "a.prototxt").write_text('layer { type: "Data" top: "a" } layer { type: "ReLU" bottom: "a" top: "a" }')
    one_class = write_folder(tmp_path / "one", digits.test[:9], ["cat"] * 10)
    for words, message in [
        (["train", "digits", "--out", tmp_path / "a.png", "--plot", tmp_path / "link.png"], "are the same file"),
        (["train", "digits", "--net", saved, "--plot", saved], "--plot and the net are the same file"),
        (["train", "digits", "--net", "resnet18", "--weights", saved, "--out", saved], "and --weights are the same"),
        (["train", "digits", "--out", tmp_path / "loop"], "symbolic links"),
        (["train", "digits", "--out", saved, "--resume", "--overwrite"], "--resume or --overwrite"),
        (["train", "digits", "--batch-size", 0], "--batch-size must be"),
        (["train", "digits", "--learning-rate", "nan"], "--learning-rate must be"),
        (["train", "digits", "--net", tmp_path / "a.prototxt"], "pass --size"),
        (["train", "digits", "--seed", 10**30], "--seed must be"),
        (["convert", tmp_path / "a.prototxt", tmp_path / "b", "--weights", saved, "--mean", 1, "x"], "--mean takes"),
        (["train", "digits", "--device", "0,0"], "--device must name different"),
        (["train", one_class], "only one class, 'cat'"),
        (["train", one_class / "cat"], "name the folder that holds one folder a class"),
        (["eval", saved, one_class], "pass it to `timl train` as --net"),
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

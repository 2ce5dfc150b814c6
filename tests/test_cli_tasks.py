"""Each task from files, through the commands with their defaults, to an exported file."""

import csv
import io

import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from tests import drawn
from tests.helpers import assert_close, needs_onnx_runtime, onnx_runtime, tiny_net, write_folder
from timl_jax import layers as L
from timl_jax.cli import main


def rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def exported(cli, path, source):
    """Give a saved model's predictions for some of its data, once ONNX Runtime has given the same."""
    cli("convert", path, onnx := path.with_suffix(".onnx"))
    data = timl.data.load(source).train[:8]
    outputs = timl.load(path).predict(data.paths)
    assert_close(onnx_runtime().InferenceSession(onnx).run(None, {"input": data.images.astype("f")}), [outputs], 1e-4)
    return outputs


@pytest.mark.slow
def test_a_unet_finds_shapes_over_clutter(cli, tmp_path):
    folder, out = drawn.write_masks(tmp_path / "shapes", 80), tmp_path / "shapes.timl"
    result = cli("train", folder, "--out", out)
    assert (result["task"], result["count"], list(result["iou"])) == ("segmentation", 16, ["0", "1", "2", "3"])
    assert result["mean_iou"] > 0.9 and cli("eval", out, folder)["mean_iou"] == pytest.approx(result["mean_iou"])
    exported(cli, out, folder)
    image, mask, _ = drawn.scene(np.random.default_rng(5), (32, 80), [0, 1, 2])
    image.resize((160, 64), Image.Resampling.NEAREST).save(wide := tmp_path / "wide.png")
    (answer,) = cli("predict", out, wide, "--masks", tmp_path / "found")["predictions"]
    with Image.open(answer["mask"]) as found:
        labels = np.asarray(found)
    assert labels.shape == (64, 160) and (labels[::2, ::2] == mask).mean() > 0.93
    assert answer["shares"]["2"] == (labels == 2).mean() > 0
    assert "wide.png exists" in cli("predict", out, wide, "--masks", tmp_path, fails=True)
    assert "none of the classes" in cli("train", folder, "--ignore-label", 7, fails=True)
    assert "use --net unet" in cli("train", folder, "--net", "small", fails=True)
    assert "task is segmentation" in cli("eval", out, drawn.write_tags(tmp_path / "tags", 30), fails=True)


@pytest.mark.slow
def test_several_classes_an_image(cli, tmp_path):
    table, out = drawn.write_tags(tmp_path / "tags", 1000), tmp_path / "tags.timl"
    result = cli("train", table, "--out", out)
    assert (result["task"], result["count"]) == ("multi_label", 200) and result["f1"] > 0.95
    probabilities = exported(cli, out, table)
    cli("predict", out, table.parent, "--csv", tmp_path / "found.csv")
    found, names = rows(tmp_path / "found.csv")[:8], sorted(drawn.SHAPES)
    assert_close(np.array([[row[f"probability {name}"] for name in names] for row in found], float), probabilities)
    assert [set(row["classes"].split(";")) for row in found] == [{*np.array(names)[p > 0.5]} for p in probabilities]
    for command in ("eval", "predict"):
        assert "may hold labels" in cli(command, out, table.parent, "--csv", table, fails=True)


@pytest.mark.slow
@needs_onnx_runtime
def test_regression_does_as_well_in_any_units(cli, tmp_path):
    table, out = drawn.write_sizes(tmp_path / "sizes", 600), tmp_path / "weight.timl"
    standard = cli("train", table, "--label", "standard")["mean_absolute_error"]
    error = cli("train", table, "--label", "weight", "--out", out)["mean_absolute_error"]
    assert error / 120 < 1.1 * standard < 0.45
    assert cli("convert", out, tmp_path / "small.onnx", "--int8", table)["difference"] < 6
    assert 250 < exported(cli, out, table).mean() < 490
    cli("eval", out, table, "--csv", tmp_path / "scored.csv")
    errors = [abs(float(row["label"]) - float(row["prediction"])) for row in rows(tmp_path / "scored.csv")]
    assert (len(errors), np.mean(errors)) == (120, pytest.approx(error))


@pytest.mark.slow
def test_csv_keeps_names_as_text_and_reads_back(cli, digits, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1", "@home", *"-2 +3 four five six seven eight".split(), 'a,"b"']
    write_folder(tmp_path / "=set", digits.train[:200], names)
    (tmp_path / "net.json").write_text(tiny_net().to_json())
    options = "--net net.json --out m.timl --history epochs.csv --patience 1 --learning-rate 0 --augment flip,cutmix"
    history = cli("train", "=set", *options.split())["history"]
    assert history["stopped_early"] and [float(row["loss"]) for row in rows(tmp_path / "epochs.csv")] == history["loss"]
    mistakes = cli("eval", "m.timl", "=set", "--all", "--csv", "scored.csv")["mistakes"]
    scored = rows(tmp_path / "scored.csv")
    assert {row["label"] for row in scored} >= {"'=1+1", "'@home", "'-2", "'+3", 'a,"b"'}
    assert max(scored, key=lambda row: float(row["loss"]))["path"] == f"'{mistakes[0]['path']}"
    again = timl.data.read_table("scored.csv", task="classification").train
    assert [again.class_names[label] for label in again.labels] == [path.parent.name for path in again.paths]
    assert main(["predict", "m.timl", "=set", "--top", "2", "--csv"]) == 0
    header, *printed = csv.reader(io.StringIO(capfd.readouterr().out))
    assert header == ["path", "class", "probability", "class_2", "probability_2"]
    assert [row[:2] for row in printed] == [[row["path"], row["prediction"]] for row in scored]
    assert "writes a .csv" in cli("predict", "m.timl", "--csv", *again.paths[:2], fails=True)
    assert "--augment must be one of" in cli("train", "=set", "--augment", "blur", fails=True)
    assert "needs a table" in cli("train", "=set", "--task", "regression", fails=True)


def test_a_classifier_with_a_side_head_names_a_class(cli, digits, tmp_path):
    net = timl.Net((1, 8, 8), [L.Dense(10, name="side"), L.Dense(10, inputs="input", name="main")])
    timl.save(tmp_path / "a.timl", model := timl.fit(net, digits.train, epochs=1, progress=False)[0])
    found = cli("predict", tmp_path / "a.timl", folder := write_folder(tmp_path / "set", digits.test[:9]))
    assert [int(each["class"]) for each in found["predictions"]] == model.predict(folder)["main"].argmax(1).tolist()

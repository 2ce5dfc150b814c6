import json

import numpy as np
import pytest
import safetensors.numpy

import timl_jax as timl
from tests.helpers import assert_close, refuses
from tests.nets import busy_weights, pytorch_named


@pytest.mark.slow
@pytest.mark.parametrize(("name", "repository"), timl.models.PRETRAINED.items())
def test_the_published_weights_give_timms_results(reference_data, name, repository):
    expected, key = np.load(reference_data / "pretrained/expected.npz"), repository.removeprefix("timm/")
    model, (c, h, w) = timl.models.pretrained(name), np.indices((3, 224, 224))
    x = np.sin(0.05 * (c + 1) * h + 0.11 * w) + 0.5 * np.cos(0.0007 * h * w)
    assert_close(model.apply(np.float32(x)), expected[f"{key}/logits"], 1e-4)
    photo = reference_data / "jpeg/exif/Landscape_1.jpg"
    probabilities = model.predict(photo)
    np.testing.assert_allclose(probabilities, expected[f"{key}/photo"], rtol=0, atol=0.002)
    np.testing.assert_allclose(probabilities, expected[f"{key}/photo"], rtol=0.02)


def test_predict_names_imagenets_classes(reference_data, cli):
    best = np.load(reference_data / "pretrained/expected.npz")["resnet18.a1_in1k/photo"].argmax()
    names, photo = timl.models.pretrained("resnet18").class_names, reference_data / "jpeg/exif/Landscape_1.jpg"
    assert names[1].startswith("goldfish") and len(set(names)) == 1000
    assert cli("predict", "resnet18", photo)["predictions"][0]["class"] == names[best]


@pytest.fixture(scope="module")
def weights():
    return busy_weights(timl.models.resnet18(num_classes=3))


@pytest.fixture
def folder(tmp_path, weights):
    settings = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.8}
    config = {"architecture": "resnet18", "num_classes": 3, "label_names": ["crane", "cat", "crane"]}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": settings | {"interpolation": "bicubic"}})
    )
    safetensors.numpy.save_file(pytorch_named(*weights), tmp_path / "model.safetensors")
    return tmp_path


def test_a_local_folder_gives_weights_preprocessing_and_names(folder, weights):
    model = timl.models.pretrained(folder, size=(40, 48))
    assert_close(model.weights, weights, 0)
    assert model.net.input_shape == (3, 40, 48) and model.class_names == ("crane", "cat", "crane (2)")
    assert (model.transform.crop_fraction, model.transform.interpolation) == (0.8, "bicubic")
    assert_close(model.transform(np.full((3, 40, 48), 255)), np.full((3, 40, 48), 2))


@pytest.mark.slow
def test_grey_data_fine_tunes_a_colour_net(folder, cli, tmp_path):
    options = "--size", 8, "--epochs", 1, "--freeze", "*[0-9]", "--out", tmp_path / "a"
    result = cli("train", "digits", "--pretrained", folder, *options)
    assert cli("eval", tmp_path / "a", "digits")["loss"] == result["loss"] and result["accuracy"] > 0.85
    with refuses(r"images.repeat\(3, axis=1\)"):
        timl.load(tmp_path / "a").predict(np.zeros((2, 1, 8, 8), np.uint8))


def test_what_is_not_a_known_net_is_named(folder, cli):
    with refuses("resnet19 is no folder, and is not one of the pretrained nets resnet18"):
        timl.models.pretrained("resnet19")
    assert "--pretrained takes" in cli("train", "digits", "--net", "vgg", "--pretrained", fails=True)
    assert "are the same file" in cli("convert", folder, folder / "model.safetensors", fails=True)
    config = folder / "config.json"
    for text, message in [
        (config.read_text().replace("resnet18", "resnet50"), "is for another net"),
        (config.read_text().replace("resnet18", "vit_base"), "'vit_base'.*export it to ONNX"),
        (config.read_text().replace('"num_classes": 3', '"num_classes": 4'), "another net: layer 'fc'"),
        (config.read_text().replace('"bicubic"', "null"), "has no interpolation"),
        ("{}", "config.json"),
    ]:
        config.write_text(text)
        with refuses(message):
            timl.models.pretrained(folder)


def test_resnet_weights_load_under_pytorchs_names(tmp_path):
    path, (params, state) = tmp_path / "model.safetensors", busy_weights(timl.models.resnet18(num_classes=7))
    tensors = pytorch_named(params, state)
    assert {"layer2.0.downsample.1.running_var", "layer4.1.conv2.weight", "fc.bias"} < set(tensors)
    safetensors.numpy.save_file(tensors | {"bn1.num_batches_tracked": np.array(3)}, path)
    model = timl.models.resnet18(num_classes=7, weights=path)
    assert_close(model.weights, (params, state), 0)
    assert_close(
        model.transform(np.full((3, 9, 9), 255))[:, 0, 0], (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]
    )
    assert timl.models.resnet18(num_classes=2, weights=path).params["fc"]["weight"].shape == (2, 512)
    with refuses("another net: layer 'fc'"):
        timl.models.resnet50(weights=path)

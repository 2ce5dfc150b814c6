import json

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy

import timl_jax as timl
from tests.helpers import assert_close, refuses
from tests.nets import Gate, busy_weights, every_layer, pytorch_named
from timl_jax.data import Transform


def assert_exports(model, path, batches=(2,)):
    timl.interop.export_onnx(model, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in batches:
        pixels = np.random.default_rng(0).integers(0, 256, (batch, *model.raw_shape), np.uint8)
        expected = model.predict(pixels)
        expected = [expected[head] for head in model.net.heads] if len(model.net.heads) > 1 else [expected]
        assert_close(session.run(None, {"input": pixels.astype(np.float32)}), expected, 1e-4)
    return session


def test_every_layer_and_the_whole_transform(tmp_path):
    net, mean = every_layer(), np.random.default_rng(0).uniform(0, 255, (3, 14, 9))
    transform = Transform(
        mean=mean, scale=[0.02, 0.03, 0.01], bgr=True, size=(14, 9), crop_size=(11, 9), mirror="always"
    )
    model = timl.Model(net, *busy_weights(net), transform, ["a", 'b"', "c,", "é", "e"])
    session = assert_exports(model, tmp_path / "a.onnx", batches=(1, 5))
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(model.class_names)
    assert onnx.load(tmp_path / "a.onnx").opset_import[0].version == 22


@pytest.mark.parametrize("name", timl.models.__all__)
def test_every_ready_made_net(tmp_path, name):
    net = getattr(timl.models, name)(*([(3, 67, 67)] if name in ("alexnet", "resnet18", "resnet50") else []))
    assert_exports(timl.Model(net, *busy_weights(net), Transform(mean=128, scale=1 / 64)), tmp_path / "a.onnx")


def test_imported_models(reference_data, tmp_path):
    weights = sorted(reference_data.glob("caffe_*/**/*.caffemodel"))
    assert len(weights) == 9
    for path in weights:
        prototxt = path.with_name(f"{path.stem.split('_iter')[0]}.prototxt")
        assert_exports(timl.interop.load_caffe(prototxt, path, mean=128, scale=1 / 128, bgr=True), tmp_path / "a.onnx")


def test_a_users_layer_is_refused_by_name(tmp_path):
    net = timl.Net((1, 2, 2), [Gate(name="mine")])
    with refuses("layer 'mine'"):
        timl.interop.export_onnx(timl.Model(net, *busy_weights(net)), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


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

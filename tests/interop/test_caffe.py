import json

import numpy as np
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, refuses
from timl_jax.interop import load_caffe

HEADER = 'input: "data" input_shape { dim: 1 dim: 2 dim: 6 dim: 6 }\n'
RESIDUAL = f"""{HEADER}
layer {{ name: "fork" type: "Split" bottom: "data" top: "a" top: "b" }}  # a comment
layer {{ name: "conv" type: "Convolution" bottom: "a" top: "c"
        convolution_param {{ num_output: 2 kernel_size: 3 pad: 1 group: 2 bias_term: false
                             weight_filler {{ value: 3 }} }} }}
layer {{ name: "norm" type: "BatchNorm" bottom: "c" top: "c" }}
layer {{ name: "scale" type: "Scale" bottom: "c" top: "c" scale_param {{ bias_term: true }} }}
layer {{ name: "prelu" type: "PReLU" bottom: "c" top: "c" }}
layer {{ name: "noise" type: "TanH" bottom: "c" top: "c" include {{ phase: TRAIN }} }}
layer {{ name: "sum" type: "Eltwise" bottom: "b" bottom: "c" top: "d" eltwise_param {{ coeff: 1 coeff: -2 }} }}
layer {{ name: "lrn" type: "LRN" bottom: "d" top: "e" lrn_param {{ norm_region: WITHIN_CHANNEL local_size: 3 k: 9 }} }}
layer {{ name: "both" type: "Concat" bottom: "e" bottom: "data" top: "f" }}
"""
BLOBS = {
    "conv": [normal(2, 1, 3, 3)],
    "norm": [np.float32([4, 8]), np.float32([16, 36]), np.float32([4])],
    "scale": [np.float32([2, 3]), np.float32([-1, 1])],
    "prelu": [np.float32([0.1, 0.2])],
    "absent from the prototxt": [np.float32([1])],
}


def caffemodel(layers):
    """Encode weights in protobuf's wire format by hand, independently of the schema under test."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    def blob(array):
        return field(7, field(5, array.tobytes()) + field(7, field(1, b"".join(map(varint, array.shape)))))

    return b"".join(field(100, field(1, name.encode()) + b"".join(map(blob, blobs))) for name, blobs in layers.items())


def load(folder, text, weights=None, **options):
    (folder / "net.prototxt").write_bytes(text.encode())
    (folder / "net.caffemodel").write_bytes(weights or b"")
    return load_caffe(folder / "net.prototxt", weights and folder / "net.caffemodel", **options)


@pytest.mark.parametrize("text", [RESIDUAL, "\ufeff" + RESIDUAL.replace("\n", "\r\n")], ids=["clean", "bom and crlf"])
def test_a_residual_net_with_in_place_layers(tmp_path, text):
    model = load(tmp_path, text, caffemodel(BLOBS), mean=[10, 20], scale=0.5, bgr=True)
    pixels = np.random.default_rng(0).integers(0, 40, (3, 2, 6, 6), np.uint8)

    def each(*values):
        return np.reshape(values, (2, 1, 1))

    x = (pixels[:, ::-1] - each(10, 20)) * 0.5
    c = reference.conv2d(x, BLOBS["conv"][0], padding=((1, 1), (1, 1)), groups=2)
    c = (c - each(1, 2)) / np.sqrt(each(4, 9) + 1e-5) * each(2, 3) + each(-1, 1)
    d = x - 2 * np.where(c > 0, c, c * each(0.1, 0.2))
    assert_close(model.predict(pixels), np.concatenate([reference.lrn(d, 3, 1, 0.75, 1, True)[0], x], 1))


def test_without_weights_the_fillers_apply(tmp_path):
    assert np.unique(load(tmp_path, RESIDUAL).params["conv"]["weight"]).tolist() == [3]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ('type: "Power" power_param { power: 2 }', "layer 'odd' has the type 'Power'"),
        ('type: "Pooling" pooling_param { pool: STOCHASTIC kernel_size: 2 }', "layer 'odd' .*STOCHASTIC"),
        ('type: "Pooling" pooling_param { kernel_size: 1 stride: 3 }', "layer 'odd' .*above the window"),
        ('type: "Pooling" pooling_param { kernel_size: 2 ceil_mode: false }', "not supported.*ceil_mode"),
        ('type: "Softmax" softmax_param { axis: 2 }', "layer 'odd' .*axis: 2"),
        ('type: "BatchNorm" batch_norm_param { use_global_stats: false }', "use_global_stats"),
        ('type: "InnerProduct" inner_product_param { num_output: 2 transpose: true }', "transpose"),
        ('type: "Scale" bottom: "data"', "layer 'odd' .*one input"),
        ('type: "ReLU" bottom: "label"', "layer 'odd' reads"),
        ('type: "ReLU" {', "not a prototxt"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, layer, message):
    with refuses(message):
        load(tmp_path, f'{HEADER} layer {{ name: "odd" bottom: "data" top: "out" {layer} }}')


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (caffemodel(BLOBS | {"conv": [normal(2, 2, 3, 3)]}), "layer 'conv' .*needs weights of shapes"),
        (caffemodel({"conv": BLOBS["conv"]}), "layer 'norm' .*has none"),
        (caffemodel(BLOBS)[:125], "truncated .*layer '(conv|norm)'"),
    ],
    ids=["other shapes", "other layers", "truncated"],
)
def test_wrong_weights_are_refused_with_the_layers_name(tmp_path, weights, message):
    with refuses(message):
        load(tmp_path, RESIDUAL, weights)


@pytest.mark.parametrize("prototxt", ["lenet.prototxt", "lenet_train_test.prototxt"])
def test_lenet_makes_the_mistakes_that_caffe_recorded(reference_data, prototxt):
    folder, test = reference_data / "caffe_models" / "lenet", timl.data.load(reference_data / "mnist").test
    deploy = prototxt == "lenet.prototxt"
    model = load_caffe(folder / prototxt, folder / "lenet_iter_10000.caffemodel", scale=1 / 256 if deploy else 1.0)
    probabilities, recorded = model.predict(test), json.loads((folder / "expected.json").read_text())
    assert np.flatnonzero(probabilities.argmax(1) != test.labels).tolist() == recorded["wrong_indices"]
    assert model.evaluate(test).accuracy == 0.9905
    if deploy:
        assert_close(probabilities[:64], model.apply(test.images[:64] / 256))


def test_cifar10_quick_gets_its_accuracy(reference_data):
    folder = reference_data / "caffe_models" / "cifar10_quick"
    weights = folder / "cifar10_quick_iter_5000.caffemodel"
    model = load_caffe(folder / "cifar10_quick.prototxt", weights, mean=folder / "mean.binaryproto")
    assert model.evaluate(timl.data.load(reference_data / "cifar10" / "test").train).accuracy == pytest.approx(
        0.75, abs=0.025
    )
    assert load_caffe(folder / "cifar10_quick_train_test.prototxt", weights).transform == model.transform


def test_caffes_own_layer_outputs(reference_data):
    folder = reference_data / "caffe_layers"
    cases = sorted(folder.glob("*.prototxt"))
    assert len(cases) == 9
    for case in cases:
        weights, x = case.with_suffix(".caffemodel"), case.with_suffix(".input.npy")
        model = load_caffe(case, weights if weights.exists() else None)
        found = model.apply(np.load(x if x.exists() else folder / "blob.npy"))
        np.testing.assert_allclose(found, np.load(case.with_suffix(".npy")), rtol=0, atol=1e-4, err_msg=case.name)


@pytest.mark.parametrize(("name", "sizes"), [("det1", [2, 4]), ("det2", [2, 4]), ("det3", [2, 4, 10])])
def test_mtcnn_runs_with_a_softmax_on_one_head_only(reference_data, name, sizes):
    path = reference_data / "caffe_models" / "mtcnn" / name
    model = load_caffe(f"{path}.prototxt", f"{path}.caffemodel")
    x = normal(2, *model.raw_shape)
    outputs = model.predict(x)
    assert sorted(y.shape[1] for y in outputs.values()) == sizes
    assert_close((outputs, outputs["prob1"].sum(1).ravel()), (model.apply(x), np.ones(2)))


def test_every_published_net_builds(reference_data):
    paths = [
        path for path in (reference_data / "caffe_models" / "specs").glob("*.prototxt") if "solver" not in path.name
    ]
    assert len(paths) == 11
    for path in paths:
        expected = (
            (10,) if path.name.startswith(("lenet", "cifar")) else (1000, 1, 1) if "squeeze" in path.name else (1000,)
        )
        assert load_caffe(path).net.output_shape == expected, path.name
    with refuses("solver"):
        load_caffe(paths[0].with_name("lenet_solver.prototxt"))

import json

import numpy as np
import optax
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, refuses
from tests.interop.caffe_files import BLOBS, HEADER, RESIDUAL, caffemodel
from timl_jax.interop import load_caffe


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
        ('type: "Pooling" pooling_param { kernel_size: 2 torch_pooling: true }', "not supported.*torch_pooling"),
        ('type: "ReLU" loss_weight: 1', "layer 'odd' has a loss_weight"),
        ('type: "Convolution" convolution_param { num_output: 1 kernel_size: 1 pad: 300000000 }', "past the limit"),
        pytest.param("a { " * 10**4, "nested too deeply", id="nested"),
        ('type: "Softmax" softmax_param { axis: 2 }', "layer 'odd' .*axis: 2"),
        ('type: "BatchNorm" batch_norm_param { use_global_stats: false }', "use_global_stats"),
        ('type: "InnerProduct" inner_product_param { num_output: 2 transpose: true }', "transpose"),
        ('type: "Scale" bottom: "data"', "layer 'odd' .*one input"),
        ('type: "ReLU" bottom: "label"', "layer 'odd' reads"),
        ('type: "Slice" slice_param { axis: 0 }', "layer 'odd' .*axis: 0"),
        ('type: "Slice" top: "b" top: "c"', "layer 'odd' .*cannot cut an axis of size 2 into its 3"),
        ('type: "Reshape" reshape_param { shape { dim: 2 dim: -1 } }', "layer 'odd' .*reshaping the batch"),
        ('type: "Crop" bottom: "data" crop_param { offset: 1 }', "layer 'odd' .*does not fit"),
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
        (b"\x89HDF\r\n\x1a\n", "HDF5 weights"),
    ],
    ids=["other shapes", "other layers", "truncated", "hdf5"],
)
def test_wrong_weights_are_refused_with_the_layers_name(tmp_path, weights, message):
    with refuses(message):
        load(tmp_path, RESIDUAL, weights)


def layer(name, kind, bottom, extra=""):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{name}" {extra} }}\n'


def dense(name, bottom="data", outputs=3):
    return layer(name, "InnerProduct", bottom, f"inner_product_param {{ num_output: {outputs} bias_term: false }}")


PIXELS, DENSE = normal(4, 2, 6, 6), {name: [normal(3, 72, seed=seed) / 8] for seed, name in enumerate("abc", 1)}
SCORES = {name: PIXELS.reshape(4, -1) @ weight.T for name, (weight,) in DENSE.items()}


def cross_entropy(scores, labels):
    return -np.log(reference.softmax(scores)[range(len(labels)), labels])


@pytest.mark.parametrize(
    ("rest", "task"),
    [
        ("", "features"),
        (layer("loss", "EuclideanLoss", "a"), "regression"),
        (layer("p", "Softmax", "a"), "classification"),
        (layer("p", "Softmax", "a") + layer("flat", "Flatten", "p"), "classification"),
        (layer("p", "Softmax", "a") + layer("drop", "Dropout", "p"), "classification"),
        (
            layer("f", "Flatten", "a") + layer("p", "Softmax", "f") + layer("l", "SoftmaxWithLoss", "a"),
            "classification",
        ),
        (layer("x", "Split", "a", 'top: "y"') + layer("mute", "Silence", "y"), "features"),
        (layer("loss", "SoftmaxWithLoss", "a", "include { phase: TRAIN }"), "classification"),
        (layer("p", "Softmax", "a") + layer("loss", "SoftmaxWithLoss", "a"), "classification"),
    ],
)
def test_a_softmax_is_applied_once_and_only_where_caffe_has_one(tmp_path, rest, task):
    model = load(tmp_path, HEADER + dense("a") + rest, caffemodel(DENSE))
    assert model.task == task
    assert_close(model.predict(PIXELS), reference.softmax(SCORES["a"]) if task == "classification" else SCORES["a"])
    if task != "regression":
        loss = model.evaluate(timl.data.Dataset(PIXELS, [0, 1, 2, 0])).loss
        assert loss == pytest.approx(cross_entropy(SCORES["a"], [0, 1, 2, 0]).mean(), rel=1e-5)


def test_flattened_maps_of_probabilities_are_left_as_they_are_and_a_task_may_be_stated(tmp_path):
    model = load(tmp_path, HEADER + layer("p", "Softmax", "data") + layer("flat", "Flatten", "p"))
    assert_close(model.predict(PIXELS), (np.exp(PIXELS) / np.exp(PIXELS).sum(1, keepdims=True)).reshape(4, -1))
    stated = load(tmp_path, HEADER + dense("a"), caffemodel(DENSE), task="classification")
    assert_close(stated.predict(PIXELS), reference.softmax(SCORES["a"]))


def test_loss_weights_an_ignored_label_and_silence_are_honoured(tmp_path):
    ignoring = 'bottom: "label" loss_param { ignore_label: 9 }'
    text = (
        HEADER + dense("a") + dense("b") + dense("c") + dense("unused", outputs=2) + layer("mute", "Silence", "unused")
    )
    text += layer("main", "SoftmaxWithLoss", "a", ignoring)
    text += layer("side", "SoftmaxWithLoss", "b", f"{ignoring} loss_weight: 0.25")
    timl.save(tmp_path / "a.timl", load(tmp_path, text, caffemodel(DENSE)))
    model, data = timl.load(tmp_path / "a.timl"), timl.data.Dataset(PIXELS, [*SCORES["a"].argmax(1)[:3], 9])
    expected = {name: scores if name == "c" else reference.softmax(scores) for name, scores in SCORES.items()}
    assert_close(model.predict(PIXELS), expected)
    loss = (cross_entropy(SCORES["a"], data.labels[:3]) + cross_entropy(SCORES["b"], data.labels[:3]) / 4).mean()
    tuned, history = timl.fit(model, data, epochs=1, optimizer=optax.sgd(0.1), progress=False)
    assert [model.evaluate(data).loss, *history.loss] == pytest.approx([loss] * 2, rel=1e-5) and history.accuracy == [1]
    assert [np.array_equal(tuned.params[name]["weight"], DENSE[name][0]) for name in "abc"] == [False, False, True]


@pytest.mark.parametrize(("phase", "weight"), [("TRAIN", 0.75), ("TEST", 0.25)])
def test_the_training_phases_losses_of_one_blob_add_up(tmp_path, phase, weight):
    text = HEADER + dense("a") + layer("one", "SoftmaxWithLoss", "a", "loss_weight: 0.25")
    text += layer("two", "SoftmaxWithLoss", "a", f"loss_weight: 0.5 include {{ phase: {phase} }}")
    assert load(tmp_path, text).head_weights == (("a", weight),)


def test_only_the_softmax_of_a_deploy_net_is_fine_tuned(tmp_path):
    model = load(tmp_path, HEADER + dense("a") + layer("p", "Softmax", "a") + dense("b"), caffemodel(DENSE))
    tuned, _ = timl.fit(
        model.with_classes("x y".split()),
        timl.data.Dataset(PIXELS, [0, 1, 0, 1]),
        progress=False,
        optimizer=optax.sgd(0.1),
    )
    assert_close(tuned.predict(PIXELS)["b"], SCORES["b"])


def test_labels_may_come_first_and_the_weights_tell_the_channels(tmp_path):
    text = 'layer { type: "Data" top: "label" } layer { type: "Data" top: "data" }'
    text += layer("a", "Convolution", "data", "convolution_param { num_output: 2 kernel_size: 3 bias_term: false }")
    weights = caffemodel({"a": [normal(2, 1, 3, 3)]})
    assert load(tmp_path, text, weights, input_shape=(5, 5)).raw_shape == (1, 5, 5)
    with refuses("the mean has 2 channels, but the net takes 1"):
        load(tmp_path, text, weights, input_shape=(1, 5, 5), mean=[1, 2])
    with refuses("give the file that its `net` names"):
        load(tmp_path, 'net: "lenet.prototxt" base_lr: 0.01')


def test_a_loss_on_a_blob_that_the_net_goes_on_from_gets_a_head(tmp_path):
    text = HEADER + dense("a") + layer("loss", "SoftmaxWithLoss", "a") + layer("t", "TanH", "a")
    expected = {"a/output": reference.softmax(SCORES["a"]), "t": np.tanh(SCORES["a"])}
    assert_close(load(tmp_path, text, caffemodel(DENSE)).predict(PIXELS), expected)


def test_the_order_of_colours_is_read_from_the_files_or_must_be_stated(tmp_path):
    rest, weights = layer("a", "Scale", "data"), caffemodel({"a": [np.float32([1, 2, 3])]})
    source = 'layer { type: "ImageData" top: "data" image_data_param { new_height: 1 new_width: 1 } }'
    deploy, rgb = 'input: "data" input_shape { dim: 1 dim: 3 dim: 1 dim: 1 }', np.uint8([10, 20, 30])[:, None, None]
    assert load(tmp_path, source + rest, weights).predict(rgb).ravel().tolist() == [30, 40, 30]
    assert load(tmp_path, deploy + rest, weights, bgr=False).predict(rgb).ravel().tolist() == [10, 40, 90]
    with refuses("BGR or RGB; pass bgr=True or bgr=False"):
        load(tmp_path, deploy + rest, weights, mean=[104, 117, 123])


def test_floored_pooling_a_shared_slope_an_input_named_twice_and_another_size(tmp_path):
    text = 'input: "data" layer { type: "Input" top: "data" input_param { shape { dim: 1 dim: 2 dim: 6 dim: 6 } } }'
    text += layer("pool", "Pooling", "data", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }")
    text += layer("a", "PReLU", "pool", "prelu_param { channel_shared: true }")
    weights, x = caffemodel({"a": [np.array(0.5, "f")]}), -np.abs(PIXELS)
    maxima = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))
    assert_close(load(tmp_path, text, weights).predict(x), maxima / 2)
    resized = load(tmp_path, text, weights, mean=np.full((2, 6, 6), 7), input_shape=(9, 12))
    assert (resized.raw_shape, resized.transform.mean.tolist()) == ((2, 9, 12), [7, 7])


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
    model = load_caffe(folder / "cifar10_quick.prototxt", weights, mean=folder / "mean.binaryproto", bgr=False)
    assert model.evaluate(timl.data.load(reference_data / "cifar10" / "test").train).accuracy == pytest.approx(
        0.75, abs=0.025
    )
    assert load_caffe(folder / "cifar10_quick_train_test.prototxt", weights, bgr=False).transform == model.transform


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
    model = load_caffe(f"{path}.prototxt", f"{path}.caffemodel", bgr=False)
    x = normal(2, *model.raw_shape)
    outputs = model.predict(x)
    assert sorted(y.shape[1] for y in outputs.values()) == sizes
    assert_close((outputs, outputs["prob1"].sum(1).ravel()), (model.apply(x), np.ones(2)))


@pytest.mark.slow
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


def test_slice_crop_and_reshape(tmp_path):
    text = f"""{HEADER}
    layer {{ name: "cut" type: "Slice" bottom: "data" top: "a" top: "b" slice_param {{ axis: 3 slice_point: 4 }} }}
    layer {{ name: "halves" type: "Slice" bottom: "a" top: "c" top: "d" }}
    layer {{ name: "small" type: "Pooling" bottom: "b" top: "e" pooling_param {{ kernel_h: 4 kernel_w: 1 }} }}
    layer {{ name: "crop" type: "Crop" bottom: "d" bottom: "e" top: "f" crop_param {{ offset: 2 offset: 1 }} }}
    layer {{ name: "shape" type: "Reshape" bottom: "c" top: "g"
             reshape_param {{ shape {{ dim: 0 dim: -1 dim: 3 dim: 2 }} }} }}
    layer {{ name: "both" type: "Concat" bottom: "f" bottom: "g" top: "out" }}
    """
    x = normal(3, 2, 6, 6)
    expected = np.concatenate([x[:, 1:, 2:5, 1:3], x[:, :1, :, :4].reshape(3, 4, 3, 2)], 1)
    assert_close(load(tmp_path, text).apply(x), expected, 0)

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, needs_onnx_runtime, onnx_runtime, refuses, write_folder
from tests.interop.graphs import run
from tests.layers.cases import CASES, X
from tests.nets import Gate, busy_weights, every_layer
from timl_jax import layers as L
from timl_jax.data import Transform
from timl_jax.interop import export_onnx


def assert_exports(model, path, batches=(2,)):
    export_onnx(model, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnx_runtime().InferenceSession(path, providers=["CPUExecutionProvider"])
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
    proto = onnx.load(tmp_path / "a.onnx")
    assert (proto.opset_import[0].version, proto.ir_version) == (13, 7)


@pytest.mark.slow
@pytest.mark.parametrize("name", timl.models.BY_NAME)
def test_every_ready_made_net(tmp_path, name):
    net = timl.models.BY_NAME[name]()
    net = net.with_input_shape((67, 67)) if net.input_shape[1] > 67 else net
    assert_exports(timl.Model(net, *busy_weights(net), Transform(mean=128, scale=1 / 64)), tmp_path / "a.onnx")


def test_imported_models(reference_data, tmp_path):
    weights = sorted(reference_data.glob("caffe_*/**/*.caffemodel"))
    assert len(weights) == 9
    for path in weights:
        prototxt = path.with_name(f"{path.stem.split('_iter')[0]}.prototxt")
        assert_exports(timl.interop.load_caffe(prototxt, path, mean=128, scale=1 / 128, bgr=True), tmp_path / "a.onnx")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_layer_at_the_oldest_the_default_and_the_newest_opset(tmp_path, case):
    expected, path = case.meaning(reference.wide(X), **case.weights), tmp_path / "a.onnx"
    for opset in (11, 22, 13):
        export_onnx(case.model, path, opset=opset)
        onnx.checker.check_model(path, full_check=True)
        assert_close(run(path, X), [expected])
    assert_close(timl.interop.load_onnx(path).apply(X), expected)


def test_logits_and_a_fixed_batch(trained, digits, tmp_path):
    model, images, path = trained[0], digits.test.images[:2], tmp_path / "a.onnx"
    export_onnx(model, path, batch_size=2, logits=True)
    assert_close(run(path, np.float32(images)), [model.apply(model.transform(images))])
    assert [size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [2, 1, 8, 8]


@dataclasses.dataclass(frozen=True)
class Lookup(L.Layer):
    def init(self, key, shape):
        return {"table": jnp.zeros(2)}, {}

    def apply(self, params, state, context, x):
        return params["table"][(x > 0).astype(int)].at[:, 0].set(0), state

    def to_onnx(self, params, state, graph, x):
        chosen = graph.op("Where", graph.op("Greater", x, 0), *params["table"][::-1])
        return graph.op("Where", graph.per_channel(np.arange(graph.shapes[0][0]) > 0), chosen, 0)


@dataclasses.dataclass(frozen=True)
class HookedGate(Gate):
    def to_onnx(self, params, state, graph, x):
        return graph.op("Mul", x, graph.op("Sigmoid", graph.op("Mul", x, graph.per_channel(params["gain"]))))


@dataclasses.dataclass(frozen=True)
class WrongHook(Gate):
    kind: str = "Sigmoid"

    def to_onnx(self, params, state, graph, x):
        return graph.op("Mul", x, graph.op(self.kind, x))


@dataclasses.dataclass(frozen=True)
class TwiceRelu(L.Relu):
    def apply(self, params, state, context, x):
        return 2 * super().apply(params, state, context, x)[0], state


def with_layer(layer):
    net = timl.Net((2, 3, 4), [L.Conv(3, 1), layer])
    return timl.Model(net, *busy_weights(net), Transform(mean=128, scale=1 / 64))


@pytest.mark.parametrize("layer", [HookedGate(), Lookup()])
@needs_onnx_runtime
def test_a_users_layer_exports_through_its_hook(tmp_path, layer):
    assert_exports(with_layer(layer), tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Gate(name="mine"), "give its class a to_onnx"),
        (TwiceRelu(name="mine"), "give its class a to_onnx"),
        (WrongHook(name="mine"), "its to_onnx and its apply differ"),
        (WrongHook(kind="Nothing", name="mine"), "cannot run what its to_onnx writes"),
    ],
)
@needs_onnx_runtime
def test_a_users_layer_without_a_true_hook_is_refused_by_name(tmp_path, layer, message):
    with refuses(f"layer 'mine'.*{message}"):
        export_onnx(with_layer(layer), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


@needs_onnx_runtime
def test_int8_has_a_scale_for_each_filter_keeps_the_accuracy_and_comes_back_in(trained, digits, tmp_path):
    model, test, path = trained[0], digits.test, tmp_path / "a.onnx"
    export_onnx(model, path, int8=digits.train)
    proto = onnx.load(path)
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in proto.graph.initializer}
    steps = {arrays[n.input[0]].shape: arrays[n.input[1]].shape for n in proto.graph.node if n.input[0] in arrays}
    assert steps[6, 1, 3, 3] == (6,)
    # Signed weights on the image would overflow on a CPU without VNNI.
    assert {each.size: each.dtype for each in arrays.values() if each.size > 10} == {54: np.uint8, 540: np.int8}
    assert (proto.ir_version, len(proto.opset_import)) == (7, 1)
    (found,) = run(path, np.float32(test.images)).values()
    assert np.mean(found.argmax(1) == test.labels) > model.evaluate(test).accuracy - 0.01
    assert np.mean(timl.interop.load_onnx(path).predict(test.images).argmax(1) == found.argmax(1)) > 0.99


@needs_onnx_runtime
def test_the_command_scores_int8_on_images_that_neither_trained_nor_calibrated(trained, digits, tmp_path, cli):
    timl.save(saved := tmp_path / "a.timl", trained[0])
    result = cli("convert", saved, path := tmp_path / "a.onnx", "--int8", "digits")
    (found,) = run(path, np.float32(digits.test.images)).values()
    assert (result["split"], result["count"], result["bytes"]) == ("test", 359, path.stat().st_size)
    assert result["accuracy"] == np.mean(found.argmax(1) == digits.test.labels)
    assert result["float_accuracy"] == pytest.approx(trained[0].evaluate(digits.test).accuracy)
    write_folder(tmp_path / "images", digits.train[:50])
    result = cli("convert", saved, path, "--int8", tmp_path / "images")
    assert (result["split"], result["count"], result["calibrated"]) == ("training", 25, 25)
    export_onnx(trained[0], plain := tmp_path / "plain.onnx")
    assert cli("convert", plain, path, "--int8", tmp_path / "images")["split"] == "given"
    result = cli("convert", saved, path, "--int8", write_folder(tmp_path, digits.test[:40], ["flat"] * 10) / "flat")
    assert (result["count"], "accuracy" in result) == (20, False) and result["agreement"] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 9}, "opset must be between 11 and 22"),
        ({"batch_size": 0}, "batch_size"),
        ({"int8": True}, "int8 must be a Dataset"),
        ({"int8": timl.data.Dataset(np.zeros((2, 1, 8, 8), np.uint8), [0, 1]), "opset": 11}, "needs opset 13"),
    ],
)
def test_a_wrong_option_is_named(trained, tmp_path, options, message):
    with refuses(message):
        export_onnx(trained[0], tmp_path / "a.onnx", **options)


@needs_onnx_runtime
def test_int8_leaves_out_rare_extremes_only_where_that_helps(tmp_path):
    images, path = np.random.default_rng(0).uniform(0, 1, (512, 1, 1, 1)).astype("f"), tmp_path / "a.onnx"
    images[0] = 30
    errors = []
    for last in (L.Tanh(), L.Linear()):
        net = timl.Net((1, 1, 1), [L.Conv(1, 1, bias=False), last])
        model = timl.Model(net, {"conv1": {"weight": np.ones((1, 1, 1, 1), "f")}}, task="features")
        export_onnx(model, path, int8=timl.data.Dataset(images[:128], np.zeros(128)))
        errors.append(np.abs(run(path, images)[net.heads[0]] - model.predict(images)).max())
    # The whole range has steps of 30 / 255, and so errors of half that.
    assert errors[0] < 0.02 and errors[1] < 0.06

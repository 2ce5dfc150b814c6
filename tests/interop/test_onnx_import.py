import jax
import numpy as np
import onnx
import pytest
from PIL import Image

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, normal, refuses
from tests.interop.graphs import ZOO, graph, run, with_drawn_weights
from tests.nets import busy_weights
from timl_jax import layers as L
from timl_jax.data import Transform
from timl_jax.interop import export_onnx, load_onnx

X = 2 * normal(3, 4, 6, 8)
CONV = {"w": (4, 4, 3, 3), "b": (4,)}
FLAT_BY_SHAPE = """s = Shape(p) n = Gather(s, zero) u = Unsqueeze<axes=[0]>(n) to = Concat<axis=0>(u, rest)
    f = Reshape(p, to) y = Gemm<transB=1, alpha=0.5, beta=2.0>(f, w, b)"""
CONVNEXT = """i = Conv(x, k0) t = Transpose<perm=[0,2,3,1]>(i)
    m = ReduceMean<axes=[-1]>(t) c = Sub(t, m) q = Pow(c, two)
    v = ReduceMean<axes=[-1]>(q) e = Add(v, eps) r = Sqrt(e) n = Div(c, r) g = Mul(n, gain) h = Add(g, offset)
    p = MatMul(h, w) k = Add(b, p) d = Div(k, root) f = Erf(d) o = Add(f, one) a = Mul(k, o) z = Mul(a, half)
    back = Transpose<perm=[0,3,1,2]>(z) y = Add(back, x)"""
STRIDED = "m = GlobalAveragePool(x) f = Reshape(m, all) g = Gather(f, places) y = Relu(g)"
NUMBERS = {"two": 2.0, "eps": 1e-6, "root": 2**0.5, "one": 1.0, "half": 0.5}

# Each graph, and the layers that it must become.
GRAPHS = {
    "flatten by shape arithmetic": (
        graph(f"p = GlobalAveragePool(x) {FLAT_BY_SHAPE}", 9, zero=0, rest=[-1], w=(5, 4), b=(5,)),
        "GlobalMeanPool Dense Linear",
    ),
    "squeeze-excite with SiLU": (
        graph(
            """m = ReduceMean<axes=[2,3]>(x) c = Conv(m, w) s = Sigmoid(c) a = Mul(c, s) e = Conv(a, v)
            g = HardSigmoid(e) y = Mul(g, x)""",
            w=(2, 4, 1, 1),
            v=(4, 2, 1, 1),
        ),
        "GlobalMeanPool Conv Silu Conv HardSigmoid Multiply",
    ),
    "hard swish spelled out": (
        graph("a = Add(x, three) c = Clip<min=0.0, max=6.0>(a) m = Mul(x, c) y = Div(m, six)", 9, three=3.0, six=6.0),
        "HardSwish",
    ),
    "a curve that is nearly SiLU": (
        graph("a = Mul(x, k) s = Sigmoid(a) y = Mul(x, s)", k=1.001),
        "Power Sigmoid Multiply",
    ),
    "a ConvNeXt block": (
        graph(CONVNEXT, k0=(4, 4, 1, 1), gain=(4,), offset=(4,), w=(4, 4), b=(4,), **NUMBERS),
        "Conv LayerNorm Conv Gelu Add",
    ),
    "a shuffle and a split": (
        graph(
            """r = Reshape(x, groups) t = Transpose<perm=[0,2,1,3,4]>(r) s = Reshape(t, whole)
            a, b = Split<axis=1>(s, sizes) c = Relu(b) y = Concat<axis=1>(c, a)""",
            groups=[0, 2, 2, 6, 8],
            whole=[-1, 4, 6, 8],
            sizes=[1, 3],
        ),
        "ChannelShuffle Slice Slice Relu Concat",
    ),
    "group normalisation as PyTorch writes it": (
        graph(
            """r = Reshape(x, groups) n = InstanceNormalization(r, ones, zeros) s = Shape(x) z = Reshape(n, s)
            m = Mul(z, gain) y = Add(m, offset)""",
            groups=[0, 2, -1],
            ones=[1.0, 1.0],
            zeros=[0.0, 0.0],
            gain=(4, 1, 1),
            offset=(4, 1, 1),
        ),
        "GroupNorm Linear",
    ),
    "uneven padding before a convolution": (
        graph("p = Pad(x, pads) y = Conv<strides=[2,2]>(p, w, b)", pads=[0, 0, 0, 1, 0, 0, 1, 2], **CONV),
        "Conv Linear",
    ),
    "same padding": (
        graph(
            """c = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(x, w, b)
            y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2,3]>(c)""",
            **CONV,
        ),
        "Conv MeanPool",
    ),
    "a transposed convolution and ceil mode": (
        graph(
            """c = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,0], group=2>(x, w)
            y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)""",
            w=(4, 3, 3, 3),
        ),
        "ConvTranspose MaxPool",
    ),
    "upsample of opset 9": (graph('y = Upsample<mode="linear">(x, by)', 9, by=[1.0, 1.0, 2.0, 3.0]), "Resize"),
    "resize to the input's size": (
        graph(
            """p = MaxPool<kernel_shape=[2,3], strides=[2,3]>(x) s = Shape(x)
            y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(p, , , s)"""
        ),
        "MaxPool Resize",
    ),
    "nearest with ONNX's own rounding": (graph("y = Resize(x, , by)", by=[1.0, 1.0, 1.5, 0.5]), None),
    "softmax before opset 13": (graph("y = Softmax<axis=2>(x)", 11), None),
    "pixel shuffle": (graph('y = DepthToSpace<blocksize=2, mode="CRD">(x)'), "Reshape Transpose Reshape"),
    "a fixed batch of three": (
        graph("f = Reshape(x, to) y = MatMul(f, w)", shape="3,4,6,8", to=[3, -1], w=(192, 2)),
        None,
    ),
    "a fixed batch through as_strided": (
        graph(STRIDED, shape="3,4,6,8", all=[-1], places=np.arange(12).reshape(3, 4, 1, 1)),
        "GlobalMeanPool Relu",
    ),
    "attention over the channels": (
        graph(
            """m = ReduceMean<axes=[2,3], keepdims=0>(x) u = Unsqueeze(m, one) c = Conv<pads=[1,1]>(u, w)
            s = Sigmoid(c) r = Reshape(s, to) e = Shape(x) g = Expand(r, e) y = Mul(x, g)""",
            one=[1],
            w=(1, 1, 3),
            to=[0, -1, 1, 1],
        ),
        None,
    ),
    "a constant joined on": (
        graph("y = Concat<axis=1>(c, x)", shape="3,4,6,8", c=normal(1, 2, 6, 8).repeat(3, 0)),
        None,
    ),
    "adaptive pooling by tables": (
        graph(
            """t = Transpose<perm=[2,3,0,1]>(x) g = GatherND(t, places) b = Transpose<perm=[2,3,0,1]>(g)
            y = Where(mask, half, b)""",
            places=np.random.default_rng(0).integers(-6, 6, (3, 5, 2)),
            mask=np.arange(5) > 2,
            half=0.5,
        ),
        None,
    ),
    "LRN's pooling as PyTorch writes it": (
        graph(
            "u = Unsqueeze(x, one) p = Pad(u, pads) a = AveragePool<kernel_shape=[3,1,1]>(p) y = Squeeze(a, one)",
            one=[1],
            pads=[0, 0, 1, 0, 0, 0, 0, 1, 0, 0],
        ),
        None,
    ),
    "a product of weights": (
        graph("w = MatMul(a, b) c = Conv(x, w) y = Celu<alpha=0.5>(c)", a=(2, 4, 3, 1), b=(1, 3)),
        None,
    ),
    "two outputs": (graph("y = Relu(x) z = Conv(y, w, b)", outputs="y z", **CONV), None),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def by_head(model, outputs):
    return outputs if isinstance(outputs, dict) else {model.net.heads[0]: outputs}


@pytest.mark.parametrize(("proto", "kinds"), GRAPHS.values(), ids=GRAPHS)
def test_what_exporters_write_becomes_plain_layers_and_exports_again(path, proto, kinds):
    onnx.save(proto, path)
    model, expected = load_onnx(path, task="features"), run(path, X)
    assert_close(by_head(model, model.apply(X)), expected)
    assert kinds in (None, " ".join(type(layer).__name__ for layer in model.net.layers))
    export_onnx(model, path)
    assert_close(run(path, X), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v1"])
def test_zoo_graphs(path, name):
    onnx.save(with_drawn_weights(next(each for each in ZOO if name in each.name)), path)
    model, x = load_onnx(path), normal(1, 3, 224, 224)
    assert model.task == "classification"
    assert_close(by_head(model, model.apply(x)), run(path, x), 1e-4)
    assert not np.allclose(model.apply(x), model.apply(2 * x), rtol=1e-2)


def test_a_tensorflow_export_takes_channels_first(path):
    body = "t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w, b) y = Transpose<perm=[0,2,3,1]>(c)"
    onnx.save(graph(body, shape="N,6,8,4", **CONV), path)
    assert_close(load_onnx(path).apply(X), np.moveaxis(run(path, np.moveaxis(X, 1, -1))["y"], -1, 1))


def test_an_open_size_is_asked_for_and_a_stated_one_can_be_changed(path):
    for shape in ("N,4,H,W", "1,4,20,20"):
        onnx.save(graph("y = Conv(x, w)", shape=shape, w=CONV["w"]), path)
        if "H" in shape:
            with refuses("does not state its input's size; pass input_shape"):
                load_onnx(path)
        model = load_onnx(path, input_shape=(6, 8))
        assert_close(model.apply(X), reference.conv2d(X, normal(*CONV["w"], seed=1)))


def test_pooling_a_whole_image_still_does_at_another_size_and_a_fixed_reshape_is_named(path):
    onnx.save(graph("y = MaxPool<kernel_shape=[5,5]>(x)", shape="1,4,5,5"), path)
    assert_close(load_onnx(path, input_shape=(6, 8)).apply(X), X.max((2, 3), keepdims=True))
    onnx.save(graph("y = Reshape(x, to)", shape="1,4,5,5", to=[1, 20, 5]), path)
    with refuses(r"made for \(4, 5, 5\).*free height and width"):
        load_onnx(path, input_shape=(6, 8))


@pytest.mark.parametrize("outputs", ["y e", "e y"])
def test_an_embedding_beside_the_scores_is_only_an_output(path, outputs):
    body = "f = Flatten(x) e = MatMul(f, v) y = MatMul(e, w)"
    onnx.save(graph(body, outputs=outputs, v=normal(192, 7) / 30, w=(7, 3)), path)
    model, expected = load_onnx(path), run(path, X)
    assert_close(model.predict(X), expected | {"y": reference.softmax(expected["y"])})
    shapes = model.with_classes(["a", "b"]).net.shapes
    assert (model.task, shapes["y"], shapes["e"]) == ("classification", (2,), (7,))


@pytest.mark.slow
def test_an_imported_classifier_preprocesses_trains_and_saves(path, tmp_path, digits):
    body = "c = Conv(x, k) r = Relu(c) f = Flatten(r) g = Gemm<transB=1>(f, w) y = Softmax(g)"
    onnx.save(graph(body, shape="1,1,8,8", k=(8, 1, 3, 3), w=normal(3, 288) / 20), path)
    model, pixels = load_onnx(path, mean=100, scale=1 / 80), digits.test.images[:1]
    assert_close(model.predict(pixels), run(path, (pixels - np.float32(100)) / 80)["y"])
    tuned, _ = timl.fit(model.with_classes(digits.train.class_names), digits.train, epochs=4, progress=False)
    timl.save(tmp_path / "tuned.timl", tuned)
    assert timl.load(tmp_path / "tuned.timl").evaluate(digits.test).accuracy > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v3_small", "unet"])
def test_our_own_exports_come_back_with_their_meaning_and_weights(path, name):
    net, pixels = timl.models.BY_NAME[name]((3, 20, 28), 2), np.uint8(128 + 20 * normal(2, 3, 30, 33))
    transform = Transform(mean=[90, 100, 110], scale=1 / 60, resize=True, crop_fraction=0.9, interpolation="bicubic")
    model = timl.Model(net, *busy_weights(net), transform, ["a", "b"])
    export_onnx(model, path)
    back = load_onnx(path)
    assert (back.task, back.class_names) == (model.task, model.class_names)
    # The softmax has the name of the output, which was the last layer's.
    params = {name.removesuffix("_1") if name.startswith(net.heads) else name: x for name, x in back.params.items()}
    jax.tree.map(np.testing.assert_array_equal, params, model.params)
    assert_close(back.predict(pixels), model.predict(pixels))
    with refuses("normalises them itself; leave out mean and scale"):
        load_onnx(path, mean=128)


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(graph("y = Conv(x, w, b)", **CONV), path := folder / "net.onnx", **options)
    assert_close(load_onnx(path).apply(X), run(path, X)["y"])
    content, outside = (data := folder / "weights.bin").read_bytes(), tmp_path / "weights.bin"
    data.write_bytes(content[:-1])
    with refuses("'weights.bin' is truncated"):
        load_onnx(path)
    data.unlink()
    with refuses("weights.bin"):
        load_onnx(path)
    outside.write_bytes(content)
    data.symlink_to(outside)
    for location in ("weights.bin", "../weights.bin", str(outside)):
        proto = onnx.load(path, load_external_data=False)
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with refuses("outside the model's folder"):
            load_onnx(path)


def two_inputs():
    proto = graph("y = Add(x, z)")
    proto.graph.input.append(onnx.helper.make_tensor_value_info("z", 1, [1]))
    return proto


BAD = {
    "not supported: Atan, LSTM, vendor.Fast$": graph("a = LSTM(x) b = vendor.Fast(a) c = Atan(b) y = LSTM(c)"),
    "has a cycle": graph("a = Add(x, y) y = Relu(a)"),
    "reads 'ghost'": graph("y = Add(x, ghost)"),
    "two of its nodes write 'y'": graph("y = Relu(x) y = Tanh(x)"),
    "one input, the images, but has .*z": two_inputs(),
    "must be images": graph("y = Relu(x)", shape="N,7"),
    "opset 99 is not from 7 .*upgrade": graph("y = Relu(x)", 99),
    "opset 6 is not from 7": graph("y = Relu(x)", 6),
    "past the limit": graph("y = Relu(x)", shape="1,3,100000,100000"),
    "Resize.*factor must be between": graph("y = Resize(x, , by)", by=[1.0, 1.0, 1e9, 1e9]),
    "ConstantOfShape.*limit": graph("c = ConstantOfShape(s) y = Add(x, c)", s=[10**6, 10**6]),
    "Range.*limit": graph("c = Range(a, b, d) y = Add(x, c)", a=0.0, b=1e12, d=1.0),
    "MatMul.*limit": graph("c = ConstantOfShape(s) m = MatMul(c, c) y = Add(x, m)", s=[10**4, 10**4]),
    "Tile.*limit": graph("y = Tile(x, r)", r=[1, 1, 10**9, 1]),
    "Conv.*limit": graph("y = Conv<pads=[1000000000,0,0,0]>(x, w, b)", **CONV),
    "20,001 nodes": graph(" ".join(f"v{n} = Relu(x)" for n in range(20_000)) + " y = Relu(x)"),
    "across the batch": graph("y = ReduceMean<axes=[0]>(x)"),
    "mixing the examples": graph(STRIDED, shape="3,4,6,8", all=[-1], places=np.arange(12).reshape(4, 3).T),
    "mode 'cubic'": graph('y = Resize<mode="cubic">(x, , by)', by=[1.0, 1.0, 2.0, 2.0]),
    "eval mode": graph("y, m, v = BatchNormalization<training_mode=1>(x, b, b, b, b)", 15, b=(4,)),
    "needs weights": graph("y = Conv(x, w)", w=(4, 3, 3, 3)),
    "no attribute 'slope'": graph("y = LeakyRelu<slope=0.5>(x)"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_graph_that_cannot_be_a_net_is_one_line(path, message):
    onnx.save(BAD[message], path)
    with refuses(f"net.onnx.*{message}", ValueError):
        load_onnx(path)


def test_a_truncated_foreign_or_damaged_file_is_one_line(path):
    whole, rng = GRAPHS["a ConvNeXt block"][0].SerializeToString(), np.random.default_rng(0)
    for content in (b"", b"PK\x03\x04 a PyTorch archive", b"<html>", *(whole[:n] for n in range(1, len(whole), 37))):
        path.write_bytes(content)
        with refuses("net.onnx", ValueError):
            load_onnx(path)
    messages = []
    for place in rng.integers(len(whole), size=150):
        path.write_bytes(whole[:place] + bytes([rng.integers(256)]) + whole[place + 1 :])
        try:
            load_onnx(path)
        except timl.TimlError as error:
            messages.append(str(error))
    assert len(messages) > 75 and "\n" not in "".join(messages)


@pytest.mark.slow
def test_every_command_takes_an_onnx_file(path, tmp_path, cli, digits):
    net = timl.Net((1, 8, 8), [L.Conv(8, 3), L.Relu(), L.Dense(3)])
    export_onnx(timl.Model(net, *busy_weights(net), Transform(mean=100, scale=1 / 80), ["a", "b", "c"]), path)
    assert cli("summary", path)["parameters"] == 80 + 3 * 289
    trained = cli("train", "digits", "--net", path, "--epochs", 4, "--out", tmp_path / "a.timl")
    cli("convert", tmp_path / "a.timl", path, "--opset", 11, "--batch-size", 1)
    assert cli("eval", path, "digits")["accuracy"] == trained["accuracy"] > 0.9
    Image.fromarray(digits.test.images[0, 0]).save(tmp_path / "a.png")
    assert cli("predict", path, tmp_path / "a.png")["predictions"][0]["class"] == str(digits.test.labels[0])
    assert "are the same file" in cli("convert", path, path, fails=True)

import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, cpu_mesh, eager_and_jit, normal, refuses, tiny_net
from tests.nets import Gate, busy_weights, every_layer
from timl_jax import layers as L

KEY = jax.random.key(0)
PLAIN = timl.Net((2, 9, 8), [L.Conv(3, 3), L.Relu(), L.MaxPool(3, stride=2), Gate(), L.Dense(4)])


def by_hand(params, x):
    conv = reference.conv2d(x, params["conv1"]["weight"]) + params["conv1"]["bias"][:, None, None]
    pooled = reference.pool(np.maximum(conv, 0), (3, 3), (2, 2), ((0, 0), (0, 0)), True)[0]
    gated = pooled / (1 + np.exp(-params["gate1"]["gain"][:, None, None] * pooled))
    logits = gated.reshape(len(x), -1) @ params["dense1"]["weight"].T + params["dense1"]["bias"]
    return [conv, np.maximum(conv, 0), pooled, gated, logits]


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_a_net_with_a_users_layer_matches_numpy(self):
        (params, state), x = busy_weights(PLAIN), normal(3, 2, 9, 8)
        expected = by_hand(params, x)
        apply = self.variant(lambda x: PLAIN.apply(params, state, x)[0])
        assert_close([apply(x), jax.vmap(apply)(x)], [expected[-1]] * 2)
        activations = self.variant(PLAIN.activations)(params, state, x)
        assert_close([activations[layer.name] for layer in PLAIN.layers], expected)


def test_reordering_changes_no_gradient_and_perturb_gives_those_of_activations():
    (params, state), x = busy_weights(PLAIN), normal(3, 2, 9, 8)

    def total(params, perturb):
        return (PLAIN.apply(params, state, x, perturb=perturb)[0] ** 2).sum()

    in_order, deltas = jax.grad(total, (0, 1))(params, {"conv1": np.zeros((3, 3, 7, 6), "f")})
    assert_close(jax.grad(total)(params, None), in_order)
    assert_close(reference.conv2d(x, params["conv1"]["weight"], deltas["conv1"])[1], in_order["conv1"]["weight"])
    with refuses("perturb names 'conv9'"):
        total(params, {"conv9": 0.0})


@pytest.mark.slow
def test_every_built_in_layer_has_true_shapes_and_gradients():
    net = every_layer()
    assert {type(layer).__name__ for layer in net.layers} == set(L.__all__) - {
        "Context",
        "Layer",
        "OnnxGraph",
        "Quantize",
    }
    with jax.enable_x64():
        (params, state), x = jax.tree.map(np.float64, busy_weights(net)), normal(3, *net.input_shape, dtype=float)
        shapes = jax.eval_shape(net.activations, params, state, x)
        assert {name: y.shape[1:] for name, y in shapes.items()} == {
            layer.name: net.shapes[layer.name] for layer in net.layers
        }
        assert set(jax.eval_shape(net.apply, params, state, x)[0]) == {"side", "classes"}
        check_grads(
            jax.jit(lambda params: net.apply(params, state, x, train=True, key=KEY)[0]), (params,), order=1, eps=1e-7
        )


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_gives_the_same_gradients(axis_type):
    net, x, labels = tiny_net(), normal(8, 1, 8, 8), np.arange(8)
    params, state = busy_weights(net)
    gradient = jax.jit(jax.grad(lambda params, x, y: timl.cross_entropy(net.apply(params, state, x, train=True)[0], y)))
    expected = gradient(params, x, labels)
    with jax.set_mesh(cpu_mesh("batch", axis_type)):
        assert_close(gradient(params, *jax.device_put((x, labels), jax.P("batch"))), expected)


def test_batch_norm_trains_on_real_examples_and_tests_on_running_statistics():
    net, x = timl.Net((2, 3, 3), [L.BatchNorm(momentum=0.75)]), 3 + normal(5, 2, 3, 3)
    params, state = net.init(KEY)
    y, state = net.apply(params, state, x, train=True, mask=np.arange(5) < 3)
    mean, invstd = (each[:, None, None] for each in reference.batch_norm_stats(x[:3]))
    running = {"mean": x[:3].mean((0, 2, 3)) / 4, "variance": 0.75 + x[:3].var((0, 2, 3), ddof=1) / 4}
    assert_close((y, state["batchnorm1"]), ((x - mean) * invstd, running))
    expected = (x - running["mean"][:, None, None]) / np.sqrt(running["variance"][:, None, None] + 1e-5)
    assert_close(net.apply(params, state, x), (expected, state))


def test_dropout_needs_a_key_and_differs_by_layer_and_example():
    net, x = timl.Net((64,), [L.Dropout(name="a"), L.Dropout(name="b", inputs="input")]), np.ones((2, 64))
    outputs = net.apply({}, {}, x, train=True, key=KEY)[0]
    assert len({np.asarray(row).tobytes() for y in outputs.values() for row in y}) == 4
    with refuses("layer 'a' .* pass key="):
        net.apply({}, {}, x, train=True)


def test_a_built_in_layer_keeps_the_public_contract():
    x, w = normal(2, 3, 5, 5), normal(4, 3, 3, 3)
    y, _ = L.Conv(4, 3, bias=False).apply({"weight": w}, {}, L.Context(), jnp.asarray(x))
    assert_close(y, reference.conv2d(x, w))


@pytest.mark.parametrize("net", [every_layer(), PLAIN, timl.models.resnet18(), timl.models.lenet()], ids=repr)
def test_nets_are_values(net):
    copy = timl.Net.from_json(net.to_json())
    assert copy == net and len({copy, net}) == 1 and copy != dataclasses.replace(net, conv_method="lax")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([L.Conv(2, 9, name="wide")], "layer 'wide' .*larger than"),
        ([L.Dense(3), L.MaxPool(2)], "layer 'maxpool1' .*takes images"),
        ([L.Conv(2, 3), L.Add(inputs=["input", "conv1"])], "layer 'add1' .*one shape"),
        ([L.Relu(), L.Relu(inputs=["input", "relu1"])], "takes one input"),
        ([L.Relu(inputs="later"), L.Relu(name="later")], "reads 'later'"),
        ([L.Relu(name="a"), L.Relu(name="a")], "name of its own"),
        ([L.Conv(3, 1, groups=2)], "groups=2 must divide"),
        ([L.Dropout(2)], "rate must be"),
        ([L.Relu], "layer instances"),
        ([], "at least one layer"),
    ],
)
def test_a_mismatch_names_its_layer(layers, message):
    with refuses(message):
        timl.Net((2, 8, 8), layers)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"input_shape": [1], "layers": [{"type": "user.Nowhere"}]}', "'user.Nowhere' is unknown; define or import"),
        ('{"input_shape": [1], "layers": [{"type": "Dense", "units": 3}]}', "units"),
        ("[1, 2", "not a net's JSON"),
    ],
)
def test_bad_json_is_refused(text, message):
    with refuses(message):
        timl.Net.from_json(text)


def test_wrong_input_and_weights_are_named():
    params, state = busy_weights(PLAIN)
    with refuses(r"transpose them with \(0, 3, 1, 2\)"):
        PLAIN.apply(params, state, normal(1, 9, 8, 2))
    with refuses("layer 'dense1' needs params"):
        PLAIN.apply(params | {"dense1": {}}, state, normal(1, 2, 9, 8))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("lenet", 431_080),
        ("cifar10_quick", 145_578),
        ("cifar10_full", 89_578),
        ("alexnet", 60_965_224),
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("mobilenet_v3_small", 2_542_856),
        ("mobilenet_v3_large", 5_483_032),
        ("efficientnet_b0", 5_288_548),
        ("convnext_tiny", 28_589_128),
    ],
)
def test_famous_nets_have_their_published_sizes(name, parameters):
    assert f"{parameters:,} parameters" in repr(getattr(timl.models, name)().summary())


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 5, 90), (3, 224, 224)])
def test_small_fits_any_image(shape):
    assert timl.models.small(shape, 7).output_shape == (7,)


def test_the_summary_counts_multiply_adds_and_escapes_names():
    net = timl.Net((2, 5, 5), [L.Conv(4, 3, groups=2, name="<b>"), L.Dense(2)])
    assert [row[-2:] for row in net.summary().rows] == [(40, 4 * 9 * 9), (74, 72)]
    assert "&lt;b&gt;" in net._repr_html_() and "<b>" not in net._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("net", [tiny_net(), timl.models.lenet(), timl.models.small(), timl.models.vgg()], ids=repr)
def test_memory_is_ordered_as_the_allocator_levels(net):
    with jax.default_device("cpu"):  # on a GPU, any of the three may include a library's workspace
        training, testing, pooled = net.memory(32)
    assert training > testing > pooled
    feature_maps = [
        net.shapes[layer.name] for layer in net.layers if not isinstance(layer, L.Relu | L.Dropout | L.BatchNorm)
    ]
    assert testing >= 4 * 32 * sum(map(np.prod, feature_maps))


@pytest.mark.parametrize("wrong", [None, "x", [[]], {}, [None, None], 1e400, {"kind": "constant"}, 10**400])
def test_a_wrong_value_anywhere_in_the_json_is_one_line(wrong):
    net = every_layer()
    whole = json.loads(net.to_json())
    for place, entry in [(None, whole), *enumerate(whole["layers"])]:
        for key in entry:
            fields = json.loads(net.to_json())
            (fields if place is None else fields["layers"][place])[key] = wrong
            optional = wrong is None and key in (
                "stride",
                "factor",
                "alignment",
                "offset",
                "start",
                "stop",
                "low",
                "high",
            )
            if not optional and (key, wrong) not in [("name", "x"), ("stride", 10**400), ("stop", 10**400)]:
                with refuses("."):
                    timl.Net.from_json(json.dumps(fields))


@pytest.mark.parametrize(
    "layer",
    [
        L.Conv(1, 3, padding=300_000_000, stride=300_000_000),
        L.Conv(1, 3, padding="same", dilation=300_000_000),
        L.Conv(1, 3, padding=60_000),
        L.ConvTranspose(1, 3, stride=300_000_000),
        L.Upsample(10**6),
        L.LRN(10**9),
    ],
)
def test_a_size_past_the_limits_is_refused_at_once(layer):
    with refuses("past the limit|between 1 and"):
        timl.Net((1, 8, 8), [layer])


@pytest.mark.parametrize("depth", [100, 900, 10**5])
def test_deep_nesting_is_one_line(depth):
    with refuses("nested|not a net's JSON"):
        timl.Net.from_json(f'{{"input_shape": {"[" * depth}{"]" * depth}, "layers": []}}')

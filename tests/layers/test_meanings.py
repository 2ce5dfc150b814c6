import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, cpu_mesh, eager_and_jit, normal, refuses
from tests.layers.cases import CASES, X, standardized
from tests.nets import busy_weights
from timl_jax import layers as L

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_values_and_slopes_match_float64(case):
    model, weights, direction = case.model, jax.tree.map(reference.wide, case.weights), normal(*X.shape, seed=1)
    expected = case.meaning(reference.wide(X), **weights)
    cotangent = normal(*expected.shape, seed=2)

    @jax.jit
    def both(x):
        y, backward = jax.vjp(model.apply, x)
        return y, backward(cotangent)[0]

    y, gradient = both(X)
    assert_close(y, expected, 2e-6)
    if not isinstance(case.layers[0], L.Quantize):
        ends = [case.meaning(X + step * reference.wide(direction), **weights) for step in (1e-7, -1e-7)]
        slope = ((ends[0] - ends[1]) * cotangent).sum() / 2e-7
        assert abs((reference.wide(gradient) * direction).sum() - slope) < 1e-5 * np.linalg.norm(gradient)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.pytorch])
def test_the_meanings_are_pytorchs(name):
    torch, case = pytest.importorskip("torch"), CASES[name]
    x, weights = jax.tree.map(reference.wide, (X, case.weights))
    found = case.pytorch(torch.nn.functional, *jax.tree.map(torch.tensor, [x]), **jax.tree.map(torch.tensor, weights))
    assert_close(found.numpy(), case.meaning(x, **weights), 1e-7)


MIXED = timl.Net(
    X.shape[1:],
    [
        *(
            L.GroupNorm(3),
            L.Silu(),
            L.LayerNorm(name="trunk"),
            L.GlobalMeanPool(keepdims=True),
            L.HardSigmoid(name="g"),
        ),
        *(L.Multiply(inputs=["trunk", "g"]), L.Resize(size=(9, 5), method="bilinear"), L.Pad(1, mode="reflect")),
        *(L.ChannelShuffle(2), L.Gather([3, 1, 1]), L.Crop(6), L.Reduce("max", [1]), L.Transpose((2, 0, 1))),
    ],
)


def mixed_gradient(params, x):
    return jax.grad(lambda params: jnp.sin(MIXED.apply(params, {}, x)[0].astype(float)).sum())(params)


class VariantsTest(chex.TestCase):
    @eager_and_jit
    def test_each_example_alone_gives_its_share_of_the_gradient(self):
        params = busy_weights(MIXED)[0]
        shares = self.variant(jax.vmap(mixed_gradient, (None, 0)))(params, X[:, None])
        with jax.enable_x64():
            expected = jax.jit(mixed_gradient)(*jax.tree.map(np.float64, (params, X)))
        assert_close(jax.tree.map(lambda leaf: leaf.sum(0), shares), expected)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_gives_the_same_gradients(axis_type):
    params, gradient = busy_weights(MIXED)[0], jax.jit(mixed_gradient)
    expected = gradient(params, X)
    with jax.set_mesh(cpu_mesh("batch", axis_type)):
        assert_close(gradient(params, jax.device_put(X, jax.P("batch"))), expected)


def test_bfloat16_stays_close():
    apply = functools.partial(MIXED.apply, *busy_weights(MIXED), X)
    assert_close(apply(compute_dtype=jnp.bfloat16), apply(), 3e-2)


@pytest.mark.parametrize(("layer", "groups", "axes"), [(L.GroupNorm(2), 2, (2, 3, 4)), (L.LayerNorm(), 1, 2)])
def test_a_large_mean_costs_a_normalisation_little(layer, groups, axes):
    net, x = timl.Net(X.shape[1:], [layer]), X + 1e3
    assert_close(net.apply(*net.init(jax.random.key(0)), x)[0], standardized(reference.wide(x), groups, axes), 2e-5)


@pytest.mark.parametrize("layer", [L.Relu6(), L.Silu(), L.Gelu(), L.HardSwish(), L.HardSigmoid(), L.Clip(0, 1)])
@pytest.mark.parametrize("before", [[], [L.Scale()]], ids=["alone", "fused"])
def test_activations_keep_nan_and_bear_huge_values(layer, before):
    net = timl.Net((3, 1, 1), [*before, layer])
    x, weights = np.float32([np.nan, -1e30, 1e30]).reshape(1, 3, 1, 1), net.init(jax.random.key(0))
    y, backward = jax.vjp(lambda x: net.apply(*weights, x)[0], x)
    top = {L.Relu6: 6, L.HardSigmoid: 1, L.Clip: 1}.get(type(layer), 1e30)
    np.testing.assert_allclose(y.ravel(), [np.nan, 0, top], rtol=1e-6)
    np.testing.assert_allclose(backward(jnp.ones_like(y))[0].ravel()[1:], [0, top > 6], rtol=1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([L.GroupNorm(4)], "groups=4 must divide its 6"),
        ([L.Resize()], "state its output's size once"),
        ([L.Resize(2, size=4)], "state its output's size once"),
        ([L.Resize(0.01)], "its output's size"),
        ([L.Resize(2, method="bicubic")], "method must be"),
        ([L.Pad(7, mode="reflect")], "reflect padding"),
        ([L.Crop(8)], "does not fit"),
        ([L.Slice(4, 2)], "leaves nothing"),
        ([L.Reshape(-1)], "to must be a tuple of integers"),
        ([L.Reduce("mean", 1)], "axes must be a tuple of integers"),
        ([L.Pad(1, value=None)], "value must be a number"),
        ([L.Clip("a")], "low must be a number"),
        ([L.Gather([6])], "places"),
        ([L.Transpose((0, 0, 1))], "each axis"),
        ([L.GlobalMeanPool(name="flat"), L.Multiply(inputs=["input", "flat"])], r"\(channels, 1, 1\)"),
    ],
)
def test_a_mistake_is_named(layers, message):
    with refuses(message):
        timl.Net(X.shape[1:], layers)


def test_a_unet_takes_any_size_with_the_same_weights():
    net = timl.models.unet((3, 32, 32), 4)
    other = net.with_input_shape((3, 50, 70))
    assert other == timl.models.unet((3, 50, 70), 4) and other.weight_shapes == net.weight_shapes
    assert jax.eval_shape(other.apply, *net.weight_shapes, normal(2, 3, 50, 70))[0].shape == (2, 4, 50, 70)
    with refuses("layer 'conv2'"):
        timl.models.lenet().with_input_shape((1, 8, 8))

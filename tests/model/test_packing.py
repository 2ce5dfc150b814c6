"""`predict`, with its packed weights, against the net as it is written."""

import gc
import weakref

import jax
import numpy as np
import pytest

import timl_jax as timl
from tests.helpers import assert_close, compilations, cpu_mesh, normal, tiny_net
from tests.nets import Gate, busy_weights, every_layer
from timl_jax import layers as L
from timl_jax.kernels import _bridge
from timl_jax.model import _prepared
from timl_jax.net._packing import pack_net

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="weights are packed only on a CPU")

NET = timl.Net(
    (3, 18, 13),
    [
        *(L.Conv(18, 3, padding=1), L.BatchNorm(), L.Relu(), L.MaxPool(2, ceil_mode=False, name="trunk")),
        *(L.Conv(18, 5, padding=2, groups=18, bias=False), L.BatchNorm(affine=False), L.Silu(name="wide")),
        *(L.GlobalMeanPool(keepdims=True), L.Conv(18, 1), L.Sigmoid(name="gate"), L.Multiply(inputs=["gate", "wide"])),
        *(L.Conv(18, 1), L.Scale(name="branch"), L.Add(inputs=["trunk", "branch"], name="sum")),
        *(L.Multiply(inputs=["sum", "gate"]), L.Conv(12, 3, groups=3), L.Gelu(), L.MeanPool(3, stride=2), Gate()),
        *(L.Conv(5, 1, bias=False), L.BatchNorm(name="side")),
        *(L.Dense(9, inputs="sum"), L.BatchNorm(), L.HardSwish(), L.Dense(4, name="main")),
    ],
)


def placed(net, seed=0):
    return timl.Model(net, *jax.device_put(busy_weights(net, seed)), task="features")


def as_written(model, x):
    with jax.enable_x64():
        return model.net.apply(*jax.tree.map(np.float64, model.weights), np.float64(x))[0]


def test_each_convolution_takes_in_the_steps_around_it():
    steps, _ = pack_net(NET, placed(NET).weights, NET.heads, 2, _bridge.cpu_target(), jax.devices()[0])
    others = [type(step.layer).__name__ for step in steps if type(step.layer).__name__ != "PackedConv"]
    assert others == ["GlobalMeanPool", "Sigmoid", "Gate"] and len(steps) == 11


@pytest.mark.parametrize("net, batch", [(NET, 1), (NET, 3), (every_layer(), 2)])
def test_outputs_match_float64(net, batch):
    model, x = placed(net), normal(batch, *net.input_shape)
    assert_close(model.predict(x), as_written(model, x), 1e-4)
    assert model in _prepared._entries


def test_a_nan_reaches_only_its_own_image():
    model, x = placed(NET), normal(3, *NET.input_shape)
    x[1, 0, 5, 5] = np.nan
    assert np.isnan(model.predict(x)["main"]).any(1).tolist() == [False, True, False]


def test_weights_that_change_in_place_are_packed_again_with_no_compiling():
    model, x = placed(tiny_net()), normal(2, 1, 8, 8)
    other, host = placed(tiny_net(), 1), jax.tree.map(np.array, model)
    first = model.predict(x), host.predict(x)
    model.params["conv1"]["weight"], model.state["batchnorm1"] = (
        other.params["conv1"]["weight"],
        other.state["batchnorm1"],
    )
    host.params["dense1"]["bias"] += 1
    with compilations() as compiled:
        found = model.predict(x), other.predict(x), host.predict(x)
    assert not compiled
    assert_close(found, [as_written(model, x), as_written(other, x), first[1] + 1])


def test_renamed_weights_are_noticed_and_a_mesh_does_no_harm():
    model, x = placed(tiny_net()), normal(2, 1, 8, 8)
    model.predict(x)
    norm = model.params["batchnorm1"]
    model.params["batchnorm1"] = dict(zip(reversed(norm), norm.values(), strict=True))
    assert_close(model.predict(x), expected := as_written(model, x))
    with jax.set_mesh(cpu_mesh("batch")):
        assert_close(model.predict(x), expected)


def test_packed_weights_go_with_their_model_or_when_there_are_too_many(monkeypatch):
    def store(model):
        model.predict(normal(2, 1, 8, 8))
        return weakref.ref(next(iter(_prepared._entries[model].values())).weights.store)

    models = [placed(tiny_net(), seed) for seed in range(4)]
    stores = [store(models[0])]
    monkeypatch.setattr(_prepared, "_MOST_BYTES", 3 * stores[0]().nbytes)
    stores += [store(models[n]) for n in (1, 2, 0, 3)]
    del models[3]
    gc.collect()
    assert [each() is not None for each in stores] == [True, False, True, True, False]

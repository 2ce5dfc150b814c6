import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, compilations, normal, refuses


def test_device_ids():
    assert timl.devices() == jax.devices()
    last = len(jax.devices()) - 1
    for name in (last, str(last), f"{jax.default_backend()}:{last}"):
        assert timl.device(name) == jax.devices()[last]
    assert timl.device("cpu") == jax.devices("cpu")[0]


@pytest.mark.parametrize("device_id", [-1, 99, "tpu:7", "cpu:-1", "abacus", 1.0, None, True])
def test_an_unknown_device_lists_those_that_exist(device_id):
    with refuses(r"no device .*the devices are 0 \(", ValueError):
        timl.device(device_id)


def test_operators_run_where_their_inputs_live():
    x, w = timl.put((normal(1, 1, 4, 4), normal(1, 1, 3, 3)), "cpu:3")
    results = [timl.conv2d(x, w), timl.max_pool(x, 2), timl.remainder(x, 2), timl.vector.fill(x, 1)]
    results += [*timl.batch_norm_stats(x), timl.allocate((2, 3), device_id="cpu:3")]
    assert all(result.devices() == {jax.devices("cpu")[3]} for result in results)


def test_freeing_a_copy_leaves_the_original():
    original = jnp.arange(3)
    timl.free({"copy": (copy := timl.put(original))})
    assert copy.is_deleted() and original.tolist() == [0, 1, 2]


def test_the_timer_waits_for_the_device():
    x, slow = normal(300, 300), jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: jnp.tanh(y @ x), x))
    for _ in range(2):
        with timl.Timer() as timer:
            y = slow(x)
        assert y.is_ready() and timer.microseconds > 0


def test_a_plan_gives_shapes_and_workspace_and_never_compiles_again():
    x, w = normal(2, 3, 16, 16), normal(4, 3, 3, 3)
    conv = timl.plan(timl.conv2d, jax.ShapeDtypeStruct(x.shape, x.dtype), w, method="im2col", device_id="cpu:1")
    assert conv.output.shape == (2, 4, 14, 14) and conv.workspace_bytes >= 4 * 27 * 2 * 14 * 14
    with compilations() as compiled:
        y = conv(x, w)
    assert not compiled and y.devices() == {jax.devices("cpu")[1]}
    assert_close(y, reference.conv2d(x, w))
    with refuses("make another plan"):
        conv(x[:1], w)


def test_a_plan_checks_first_and_keeps_scalars_width_and_donation():
    with refuses("rank 2 to 8"):
        timl.plan(timl.batch_norm_stats, normal(3))
    assert timl.plan(timl.batch_norm_stats, normal(3, 5)).output.invstd.shape == (5,)
    modulo = timl.plan(timl.remainder, wide := np.array([2**32 + 5]), 7)
    assert modulo(wide).item() == modulo(wide, 7).item() == 2
    with refuses("make another plan"):
        modulo(wide, 8)
    x = jnp.arange(4.0)
    assert timl.plan(timl.remainder_inplace, x, 3)(x).tolist() == [0, 1, 2, 0] and x.is_deleted()
    assert timl.plan(timl.dropout, key := jax.random.key(0), normal(4), 1.0)(key, normal(4)).mask.sum() == 0


def test_importing_changes_nothing_and_loads_nothing_optional():
    program = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import timl_jax
assert before == (dict(os.environ), {name: jax.config.values[name] for name in before[1]})
assert not {"matplotlib", "sklearn", "onnx", "google.protobuf", "torch", "llvmlite"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_public_names_are_documented_and_keep_the_conventions():
    modules = [
        timl,
        timl.blas,
        timl.vector,
        timl.random,
        timl.init,
        timl.data,
        timl.layers,
        timl.models,
        timl.plot,
        timl.interop,
    ]
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
            if inspect.isfunction(value) and "key" in (parameters := list(inspect.signature(value).parameters)):
                assert parameters[0] == "key", name


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with refuses(r'pip install ".\[demo\]"', ImportError):
        timl.data.load("digits")

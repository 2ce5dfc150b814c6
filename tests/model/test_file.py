import dataclasses
import json
import os
import zlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import timl_jax as timl
from tests.helpers import refuses
from tests.nets import Gate, busy_weights
from timl_jax import layers as L


@pytest.fixture
def model(trained):
    return trained[0]


def test_a_saved_model_is_the_same_model(model, tmp_path):
    timl.save(tmp_path / "a.timl", model)
    loaded = timl.load(tmp_path / "a.timl", device_id="cpu:2")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    chex.assert_trees_all_equal(*jax.device_get((loaded, model)))
    assert jax.tree.leaves(loaded)[0].devices() == {jax.devices("cpu")[2]}


def test_saving_keeps_permissions_and_replaces_only_files(model, tmp_path):
    (tmp_path / "plain").touch()
    timl.save(path := tmp_path / "a.timl", model)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    timl.save(path, model)
    assert path.stat().st_mode & 0o777 == 0o640
    os.mkfifo(tmp_path / "pipe")
    with refuses("a device or a pipe", OSError):
        timl.save(tmp_path / "pipe", model)


def test_bfloat16_transposed_arrays_odd_names_and_a_users_layer_round_trip(tmp_path):
    net = timl.Net(
        (1, 3, 3),
        [L.Conv(2, 1, padding=(1, (0, 1)), bias=None, name="a/b"), Gate(2.0, name="a"), L.Dense(4, name="é.%")],
    )
    params, state = busy_weights(net)
    params = jax.tree.map(lambda leaf: np.asfortranarray(leaf.astype(jnp.bfloat16)), params)
    timl.save(tmp_path / "a.timl", timl.Model(net, params, state))
    loaded = timl.load(tmp_path / "a.timl")
    assert loaded.net == net
    chex.assert_trees_all_equal(loaded.weights, (params, state), strict=False)
    chex.assert_trees_all_equal_dtypes(loaded.params, params)


def test_the_three_levels(model, digits, tmp_path):
    path, optimizer = tmp_path / "a.timl", optax.adam(1e-3)
    timl.save(path, model, level="structure")
    assert (timl.load(path).net, timl.load(path).class_names) == (model.net, model.class_names)
    with refuses("structure only"):
        timl.load(path).predict(digits.test)
    with refuses("no training state"):
        timl.load_train_state(path, optimizer)
    step, batch = jax.jit(timl.make_train_step(model.net, optimizer)), (digits.test.images[:4], digits.test.labels[:4])
    state, _ = step(timl.TrainState.create(*model.weights, optimizer, jax.random.key(3)), *batch)
    timl.save(path, model, level="state", train_state=state)
    restored = timl.load_train_state(path, optimizer)
    assert restored.key == state.key
    chex.assert_trees_all_equal(step(restored, *batch)[0][:4], step(state, *batch)[0][:4])
    chex.assert_trees_all_equal(timl.load(path).params, state.params)
    with refuses("another optimiser"):
        timl.load_train_state(path, optax.sgd(0.1, 0.9))


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["timl_jax"])
    tensors = safetensors.numpy.load_file(path)
    change(header, tensors)
    del header["header_checksum"]
    header["header_checksum"] = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    safetensors.numpy.save_file(tensors, path, {"timl_jax": json.dumps(header)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"), "checksum"),
        (lambda path: safetensors.numpy.save_file({"a": np.ones(1)}, path), "not a timl-jax model"),
        (lambda path: rewrite(path, lambda header, _: header.update(format=99)), "format 99, newer"),
        (lambda path: rewrite(path, lambda header, _: header.pop("transform")), "corrupt header"),
        (lambda path: rewrite(path, lambda header, _: header["net"]["layers"][0].update(type="os.system")), "unknown"),
        (
            lambda path: rewrite(path, lambda _, tensors: tensors.pop("state/batchnorm1/mean")),
            "lacks state/batchnorm1/mean",
        ),
        (
            lambda path: rewrite(path, lambda _, tensors: tensors.update({"params/dense1/bias": np.ones(3)})),
            "dense1/bias with shape",
        ),
        (lambda path: rewrite(path, lambda header, _: header["task"].update(units=2)), "uses 'units'.*upgrade"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"1e-05", b"1e-01")), "header does not match"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1)), "checksum"),
        (lambda path: safetensors.numpy.save_file({}, path, {"timl_jax": "[" * 10**5}), "corrupt header"),
        (lambda path: path.unlink(), "does not exist"),
    ],
)
def test_a_damaged_file_is_refused_by_name(model, tmp_path, damage, message):
    timl.save(path := tmp_path / "mine.timl", model)
    damage(path)
    with refuses(f"mine.timl.*{message}", OSError):
        timl.load(path)


def test_no_flipped_bit_of_the_header_changes_the_model(tmp_path):
    net = timl.Net((1, 2, 2), [L.BatchNorm(), L.Dense(2)])
    model = timl.Model(net, *busy_weights(net), timl.data.Transform(mean=[3], scale=0.25), ["cat", "dog"])
    timl.save(path := tmp_path / "a.timl", model)
    content, opened = path.read_bytes(), 0
    for place in range(8 + int.from_bytes(content[:8], "little")):
        for bit in (place % 8, (place + 3) % 8, 0):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :])
            try:
                loaded = timl.load(path)
            except timl.TimlError:
                continue
            opened += 1  # as when 1e-05 becomes 1E-05
            chex.assert_trees_all_equal(loaded, model)
    assert opened < 5


def test_weights_of_eight_bits_are_named(tmp_path):
    header = json.dumps({"conv1.weight": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"ab")
    for read in (timl.load, lambda path: timl.models.resnet18(weights=path)):
        with refuses("conv1.weight as F8_E4M3"):
            read(path)


def test_a_path_that_cannot_be_written_or_read_is_one_line(model, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("loop", "symbolic links"),
        ("x" * 300, "too long"),
        ("pipe", "a pipe"),
        ("pipe/a", "directory"),
    ]:
        for act in (lambda path: timl.save(path, model), timl.load):
            with refuses(message, OSError):
                act(tmp_path / name)


def define(name, body, module="notebook"):
    """Run a cell that defines a layer, and give a model that has it."""
    names = {"__name__": module, "L": L, "jnp": jnp}
    exec(
        f"class {name}(L.Layer):\n def init(self, key, shape): return {{'w': jnp.ones(())}}, {{}}\n"
        f" def apply(self, params, state, context, x): return {body}, state",
        names,
    )
    return timl.Model(timl.Net((1, 1, 2), [names[name](name="own")]), {"own": {"w": np.float32(-2)}}, task="features")


def predicted(path, **options):
    return timl.load(path, **options).predict(np.float32([[[-1, 7]]])).ravel().tolist()


@pytest.mark.parametrize("module", ["notebook", "other"])
def test_layers_of_one_name_are_told_apart(tmp_path, module):
    timl.save(tmp_path / "plain", define("Clip", "jnp.maximum(x, 0)"))
    timl.save(tmp_path / "capped", define("Clip", "jnp.clip(x, 0, 6)", module))
    define("Clip", "x.missing")
    assert (predicted(tmp_path / "plain"), predicted(tmp_path / "capped")) == ([0, 7], [0, 6])


@pytest.mark.parametrize("other", ["jnp.minimum(x * abs(params['w']), 50)", "jnp.minimum(x * params['w'], 200)"])
def test_layers_that_differ_only_for_negative_weights_or_large_values_are_told_apart(tmp_path, other):
    timl.save(tmp_path / "a", saved := define("Bound", "jnp.minimum(x * params['w'], 50)"))
    define("Bound", other)
    assert timl.load(tmp_path / "a").net == saved.net


def test_a_cell_may_be_run_again_and_a_class_may_move(tmp_path):
    timl.save(path := tmp_path / "a.timl", define("Twice", "2 * x"))
    again = define("Twice", "x + x")
    assert timl.load(path).net == again.net == timl.Net.from_json(again.net.to_json())
    timl.layers._contract.REGISTRY["user.Twice"].clear()  # as in a new process
    define("Twice", "2 * x", "library")
    assert predicted(path) == [-2, 14]


def test_a_class_that_computes_something_else_is_refused_unless_it_is_stated(tmp_path):
    timl.save(path := tmp_path / "a.timl", define("Gain", "2 * x"))
    timl.layers._contract.REGISTRY["user.Gain"].clear()
    (layer,) = define("Gain", "3 * x").net.layers
    with refuses(r"layer 'own' was saved from notebook.Gain.*layers=\[Gain\]"):
        timl.load(path)
    assert predicted(path, layers=[type(layer)]) == [-3, 21]


def test_json_names_the_module_and_without_it_two_classes_are_refused():
    first, second = (define("Shift", f"x + {n}", f"module{n}").net for n in (1, 2))
    assert [timl.Net.from_json(net.to_json()) for net in (first, second)] == [first, second]
    with refuses("any of 'module1.Shift', 'module2.Shift'"):
        timl.Net.from_json('{"input_shape": [2], "layers": [{"type": "user.Shift"}]}')


def test_models_that_saw_other_images_are_still_one_kind_of_tree(model):
    other = dataclasses.replace(model, trained_on=type(model.trained_on)())
    assert len(model.trained_on.digests) == 1438 and jax.tree.structure(other) == jax.tree.structure(model)

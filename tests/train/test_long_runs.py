import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import timl_jax as timl
from tests.helpers import assert_close, refuses
from tests.train.program import OPTIMIZER, train
from timl_jax import layers as L
from timl_jax.model._model_file import ModelFile
from timl_jax.train import _run

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(*arguments, cache=None):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    if cache:
        environment |= {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-m", "tests.train.program", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def undisturbed():
    return train()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    rng, killed, alone = random.Random(0), tmp_path / "killed", tmp_path / "alone"
    with started(alone, cache=tmp_path / "cache") as process:
        assert process.wait(300) == 0
    for during_a_save in (False, True, False, True):
        before = killed.exists() and killed.stat().st_mtime_ns
        with started(killed, cache=tmp_path / "cache") as process:
            while process.poll() is None and (killed.exists() and killed.stat().st_mtime_ns) == before:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.1))
            while during_a_save and process.poll() is None and not list(tmp_path.glob(".killed.*")):
                pass
            process.kill()
            assert process.wait() == -signal.SIGKILL
    with started(killed, cache=tmp_path / "cache") as process:
        assert process.wait(300) == 0
    chex.assert_trees_all_equal(ModelFile(killed).tensors, ModelFile(alone).tensors)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "cache", "killed"]


@pytest.mark.slow
@pytest.mark.parametrize("at_a_prompt", [True, False])
def test_ctrl_c_is_checkpointed_and_returns_only_at_a_prompt(tmp_path, monkeypatch, undisturbed, at_a_prompt):
    path, kept = tmp_path / "checkpoint", _run.cached_program

    def interrupting(*static, **options):
        def interrupted(*arguments):
            result = program(*arguments)
            if result[0].step == 10:
                signal.raise_signal(signal.SIGINT)
            return result

        interrupted.lower = (program := kept(*static, **options)).lower
        return interrupted

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    with monkeypatch.context() as patch:
        patch.setattr(_run, "cached_program", interrupting)
        patch.setattr(_run, "_CALL_SECONDS", 0)
        if at_a_prompt:
            patch.setattr(sys, "ps1", ">>> ", raising=False)
            _, history = train(checkpoint=path)
            assert history.interrupted and len(history.step_loss) == 10
        else:
            with pytest.raises(KeyboardInterrupt):
                train(checkpoint=path)
    assert timl.load_train_state(path, OPTIMIZER).step == 10
    with refuses("unfinished run, 1 of 3 epochs.*resume=True.*overwrite=True"):
        train(checkpoint=path)
    with refuses("its seed was 0, and is now 1"):
        train(checkpoint=path, resume=True, seed=1)
    model, history = train(checkpoint=path, resume=True)
    chex.assert_trees_all_equal(model, undisturbed[0])
    assert vars(history) | {"seconds": 0} == vars(undisturbed[1]) | {"seconds": 0}


INTERRUPTED_WHILE_COMPILING = """
import os, signal, sys, threading, jax, timl_jax as timl
from timl_jax.cli import run

signal.signal(signal.SIGINT, signal.default_int_handler)
compile = jax.stages.Lowered.compile

def interrupted(lowered):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    return compile(lowered)

jax.stages.Lowered.compile = interrupted
if sys.argv[1] == "train":
    run()
data = timl.data.load("digits").train
timl.save(sys.argv[-1], timl.fit(timl.models.small((1, 8, 8)), data)[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("words", "status"), [(["train", "digits", "--out"], 130), ([], -signal.SIGINT)])
def test_ctrl_c_while_compiling_exits_as_interrupted_and_replaces_nothing(tmp_path, words, status):
    (out := tmp_path / "good.timl").write_bytes(b"a good model")
    result = subprocess.run([sys.executable, "-c", INTERRUPTED_WHILE_COMPILING, *words, out], capture_output=True)
    assert result.returncode == status, result.stderr
    assert out.read_bytes() == b"a good model" and list(tmp_path.iterdir()) == [out]


@pytest.mark.slow
def test_overwrite_starts_afresh_and_a_saved_model_is_not_taken_for_a_checkpoint(tmp_path, undisturbed):
    timl.save(path := tmp_path / "model", undisturbed[0])
    with refuses("a saved model, not a checkpoint"):
        train(checkpoint=path)
    assert train(checkpoint=path, overwrite=True)[1].loss == undisturbed[1].loss


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, undisturbed):
    path, limits = tmp_path / "checkpoint", resource.getrlimit(resource.RLIMIT_FSIZE)
    train(checkpoint=path, callback=lambda model, history: True)
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with refuses("cannot write .*checkpoint", OSError):
            train(checkpoint=path, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    assert train(checkpoint=path, resume=True)[1].loss == undisturbed[1].loss


@pytest.mark.parametrize(
    ("bad_update", "message"), [(5, "step 6: the loss is nan"), (8, "step 8: a weight is not finite")]
)
def test_divergence_names_its_step_and_is_never_saved(digits, tmp_path, bad_update, message):
    optimizer = optax.sgd(lambda count: jnp.where(count + 1 == bad_update, jnp.nan, 0.01))
    with refuses(message):
        timl.fit(
            timl.Net((1, 8, 8), [L.Dense(10)]),
            digits.train[:32],
            optimizer=optimizer,
            checkpoint=tmp_path / "c",
            progress=False,
        )
    state = timl.load_train_state(tmp_path / "c", optimizer)
    assert state.step == 4
    chex.assert_tree_all_finite(state.params)


@pytest.mark.slow
@pytest.mark.parametrize("device_id", [["cpu:0", "cpu:1", "cpu:2", "cpu:3"], "cpu:2"])
def test_devices_give_the_same_curve(undisturbed, device_id):
    model, history = train(device_id=device_id)
    assert history.step_loss == pytest.approx(undisturbed[1].step_loss, rel=1e-4)
    assert history.accuracy == undisturbed[1].accuracy
    assert_close(model, undisturbed[0], 1e-4)
    assert jax.tree.leaves(model)[0].devices() == {timl.device(device_id if device_id == "cpu:2" else "cpu:0")}


@pytest.mark.slow
def test_two_processes_give_the_same_curve_and_one_writes(tmp_path, undisturbed):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with started(tmp_path / "0", port, 0) as first, started(tmp_path / "1", port, 1) as second:
        assert first.wait(300) == second.wait(300) == 0
    assert ModelFile(tmp_path / "0").tensors["step_loss"] == pytest.approx(undisturbed[1].step_loss, rel=1e-4)
    assert not (tmp_path / "1").exists()

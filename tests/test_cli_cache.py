"""The command line's cache of compiled code."""

import json
import os
import subprocess
import sys

import pytest

import timl_jax as timl
from tests.helpers import write_folder
from timl_jax.cli import _code_cache
from timl_jax.kernels import _machine

# The command, which also counts what LLVM and XLA really compile.
PROGRAM = """
import atexit, sys, jax
from timl_jax import cli
from timl_jax.kernels._machine import Machine
seen, compile = [], Machine._compile
Machine._compile = lambda *arguments: seen.append("kernel") or compile(*arguments)
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_misses") and seen.append("program"))
atexit.register(lambda: print(*sorted(set(seen)), file=sys.stderr))
cli.run()
"""


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_damage_costs_only_time(tmp_path, trained, digits):
    timl.save(tmp_path / "model", trained[0])
    words = [
        sys.executable,
        "-c",
        PROGRAM,
        "predict",
        tmp_path / "model",
        write_folder(tmp_path / "in", digits.test[:2]),
    ]
    settings = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    settings |= {"TIML_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}

    def run():
        done = subprocess.run([*words, "--json"], env=settings, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), done.stderr.split()

    first, second = run(), run()
    assert first[1] == ["kernel", "program"] and second == (first[0], [])
    for path in tmp_path.glob("compiled-*/*"):
        if path.suffix != ".json":
            content = path.read_bytes()
            path.write_bytes(content[:100] + bytes(64) + content[164:])
    assert run() == first


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIML_CACHE_DIR", str(tmp_path))
    return _code_cache._folder()


def test_only_the_newest_recorded_files_stay(folder, monkeypatch):
    for age, name in enumerate(["new", "older", "oldest"]):
        (folder / name).write_text(name)
        os.utime(folder / name, (1000 - age,) * 2)
    _code_cache._record(folder, {})
    (folder / "unrecorded").write_text("")
    monkeypatch.setattr(_code_cache, "_MOST_FILES", 2)
    assert list(_code_cache._sweep(folder)) == ["new", "older"] and len(list(folder.iterdir())) == 3
    (folder / "checksums.json").write_text("[1")
    assert not _code_cache._sweep(folder) and len(list(folder.iterdir())) == 1


def test_another_machines_folder_or_a_shared_one_is_not_used(folder, tmp_path, monkeypatch):
    folder.chmod(0o777)
    assert _code_cache._folder() is None
    monkeypatch.setattr(_machine.host(), "identity", "another CPU")
    assert _code_cache._folder() not in (None, folder)
    (tmp_path / "file").touch()
    for root in ("", tmp_path / "file"):
        monkeypatch.setenv("TIML_CACHE_DIR", str(root))
        with _code_cache.keeping_compiled():
            assert _machine.host().folder is None

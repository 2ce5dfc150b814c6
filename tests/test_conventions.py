"""What holds for the whole of the public API, and the checks that hold it."""

import builtins
import doctest
import inspect
import subprocess
import symtable
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float

import timl_jax as timl
from tests import examples, shapes
from tests.helpers import assert_close

MODULES = [timl, *filter(inspect.ismodule, (getattr(timl, name) for name in timl.__all__))]
PUBLIC = {
    name if module is timl else f"{module.__name__.removeprefix('timl_jax.')}.{name}": member
    for module in MODULES
    for name in module.__all__
    if callable(member := getattr(module, name)) and member.__module__.startswith("timl_jax")
}


def test_every_public_name_has_an_example_that_a_user_can_paste():
    assert len(PUBLIC) > 170
    for name, member in PUBLIC.items():
        source = "".join(example.source for example in doctest.DocTestParser().get_examples(member.__doc__))
        assert source, f"{name} has no example"
        # A doctest also sees its own module's names, which a user does not.
        symbols = symtable.symtable(source, name, "exec").get_symbols()
        needed = {each.get_name() for each in symbols if not each.is_local()}
        assert needed <= {*examples.NAMES, *vars(builtins)}, name


def test_a_call_that_breaks_its_annotations_fails():
    @shapes.watch
    def first_rows(x: Float[Array, "rows cols"], count) -> Float[Array, "rows cols"]:
        return x[:count]

    assert first_rows(jnp.ones((2, 3)), 2).shape == (2, 3)
    with pytest.raises(AssertionError, match="return of"):
        first_rows(jnp.ones((2, 3)), 1)
    with pytest.raises(AssertionError, match="x of"):
        first_rows(jnp.ones((2, 3), int), 2)


@pytest.mark.parametrize("function", [timl.conv2d, timl.max_pool_with_indices, timl.blas.gemm, timl.Net.apply])
def test_the_operators_are_held_to_theirs(function):
    assert sys.monitoring.get_local_events(shapes.TOOL, inspect.unwrap(function).__code__)


def test_a_small_probability_counts_as_much_as_a_large_one():
    assert_close(np.array([1 - 1e-8, 1.00001e-8]), np.array([1 - 1e-8, 1e-8]))
    with pytest.raises(AssertionError):
        assert_close(np.array([1 - 1e-8, 2e-8]), np.array([1 - 1e-8, 1e-8]))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--require-reference-data"], 1)])
def test_published_files_may_be_required(options, status, monkeypatch):
    monkeypatch.delenv("TIML_REFERENCE_DATA", raising=False)
    command = [sys.executable, "-m", "pytest", "-n0", "tests/data/test_images.py::test_published_jpegs", *options]
    assert subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True).returncode == status


def test_an_option_that_is_given_by_place_gets_pythons_own_error():
    with pytest.raises(TypeError, match="takes 2 positional arguments but 3"):
        timl.correlate2d(jnp.ones((3, 3)), jnp.ones((2, 2)), "same")

"""Settings for the tests and the doctests alike."""

import os
from pathlib import Path

import jax
import pytest

from tests import examples, shapes

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers share one GPU
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
shapes.watch_package("timl_jax")


@pytest.fixture(scope="session")
def reference_data():
    if "TIML_REFERENCE_DATA" not in os.environ:
        pytest.skip("TIML_REFERENCE_DATA is not set")
    return Path(os.environ["TIML_REFERENCE_DATA"])


@pytest.fixture(autouse=True)
def _doctest_surroundings(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs.update(examples.NAMES)
        examples.prepare("".join(example.source for example in request.node.dtest.examples), request)


def pytest_addoption(parser):
    parser.addoption(
        "--require-reference-data", action="store_true", help="fail any test of published files that skips"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-reference-data"):
        reason = report.longrepr[-1]
        if "reference_data" in item.fixturenames or "TIML_REFERENCE_DATA" in reason:
            report.outcome, report.longrepr = "failed", f"The reference data is required. {reason}"
    return report

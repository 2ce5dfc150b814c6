import json

import jax
import pytest
from hypothesis import HealthCheck, settings

import timl_jax as timl
from tests.helpers import tiny_net
from timl_jax.cli import main

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _leave_the_users_cache_alone(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIML_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of live programs would pass the system's limit on memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def digits():
    return timl.data.load("digits")


@pytest.fixture(scope="session")
def trained(digits):
    return timl.fit(tiny_net(), digits.train, epochs=12, learning_rate=0.02, progress=False)


@pytest.fixture
def cli(capfd):
    """Run a command with --json. It gives the result or, with fails=True, the one line of its error."""

    def run(*words, fails=False):
        status = main([*map(str, words), "--json"])
        out, err = capfd.readouterr()
        assert bool(status) == fails, err
        if not fails:
            return json.loads(out)
        assert not out and "Traceback" not in err and err.count("timl: ") == 1
        assert err.splitlines()[-1].startswith("timl: ")
        return err.splitlines()[-1]

    return run

"""The files in `format_1` were written by the last release of that format, with the results that it gave."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import optax
import pytest

import timl_jax as timl
from tests.helpers import assert_close, refuses, write_folder
from tests.train.program import train
from timl_jax import layers as L
from timl_jax.data import Dataset, Transform

OLD = Path(__file__).with_name("format_1")
RESULTS = json.loads((OLD / "results.json").read_text())
NET = timl.Net((1, 8, 8), [L.MeanPool(2), L.Dense(10)])


@pytest.fixture
def numbers(digits):
    """Standardised images with one-hot floats, which format 1 took for a regression."""
    return Dataset(
        ((digits.train.images[:100] - 78.0) / 96).astype("f"), np.eye(10, dtype="f")[digits.train.labels[:100]]
    )


def test_a_classifier_opens_whole_and_is_saved_again(digits, tmp_path):
    model, state = timl.load(OLD / "state.timl"), timl.load_train_state(OLD / "state.timl", optax.adam(0.01))
    recorded = json.loads((OLD / "state.json").read_text())
    timl.save(tmp_path / "new.timl", model)
    chex.assert_trees_all_equal(again := timl.load(tmp_path / "new.timl"), model)
    assert_close(again.predict(digits.test.images[:2]), [np.array(recorded["probabilities"])])
    assert (int(state.step), again.class_names, again.task) == (
        recorded["step"],
        digits.test.class_names,
        "classification",
    )
    assert again.trained_on.old_split.seed == 5


def test_a_regression_keeps_its_outputs_and_learns_its_range(numbers, digits):
    model = timl.load(OLD / "numbers.timl")
    assert model.task == "regression"
    assert_close(model.predict(numbers.images[:2]), [np.array(RESULTS["numbers_predictions"])])
    with refuses("values like those of its training"):
        model.predict(digits.test)


def test_checkpoints_resume_and_still_refuse_another_run(numbers, tmp_path):
    path = shutil.copy(OLD / "own_optimizer.checkpoint", tmp_path)
    assert train(checkpoint=path, resume=True)[1].loss == pytest.approx(RESULTS["own_optimizer"], rel=1e-4)
    options = {"epochs": 3, "progress": False, "resume": True}
    options["checkpoint"] = shutil.copy(OLD / "numbers.checkpoint", tmp_path)
    for data, change, message in [
        (numbers[::-1], {}, "training data"),
        (numbers, {"transform": Transform(mirror="random")}, "transform"),
        (numbers, {"validation": numbers}, "validation set"),
    ]:
        with refuses(f"the {message} changed"):
            timl.fit(NET, data, **options, **change)
    timl.fit(NET, numbers, **options, callback=lambda model, history: True)  # it is now of format 2
    assert timl.fit(NET, numbers, **options)[1].loss == pytest.approx(RESULTS["numbers"], rel=1e-4)


def test_a_fine_tuning_resumes_with_the_defaults_that_it_began_with(digits, tmp_path):
    options = {"checkpoint": shutil.copy(OLD / "tuning.checkpoint", tmp_path), "resume": True, "progress": False}
    _, history = timl.fit(timl.load(OLD / "state.timl"), digits.train[:300], epochs=3, freeze="conv1", **options)
    assert history.loss == pytest.approx(RESULTS["tuning"], rel=1e-4)


def test_the_held_out_part_is_known_in_the_same_folder_and_never_guessed(cli, digits, tmp_path):
    folder, old, new = write_folder(tmp_path / "set", digits.train[:100]), OLD / "held_out.timl", tmp_path / "new.timl"
    result = cli("eval", old, folder)
    assert {name: result[name] for name in ("count", "loss")} == pytest.approx(RESULTS["held_out"], rel=1e-4)
    assert cli("train", folder, "--net", old, "--out", new, "--epochs", 1)["count"] == 20
    write_folder(folder, digits.train[:101])
    for words in (["eval", old, folder], ["train", folder, "--net", old]):
        assert "has changed since it was split" in cli(*words, fails=True)
    assert cli("eval", new, folder)["count"] == 21

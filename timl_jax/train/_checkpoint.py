"""A run's progress, and the file that it resumes from."""

import dataclasses
from typing import Any

import jax
import numpy as np

from timl_jax import _checks, _interrupts
from timl_jax._errors import ArgumentError, FileError, FormatError, cure
from timl_jax._files import PathLike, as_path, check_writable, remove_partial
from timl_jax._tasks import TaskName
from timl_jax.layers.internal import Arrays
from timl_jax.model import Model, ModelFile, Totals, TrainState, write_model
from timl_jax.train._history import History
from timl_jax.train._recipe import Recipe
from timl_jax.train._settings import RATES, Settings
from timl_jax.train._step import TrainStep


@dataclasses.dataclass
class Progress:
    """All that a run has done so far.

    Attributes:
        totals: the `Totals` of each step of the current epoch.
        seconds: the time that those steps took.
        best: with `keep_best`, the (params, state) of the best epoch.
    """

    state: TrainState
    history: History = dataclasses.field(default_factory=History)
    totals: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, len(Totals._fields)), np.float32))
    seconds: float = 0.0
    best: tuple[Arrays, Arrays] | None = None


class Checkpoint:
    """A model file of level "state" that also holds a `Progress`, and the settings that it belongs to."""

    def __init__(self, path: PathLike, epochs: int, resume: bool, overwrite: bool, seconds: float) -> None:
        check_writable(path)
        if jax.process_index() == 0:
            remove_partial(path)
        self.path, self.epochs, self.seconds, self.record = path, epochs, seconds, dict[str, Any]()
        self.saved = None if overwrite or not as_path(path).exists() else self._read(resume)
        # A run that began under format 1 could not state its task, and its targets may suggest another today.
        self.unstated_task: TaskName | None = None
        if self.saved is not None:
            header = self.saved.header
            self.unstated_task = header["task"]["name"] if header["format"] == 1 else header["run"]["unstated_task"]

    @classmethod
    def at(cls, path: PathLike | None, epochs: int, resume: bool, overwrite: bool, seconds: float) -> Checkpoint | None:
        """Check the options of `fit`, and open the checkpoint that they name, if any."""
        _checks.within("checkpoint_seconds", seconds, 0)
        if resume and path is None:
            raise ArgumentError("resume needs the checkpoint to resume from")
        if resume and overwrite:
            raise ArgumentError("pass either resume or overwrite, not both")
        return None if path is None else cls(path, epochs, resume, overwrite, seconds)

    @property
    def batch_size(self) -> int | None:
        """That of the run that is to be resumed, if there is one."""
        return None if self.saved is None else self.saved.header["run"]["settings"]["batch size"]

    def recipe(self, model: Model) -> Recipe | None:
        """Give the recipe of the run that is to be resumed, if there is one."""
        if self.saved is None:
            return None
        run = self.saved.header["run"]
        if unknown := set(run.get("recipe", ())) - {field.name for field in dataclasses.fields(Recipe)}:
            raise FormatError(f"{self.path} uses {min(unknown)!r}, which is newer than this version; upgrade timl-jax")
        return Recipe.of_run(run, run["settings"].get(RATES), model)

    def _read(self, resume: bool) -> ModelFile | None:
        """Give the file to resume from, or None to start afresh if that loses nothing."""
        overwrite = cure("overwrite=True", "--overwrite")
        try:
            file = ModelFile(self.path)
            if not (run := file.header["run"]):
                raise FormatError(f"{self.path} is a saved model, not a checkpoint")
        except FormatError as error:
            raise FormatError(f"{error}; choose another path, or pass {overwrite}") from None
        done = len(run["history"]["loss"])
        if resume and done > self.epochs:
            raise ArgumentError(f"cannot resume {self.path}: it has done {done} epochs, more than {self.epochs}")
        if not resume and done < run["epochs"] and not run["history"].get("stopped_early"):
            raise FileError(
                f"{self.path} holds an unfinished run, {done} of {run['epochs']} epochs; continue it with "
                f"{cure('resume=True', '--resume')}, or discard it with {overwrite}"
            )
        return file if resume else None

    def open(self, settings: Settings) -> tuple[Model, TrainStep, Progress | None]:
        """Give the model and the step to go on with, and the progress to resume from if there is any."""
        file, self.saved, model, step = self.saved, None, settings.model, settings.step
        self.record = settings.record()
        if file is None:
            return model, step, None
        if differences := settings.differences(self.record, file):
            raise ArgumentError(
                f"cannot resume {self.path}, which is of another run: {'; '.join(differences)}. "
                f"Undo that, or start afresh with {cure('overwrite=True', '--overwrite')}"
            )
        saved, run = file.model(model.net), file.header["run"]
        # The weights that were passed may be the checkpoint's own, and the run still began with the first ones.
        self.record["probes"] |= run.get("probes", {})
        history = History(**run["history"])
        history.step_loss, history.interrupted = file.tensors["step_loss"].tolist(), False
        best = file.tree("best", model.net.weight_shapes) if history.best_epoch else None
        with _interrupts.deferred():
            state = file.train_state(saved, step.optimizer)
        progress = Progress(state, history, file.tensors["totals"], run["seconds"], best)
        # A shuffling iterable gives other statistics each time, so the saved normalisation holds.
        normalisation = {"mean": saved.transform.mean, "scale": saved.transform.scale}
        step = dataclasses.replace(step, transform=dataclasses.replace(settings.transform, **normalisation))
        transform = dataclasses.replace(model.transform, **normalisation)
        seen = model.trained_on.including(saved.trained_on.digests, *saved.trained_on.sizes)
        return dataclasses.replace(model, transform=transform, trained_on=seen), step, progress

    def write(self, model: Model, progress: Progress) -> None:
        """Replace the file. Only the first process writes."""
        if jax.process_index() == 0:
            history: Any = vars(progress.history) | {"step_loss": []}
            run = {"epochs": self.epochs, **self.record, "history": history, "seconds": progress.seconds}
            run["unstated_task"] = self.unstated_task
            step_loss = np.array(progress.history.step_loss, np.float32)
            trees = {"best": progress.best, "totals": progress.totals, "step_loss": step_loss}
            write_model(self.path, model, "state", progress.state, run, **trees)

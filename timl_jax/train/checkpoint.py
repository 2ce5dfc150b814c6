"""A run's progress, and the file that it resumes from."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from timl_jax._errors import ArgumentError, FileError, FormatError
from timl_jax._files import PathLike, as_path, check_writable, remove_partial
from timl_jax.model.file import ModelFile, write_model
from timl_jax.model.model import Model
from timl_jax.model.objective import Totals
from timl_jax.model.state import TrainState
from timl_jax.train.history import History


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
    best: Any = None


class Checkpoint:
    """A model file of level "state" that also holds a `Progress`, and the settings that it belongs to."""

    def __init__(self, path: PathLike, model: Model, epochs: int, settings: Mapping[str, Any]) -> None:
        self.path, self.model, self.epochs, self.settings = (path, model, epochs, json.loads(json.dumps(settings)))
        model.net.to_json()  # a net that cannot be saved fails now, not after an epoch
        check_writable(path)

    def open(self, optimizer: Any, resume: bool, overwrite: bool) -> Progress | None:
        """Give the progress to resume from, or None to start afresh if that loses nothing."""
        if jax.process_index() == 0:
            remove_partial(self.path)
        if overwrite or not as_path(self.path).exists():
            return None
        try:
            file = ModelFile(self.path)
            if not (run := file.header.get("run")):
                raise FormatError(f"{self.path} is a saved model, not a checkpoint")
        except FormatError as error:
            raise FormatError(
                f"{error}; choose another checkpoint path, or pass overwrite=True (--overwrite)"
            ) from None
        history = History(**run["history"])
        if not resume:
            if len(history) < run["epochs"]:
                raise FileError(
                    f"{self.path} holds an unfinished run, {len(history)} of {run['epochs']} epochs; continue it with "
                    "resume=True (--resume), or discard it with overwrite=True (--overwrite)"
                )
            return None
        for name, value in self.settings.items():
            if (saved := run["settings"].get(name)) != value:
                raise ArgumentError(f"cannot resume {self.path}: its {name} was {saved}, and is now {value}")
        # A shuffling iterable gives other statistics each time, so the saved normalisation holds.
        self.model = dataclasses.replace(self.model, transform=file.model.transform)
        history.step_loss, history.interrupted = file.tensors["step_loss"].tolist(), False
        best = file.tree("best", self.model.net.weight_shapes) if history.best_epoch else None
        return Progress(file.train_state(optimizer), history, file.tensors["totals"], run["seconds"], best)

    def write(self, progress: Progress) -> None:
        """Replace the file. Only the first process writes."""
        if jax.process_index() == 0:
            history: Any = vars(progress.history) | {"step_loss": []}
            run = {"epochs": self.epochs, "settings": self.settings, "history": history, "seconds": progress.seconds}
            step_loss = np.array(progress.history.step_loss, np.float32)
            trees = {"best": progress.best, "totals": progress.totals, "step_loss": step_loss}
            write_model(self.path, self.model, "state", progress.state, run, **trees)

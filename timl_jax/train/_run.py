"""The epochs of a training run: calls to the compiled loop, validation, checkpoints and interrupts."""

import contextlib
import copy
import ctypes
import dataclasses
import math
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from timl_jax import _interrupts
from timl_jax._display import note, progress_bar, untimed
from timl_jax._errors import DivergenceError
from timl_jax._programs import cached_program
from timl_jax.data import Dataset
from timl_jax.data.internal import as_batches
from timl_jax.model import MEASURES, Model, Totals, evaluate_checked
from timl_jax.train._checkpoint import Checkpoint, Progress
from timl_jax.train._feed import Feed, StepBlock
from timl_jax.train._history import History
from timl_jax.train._loop import all_finite, run_steps
from timl_jax.train._settling import settled
from timl_jax.train._step import Dials, TrainStep
from timl_jax.train._stopping import Stopping

if TYPE_CHECKING:
    from tqdm import tqdm

# A call pays for its scratch memory afresh, so it should be long; Ctrl-C waits for it, so not too long.
_CALL_SECONDS = 3.0


@dataclasses.dataclass
class Run:
    """A training run, which takes `progress` forward."""

    model: Model
    step: TrainStep
    dials: Dials
    feed: Feed
    progress: Progress
    stopping: Stopping
    checkpoint: Checkpoint | None
    compiled: bool = False
    latest: Model | None = None
    steps_a_call: int = 1
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        progress, placement = self.progress, self.feed.placement
        with _interrupts.deferred():
            progress.state = placement.replicate(progress.state)
            progress.best = placement.own(placement.replicate(progress.best))
        progress.history.stopped_early = self.stopping.out_of_patience(progress.history)

    def finish(self, show: bool) -> tuple[Model, History]:
        """Train until the last epoch, the patience, the callback or an interrupt ends it."""
        history = self.progress.history
        first, total = len(history), self.stopping.epochs * self.feed.source.steps
        try:
            with progress_bar(show, total=total, initial=len(history.step_loss), unit="step", desc="compiling") as bar:
                while len(history) < self.stopping.epochs and not history.stopped_early:
                    self._train_epoch(bar)
                    # The first time, this compiles too.
                    with untimed(bar) if len(history) == first else contextlib.nullcontext():
                        self._end_epoch(bar)
                    if self._told_to_stop():
                        break
            return self._result(), history
        except KeyboardInterrupt:
            history.interrupted = True
            with contextlib.suppress(KeyboardInterrupt), _interrupts.deferred():
                if history.step_loss:
                    self._save()
            note(f"interrupted after step {len(history.step_loss)} of {total}")
            # A script would go on to use, and perhaps to save, a model that is not finished.
            if not _interrupts.at_a_prompt():
                raise
        return self._result(), history

    def _told_to_stop(self) -> bool:
        """Ask the callback, which gets copies that it may change or donate."""
        if self.stopping.callback is None:
            return False
        params, running = self.feed.placement.own_copy((model := self._current()).weights)
        model = dataclasses.replace(model, params=params, state=running)
        return bool(self.stopping.callback(model, copy.deepcopy(self.progress.history)))

    def _train_epoch(self, bar: tqdm) -> None:
        progress, epoch = self.progress, len(self.progress.history)
        started = time.perf_counter() - progress.seconds
        with contextlib.closing(self.feed.blocks(epoch, len(progress.totals))) as blocks:
            for block in blocks:
                todo = block.todo
                while todo:
                    todo = todo[self._call(block, todo[: self.steps_a_call], bar) :]
                    progress.seconds = time.perf_counter() - started
                    bar.set_description(f"epoch {epoch + 1}/{self.stopping.epochs}", refresh=False)
                    bar.set_postfix(loss=f"{Totals(*progress.totals.T).means()[0]:.4f}", refresh=False)
                    bar.update(len(progress.history.step_loss) - bar.n)
                    if self.checkpoint and time.monotonic() - self.saved_at >= self.checkpoint.seconds:
                        self._save()

    def _call(self, block: StepBlock, steps: range, bar: tqdm) -> int:
        """Run some steps of a block, and return how many."""
        progress, bounds = self.progress, (np.int32(steps.start), np.int32(steps.stop))
        arguments = progress.state, self.dials, *block[:3], *bounds
        program = cached_program(run_steps, self.step, self.feed.placement, donated=(0,), shapes=block[0].shape)
        if not self.compiled:
            with untimed(bar):
                _interrupts.in_background(program.lower(*arguments).compile).result()
                _release_freed_memory()
            self.compiled = True
        started = time.perf_counter()
        with _interrupts.deferred():  # the old state is donated, so the new one must be stored
            progress.state, reached, log = program(*arguments)
            self.latest = None
            totals = np.asarray(log)[steps.start : int(reached)]
            progress.totals = np.concatenate([progress.totals, totals])
            progress.history.step_loss += [float(cost / weight if weight > 0 else cost) for cost, weight, *_ in totals]
        if not math.isfinite(loss := progress.history.step_loss[-1]):
            raise self._diverged(f"the loss is {loss}")
        # XLA may move a sum over devices out of the loop, so processes that made different calls would wait forever.
        wanted = len(steps) * _CALL_SECONDS / (time.perf_counter() - started)
        self.steps_a_call = max(int(self.feed.placement.least(wanted)), 1)
        return len(steps)

    def _end_epoch(self, bar: tqdm) -> None:
        progress, history = self.progress, self.progress.history
        self._check_weights()
        names = ("loss", "accuracy", "top_n_accuracy")
        figures = dict(zip(names, Totals(*progress.totals.T).means(), strict=True), seconds=progress.seconds)
        if (validation := self.stopping.validation) is not None:
            model, objective = self._current(), dataclasses.replace(self.step.objective, class_weight=None)
            parts: Iterable[Dataset] = as_batches("validation", validation)
            if not isinstance(validation, Dataset):
                parts = (model.checked_data(batch, objective) for batch in parts)
            result = evaluate_checked(model, parts, objective)
            figures |= {f"validation_{name}": getattr(result, name) for name in (*names, *MEASURES)}
        with _interrupts.deferred():
            history.record(**figures)
            progress.totals, progress.seconds = progress.totals[:0], 0.0
            if self.stopping.last_is_best(history):
                history.best_epoch, progress.best = len(history), self._current().weights
            history.stopped_early = self.stopping.out_of_patience(history)
        bar.set_postfix({name: f"{history[name][-1]:.4f}" for name in history.columns if name != "seconds"})
        self._save()

    def _current(self) -> Model:
        """Give the model as it is now, with statistics that fit its weights."""
        if self.latest is None:
            state = self.progress.state
            with _interrupts.deferred():
                params, running = self.feed.placement.own_copy((state.params, state.state))
            if self.progress.history.step_loss:
                running |= settled(self.step, self.feed, self.model.transform, state)
            self.latest = dataclasses.replace(self.feed.recorded(self.model), params=params, state=running)
        return self.latest

    def _result(self) -> Model:
        if self.progress.best is None:
            return self._current()
        params, running = self.progress.best
        return dataclasses.replace(self.feed.recorded(self.model), params=params, state=running)

    def _save(self) -> None:
        if self.checkpoint is not None:
            self._check_weights()
            self.checkpoint.write(self.feed.recorded(self.model), self.progress)
        self.saved_at = time.monotonic()

    def _check_weights(self) -> None:
        with _interrupts.deferred():
            finite = all_finite(self.feed.placement.own(self.progress.state[:2]))
        if not finite:
            raise self._diverged("a weight is not finite")

    def _diverged(self, what: str) -> DivergenceError:
        step = len(self.progress.history.step_loss)
        return DivergenceError(f"training diverged at step {step}: {what}; lower the learning rate, or check the data")


def _release_freed_memory() -> None:
    """Have glibc give back the 300 MB or more that compiling used, before the steps take theirs."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)

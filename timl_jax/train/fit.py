"""`fit`."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import optax
from jax.typing import DTypeLike

from timl_jax import _checks, _interrupts
from timl_jax._devices import DeviceId
from timl_jax._errors import ArgumentError
from timl_jax._files import PathLike
from timl_jax._tasks import TaskName
from timl_jax.data import Dataset, Transform
from timl_jax.model.model import Model
from timl_jax.model.objective import Cost, checked_cost
from timl_jax.model.state import TrainState
from timl_jax.net.net import Net
from timl_jax.train import defaults
from timl_jax.train.batches import Feed, Source
from timl_jax.train.checkpoint import Checkpoint, Progress
from timl_jax.train.history import History
from timl_jax.train.run import Callback, Run
from timl_jax.train.settings import Settings
from timl_jax.train.sharding import Placement
from timl_jax.train.step import TrainStep


def fit(
    net_or_model: Net | Model,
    train: Dataset | Iterable[Any],
    *,
    task: TaskName | None = None,
    validation: Dataset | None = None,
    epochs: int = 10,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    learning_rate: float | None = None,
    transform: Transform | None = None,
    cost: Cost = None,
    class_weight: defaults.ClassWeight = None,
    ignore_label: int | None = None,
    top_n: int = 5,
    freeze: str | Collection[str] = (),
    compute_dtype: DTypeLike | None = None,
    keep_best: bool = False,
    callback: Callback | None = None,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    resume: bool = False,
    overwrite: bool = False,
    device_id: DeviceId | Sequence[DeviceId] = 0,
    progress: bool = True,
) -> tuple[Model, History]:
    """Train a new net, or a model further, and return the model and its history.

    Ctrl-C writes the checkpoint. In a notebook or at a prompt `fit` then returns the model so far, with
    `history.interrupted` set; in a script it raises `KeyboardInterrupt`.

    Args:
        train: a `Dataset`, or anything that gives (images, labels) batches afresh each time it is iterated.
        task: "classification", "multi_label", "segmentation", "regression" or "features". By default the data's,
            or the model's if the targets suit it, or else what the targets look like.
        validation: scored after each epoch.
        batch_size: by default 64, and down to 8 for fewer than 1,024 examples.
        optimizer: any of optax's. By default AdamW, with a warm-up to `learning_rate` and a cosine decay.
        transform: augmentation and preprocessing. Unless it has a mean or a scale, a new net's input is
            normalised from the training set, and a model keeps its own.
        cost: by default the task's. "cross_entropy", "binary_cross_entropy", "mean_square_error", or a function
            from (outputs, targets) to one value an example, which sees the input of a final `Softmax`.
        class_weight: one weight a class, a dict by name, or "balanced".
        ignore_label: a label, of examples or pixels, that counts for nothing.
        top_n: the N of the top-N accuracy in the history.
        freeze: names or shell patterns of layers whose weights and running statistics stay as they are.
        compute_dtype: `jnp.bfloat16` computes in that dtype, with float32 weights.
        keep_best: return the epoch with the best validation accuracy (or loss, without labels), not the last.
        callback: called with (model, history) after each epoch. A true result stops the run.
        checkpoint: a file that is written after each epoch, every `checkpoint_seconds`, and on Ctrl-C.
        resume: continue from the checkpoint if it exists, to the same bits as a run that never stopped. One of
            another run is refused.
        overwrite: start afresh even if the checkpoint holds an unfinished run.
        device_id: one device, a list, or "all". They share each batch, as do the processes of `jax.distributed`.
    """
    epochs, seed = _checks.integer("epochs", epochs), _checks.integer("seed", seed, 0)
    _checks.within("seed", seed, 0, 2**63 - 1)
    _checks.within("checkpoint_seconds", checkpoint_seconds, 0)
    for mistake, message in [
        (keep_best and validation is None, "keep_best needs a validation set to choose by"),
        (resume and checkpoint is None, "resume needs the checkpoint to resume from"),
        (resume and overwrite, "pass either resume or overwrite, not both"),
        (optimizer is not None and learning_rate is not None, "give your own optimizer its learning rate directly"),
    ]:
        if mistake:
            raise ArgumentError(message)
    placement, source, cost = Placement.of(device_id), Source(train, batch_size), checked_cost(cost)
    file = None if checkpoint is None else Checkpoint(checkpoint, epochs, resume, overwrite)
    task = task or (file.unstated_task if file else None)
    model, transform = defaults.prepare(net_or_model, source.sample, transform, task, cost)
    model = model if ignore_label is None else dataclasses.replace(model, ignore_label=ignore_label)
    objective = model.objective(source.sample, cost, top_n)
    feed = Feed(source, model, objective, placement, seed)
    if validation is not None:
        model.objective(validation, cost)  # refuses data of another task
        validation = model.checked_data(validation, objective)
    recipe = None
    if optimizer is None:
        recipe = defaults.Recipe.choose(model, learning_rate, epochs * source.steps, file.tuning_rate if file else None)
        optimizer = defaults.default_optimizer(recipe)
    objective = objective.weighted(defaults.class_weights(class_weight, model, train))
    step = TrainStep(objective, optimizer, transform, model.net.matching(freeze), compute_dtype, placement.axis_name)
    done = None
    if file is not None:
        model, done = file.open(model, optimizer, Settings(model, step, feed, validation, recipe, keep_best))
        # A shuffling iterable gives other statistics each time, so the saved normalisation holds.
        normalisation = {"mean": model.transform.mean, "scale": model.transform.scale}
        step = dataclasses.replace(step, transform=dataclasses.replace(transform, **normalisation))
    with _interrupts.deferred():
        done = done or Progress(_first_state(model, optimizer, seed))
        done.state, done.best = placement.replicate(done.state), placement.own(placement.replicate(done.best))
    run = Run(model, step, feed, done, epochs, validation, keep_best, callback, file, checkpoint_seconds)
    return run.finish(progress and jax.process_index() == 0)


_create_state = jax.jit(TrainState.create, static_argnums=2)


def _first_state(model: Model, optimizer: Any, seed: int) -> TrainState:
    init_key, run_key = jax.random.split(jax.random.key(seed))
    params, state = model.net.init(init_key) if model.params is None else model.weights
    return _create_state(params, state, optimizer, run_key)

"""`fit`."""

import dataclasses
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from timl_jax import _checks
from timl_jax._devices import DeviceId
from timl_jax._errors import ArgumentError
from timl_jax._files import PathLike
from timl_jax.data import Dataset, Transform
from timl_jax.model.model import Model
from timl_jax.model.objective import Cost, Objective
from timl_jax.model.state import TrainState
from timl_jax.net.net import Net
from timl_jax.train import defaults
from timl_jax.train.batches import Feed, Source
from timl_jax.train.checkpoint import Checkpoint, Progress
from timl_jax.train.history import History
from timl_jax.train.run import Callback, Run
from timl_jax.train.sharding import Placement
from timl_jax.train.step import TrainStep


def fit(
    net_or_model: Net | Model,
    train: Dataset | Iterable[Any],
    *,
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

    Ctrl-C ends the run early and still returns, with `history.interrupted` set.

    Args:
        train: a `Dataset`, or anything that gives (images, labels) batches afresh each time it is iterated.
        validation: scored after each epoch.
        batch_size: by default 64, and down to 8 for fewer than 1,024 examples.
        optimizer: any of optax's. By default AdamW, with a warm-up to `learning_rate` and a cosine decay.
        transform: augmentation and preprocessing. Unless it has a mean or a scale, a new net's input is
            normalised from the training set, and a model keeps its own.
        cost: "cross_entropy" (the default for labels), "mean_square_error" (for float targets), or a function
            from (outputs, targets) to one value an example. It sees the input of a final `Softmax`.
        class_weight: one weight a class, a dict by name, or "balanced".
        ignore_label: a label, of examples or pixels, that counts for nothing.
        top_n: the N of the top-N accuracy in the history.
        freeze: names or shell patterns of layers whose weights and running statistics stay as they are.
        compute_dtype: `jnp.bfloat16` computes in that dtype, with float32 weights.
        keep_best: return the epoch with the best validation accuracy (or loss, without labels), not the last.
        callback: called with (model, history) after each epoch. A true result stops the run.
        checkpoint: a file that is written after each epoch, every `checkpoint_seconds`, and on Ctrl-C.
        resume: continue from the checkpoint if it exists, to the same bits as a run that never stopped.
        overwrite: start afresh even if the checkpoint holds an unfinished run.
        device_id: one device, a list, or "all". They share each batch, as do the processes of `jax.distributed`.
    """
    epochs, seed = _checks.integer("epochs", epochs), _checks.integer("seed", seed, 0)
    _checks.within("checkpoint_seconds", checkpoint_seconds, 0)
    for mistake, message in [
        (keep_best and validation is None, "keep_best needs a validation set to choose by"),
        (resume and checkpoint is None, "resume needs the checkpoint to resume from"),
        (resume and overwrite, "pass either resume or overwrite, not both"),
        (optimizer is not None and learning_rate is not None, "give your own optimizer its learning rate directly"),
    ]:
        if mistake:
            raise ArgumentError(message)
    placement, source = Placement.of(device_id), Source(train, batch_size)
    if ignore_label is None and isinstance(net_or_model, Model):
        ignore_label = net_or_model.ignore_label
    objective = Objective(cost, None, ignore_label, top_n)
    model, transform = defaults.prepare(net_or_model, source.sample, transform, objective)
    feed = Feed(source, model, objective, placement, seed)
    validation = None if validation is None else model.checked_data(validation, objective)
    recipe = None
    if optimizer is None:
        recipe = defaults.Recipe.choose(model, learning_rate, epochs * source.steps)
        optimizer = defaults.default_optimizer(recipe)
    objective = objective.weighted(model.net, defaults.class_weights(class_weight, model, train))
    frozen = model.net.matching(freeze)
    step = TrainStep(model.net, optimizer, objective, transform, frozen, compute_dtype, placement.axis_name)
    file = done = None
    if checkpoint is not None:
        settings = _settings(step, feed) | {"learning rate, step count and head": recipe, "keep_best": keep_best}
        file = Checkpoint(checkpoint, model, epochs, settings)
        done = file.open(optimizer, resume, overwrite)
        model = file.model
        normalisation = {"mean": model.transform.mean, "scale": model.transform.scale}
        step = dataclasses.replace(step, transform=dataclasses.replace(transform, **normalisation))
    done = done or Progress(_first_state(model, optimizer, seed))
    done.state, done.best = placement.replicate(done.state), placement.own(placement.replicate(done.best))
    run = Run(model, step, feed, done, epochs, validation, keep_best, callback, file, checkpoint_seconds)
    return run.finish(progress and jax.process_index() == 0)


_create_state = jax.jit(TrainState.create, static_argnums=2)


def _first_state(model: Model, optimizer: Any, seed: int) -> TrainState:
    init_key, run_key = jax.random.split(jax.random.key(seed))
    params, state = model.net.init(init_key) if model.params is None else model.weights
    return _create_state(params, state, optimizer, run_key)


def _settings(step: TrainStep, feed: Feed) -> dict[str, Any]:
    """Describe what must stay the same for a run to be resumed."""
    cost, data = step.objective.cost, feed.data
    settings = {
        "net's checksum": zlib.crc32(step.net.to_json().encode()),
        "seed": feed.seed,
        "batch size": feed.source.batch_size,
        "number of steps an epoch": feed.source.steps,
        "cost": "a function" if callable(cost) else cost,
        "class_weight": step.objective.class_weight,
        "ignore_label": step.objective.ignore_label,
        "freeze": sorted(step.frozen),
        "compute_dtype": step.compute_dtype and jnp.dtype(step.compute_dtype).name,
    }
    if isinstance(feed.source.data, Dataset) and step.transform:  # an iterable's first batches may vary
        labels = np.asarray(data.labels[:: 1 if data.labels.ndim == 1 else max(len(data) // 64, 1)])
        settings["data's checksum"] = zlib.crc32(data.sample().tobytes() + labels.tobytes())
        settings["transform's checksum"] = zlib.crc32(repr(step.transform.to_dict()).encode())
    return settings

"""`fit`."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import jax
import optax
from jax.typing import DTypeLike

from timl_jax._devices import DeviceId
from timl_jax._files import PathLike
from timl_jax._tasks import TaskName
from timl_jax.augment.internal import Augmentation
from timl_jax.data import Dataset, Transform
from timl_jax.data.internal import RawBatch
from timl_jax.model import Cost, Model, checked_cost
from timl_jax.net import Net
from timl_jax.train import _defaults
from timl_jax.train._checkpoint import Checkpoint, Progress
from timl_jax.train._choices import Choices
from timl_jax.train._feed import Feed
from timl_jax.train._history import History
from timl_jax.train._run import Run
from timl_jax.train._settings import Settings
from timl_jax.train._sharding import Placement
from timl_jax.train._start import first_state
from timl_jax.train._stopping import Callback, Stopping


def fit(
    net_or_model: Net | Model,
    train: Dataset | Iterable[RawBatch],
    *,
    task: TaskName | None = None,
    validation: Dataset | Iterable[RawBatch] | None = None,
    epochs: int = 10,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    learning_rate: float | None = None,
    transform: Transform | None = None,
    augment: Augmentation | Literal["auto"] | None = "auto",
    cost: Cost = None,
    label_smoothing: float | None = None,
    class_weight: _defaults.ClassWeight = None,
    ignore_label: int | None = None,
    top_n: int = 5,
    freeze: str | Collection[str] = (),
    freeze_statistics: bool | None = None,
    compute_dtype: DTypeLike | None = None,
    keep_best: bool = False,
    patience: int | None = None,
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
        validation: scored after each epoch, and never augmented. It may be batches too.
        batch_size: by default 64, and down to 8 for a small set, sooner in fine-tuning. For masks, 8 at most.
        optimizer: any of optax's. By default AdamW, and Muon for a new net's convolutions, with a warm-up to
            `learning_rate` and a linear decay. With your own, nothing is shifted, smoothed or frozen unasked, and a
            new head is not fitted first.
        transform: preprocessing. Unless it has a mean or a scale, a new net's input is normalised from the training
            set, and a model keeps its own.
        augment: a function of (key, (images, targets)), such as `timl.augment.photos()`, or None. It gets raw pixels
            as floats. "auto" is `timl.augment.shift()` for a task with classes, in fine-tuning or from ten epochs on.
        cost: by default the task's. "cross_entropy", "binary_cross_entropy", "mean_square_error", or a function
            from (outputs, targets) to one value an example, which sees the input of a final `Softmax`.
        label_smoothing: the share of each label that the cross-entropy spreads over all classes. By default 0.1 for
            classification. The history's loss is without it.
        class_weight: one weight a class, a dict by name, or "balanced".
        ignore_label: a label, of examples or pixels, that counts for nothing. By default the model's or the data's.
        top_n: the N of the top-N accuracy in the history.
        freeze: names or shell patterns of layers whose weights and running statistics stay as they are.
        freeze_statistics: whether batch normalisation keeps and uses its running statistics, while its parameters
            learn. By default it does in fine-tuning, unless `learning_rate` is over twice the default.
        compute_dtype: `jnp.bfloat16` computes in that dtype, with float32 weights.
        keep_best: return the epoch with the best validation mean IoU, or else accuracy, or else loss; not the last.
        patience: stop after this many epochs that beat no earlier one, and return the best.
        callback: called with (model, history) after each epoch. A true result stops the run.
        checkpoint: a file that is written after each epoch, every `checkpoint_seconds`, and on Ctrl-C.
        resume: continue from the checkpoint if it exists, to the same bits as a run that never stopped. One of
            another run is refused.
        overwrite: start afresh even if the checkpoint holds an unfinished run.
        device_id: one device, a list, or "all". They share each batch, as do the processes of `jax.distributed`.

    >>> digits = timl.data.load("digits")
    >>> model, history = timl.fit(timl.Net((1, 8, 8), [L.Dense(10)]), digits.train, epochs=5, progress=False)
    >>> model.predict(digits.test.images[:3]).shape
    (3, 10)
    """
    stopping = Stopping(epochs, validation, keep_best, patience, callback)
    choices = Choices(
        batch_size, optimizer, learning_rate, augment, label_smoothing, freeze, freeze_statistics, compute_dtype
    )
    file = Checkpoint.at(checkpoint, stopping.epochs, resume, overwrite, checkpoint_seconds)
    placement, cost = Placement.of(device_id), checked_cost(cost)
    source = choices.source(train, net_or_model, file.batch_size if file else None)

    task = task or (file.unstated_task if file else None)
    model, transform = _defaults.prepare(net_or_model, source.sample, transform, task, cost, ignore_label)
    objective = model.objective(source.sample, cost, top_n)
    feed = Feed(source, model, objective, placement, seed)
    stopping = stopping.checked(model, objective)
    objective = objective.weighted(_defaults.class_weights(class_weight, model, train))

    recipe = (file and file.recipe(model)) or choices.recipe(model, objective, feed, transform, stopping.epochs)
    steps, step, done = stopping.epochs * source.steps, choices.step(recipe, objective, transform, feed), None
    if file is not None:
        settings = Settings(model, step, feed, stopping, recipe, choices.recorded_rates(recipe, steps))
        model, step, done = file.open(settings)
    done = done or Progress(first_state(model, step, feed, fits_head=recipe.fits_head, clears_head=recipe.clears_head))
    step, dials = choices.dialled(step, choices.rates(recipe, steps), feed)
    return Run(model, step, dials, feed, done, stopping, file).finish(progress and jax.process_index() == 0)

"""One pure training step."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from timl_jax import _checks
from timl_jax._errors import ArgumentError, DTypeError
from timl_jax._tasks import TaskName
from timl_jax.augment.internal import Augmentation, AugmentStep, Batch, Meaning, augmented, checked_step
from timl_jax.data import Transform
from timl_jax.layers import Context
from timl_jax.layers.internal import Arrays
from timl_jax.model import Cost, Objective, Totals, TrainState
from timl_jax.net import Net
from timl_jax.train._optimizer import Rates
from timl_jax.train._units import Units


class Metrics(NamedTuple):
    """A batch's mean cost before the update, and its accuracy, which is NaN for a task that has none."""

    loss: Float[Array, ""]
    accuracy: Float[Array, ""]


class Dials(NamedTuple):
    """The options of a run that are data to its step, so that other values of them compile nothing."""

    rates: Rates | None = None
    augments: ArrayLike | None = None


_NO_DIALS = Dials()


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The function that `make_train_step` returns. It is hashable, so equal steps share one compilation."""

    objective: Objective
    optimizer: optax.GradientTransformation
    transform: Transform | None
    frozen: frozenset[str]
    compute_dtype: DTypeLike | None
    axis_name: Hashable | None
    augment: Augmentation | None = None
    label_smoothing: float = 0.0
    freeze_statistics: bool = False
    units: Units | None = None
    batch_size: int | None = None  # before it was rounded up for the devices

    def __post_init__(self) -> None:
        vars(self).update(label_smoothing=float(_checks.within("label_smoothing", self.label_smoothing, 0, 1)))
        if self.label_smoothing and self.objective.cost not in (None, "cross_entropy"):
            raise ArgumentError("label_smoothing goes with the built-in cross-entropy")
        if self.augment is not None:
            checked_step(self.augment)
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise DTypeError(f"optimizer must be an optax optimiser, such as optax.adam(1e-3); got {self.optimizer!r}")

    def __call__(
        self, state: TrainState, images: ArrayLike, targets: ArrayLike, mask: Bool[ArrayLike, "batch"] | None = None
    ) -> tuple[TrainState, Metrics]:
        """Take one step on a batch, of which `mask` may mark the real examples."""
        state, totals = self.advance(state, images, targets, mask)
        return state, Metrics(totals.cost / totals.weight, totals.correct / totals.labelled)

    def advance(
        self, state: TrainState, images: Any, targets: Any, mask: Any, dials: Dials = _NO_DIALS
    ) -> tuple[TrainState, Totals]:
        """Take one step, and give the batch's totals over all devices."""
        images, targets = jnp.asarray(images), jnp.asarray(targets)
        if images.shape[:1] != targets.shape[:1]:
            raise ArgumentError(f"images {images.shape} and targets {targets.shape} differ in their batch")
        key, objective, units = jax.random.fold_in(state.key, state.step), self.objective, self.units
        transform_key, net_key = jax.random.split(key)
        real = jnp.ones(len(images), bool) if mask is None else jnp.asarray(mask)
        if self.augment is not None:
            # Mixed labels would suggest another task.
            objective = dataclasses.replace(objective, task=objective.heads(targets).task.name)
            change = functools.partial(self.augmented, jax.random.fold_in(key, 2), real=real)
            images, targets = _when(dials.augments, change, images, targets)
        if self.transform is not None:
            keys = Context(seed=transform_key, axis_name=self.axis_name).keys(len(images))
            images, targets = self.transform.with_targets(images, targets, key=keys, task=objective.task)
        net = objective.logits(targets)

        def loss(params: Arrays) -> tuple[jax.Array, tuple[Arrays, Totals]]:
            logits, running = net.apply(
                params,
                state.state,
                images,
                train=True,
                key=net_key,
                mask=mask,
                axis_name=self.axis_name,
                compute_dtype=self.compute_dtype,
                freeze=self.frozen,
                freeze_statistics=self.freeze_statistics,
            )
            # What is reported is the cost that `evaluate` gives: in the targets' units, and with no smoothing.
            own = objective.totals(logits if units is None else units.restored(logits), targets, real)
            totals = own if self.axis_name is None else lax.psum(lax.stop_gradient(own), self.axis_name)
            wanted = targets if units is None else units.standardised(targets)
            cost = objective.costs(logits, wanted, real, self.label_smoothing)[0].sum()
            return cost / jnp.where(totals.weight > 0, totals.weight, 1), (running, totals)

        start = state.params if units is None else units.to_standard(state.params)
        differentiated = _summed_over(self.axis_name, loss)
        (value, (running, totals)), grads = differentiated(start)

        def value_fn(params: Arrays) -> jax.Array:
            if self.axis_name is None:
                return loss(params)[0]
            # The same value, with the gradient over all devices for an optimiser that differentiates it.
            (value, _), grads = differentiated(fixed := lax.stop_gradient(params))
            return value + sum(
                jax.tree.leaves(jax.tree.map(lambda g, p, p0: jnp.vdot(g, p - p0), grads, params, fixed))
            )

        # Line searches and plateau schedules want the loss too.
        extra: dict[str, object] = {"value": value, "grad": grads, "value_fn": value_fn}
        extra |= {} if dials.rates is None else {"rates": dials.rates}
        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            grads, state.opt_state, start, **extra
        )
        params: Arrays = optax.apply_updates(start, updates)
        params = params if units is None else units.from_standard(params)
        params |= {name: state.params[name] for name in self.frozen if name in params}  # not even weight decay
        return TrainState(params, running, opt_state, state.step + 1, state.key), totals

    def augmented(self, key: jax.Array, images: jax.Array, targets: jax.Array, real: jax.Array) -> Batch:
        """Augment this device's examples, as floats, to what they would be on one device."""
        assert self.augment is not None
        task, axis, count = self.objective.heads(targets).task, self.axis_name, len(images)
        classes = self.objective.net.output_shape[0] if task.picks_one else None
        meaning = Meaning(task, classes, self.objective.ignore_label)
        if isinstance(self.augment, AugmentStep) and self.augment.is_per_image:
            keys = Context(seed=key, axis_name=axis).keys(count)
            return self.augment.apply(keys, Batch(_checks.widened(images), targets, meaning))
        # Any other function may look across the batch, so each device runs it on the whole.
        whole = (images, targets, real) if axis is None else lax.all_gather((images, targets, real), axis, tiled=True)
        images, targets, real = (each[: self.batch_size] for each in whole)
        rows = jnp.where(real, jnp.arange(len(real)), real.argmax())  # padding may hold anything
        result = augmented(self.augment, key, _checks.widened(images[rows]), targets[rows], meaning)
        if len(result[0]) != len(rows):
            raise ArgumentError(
                f"an augmentation must keep the batch's {len(rows)} examples, but gave {len(result[0])}"
            )
        own = jnp.arange(count) + (0 if axis is None else lax.axis_index(axis) * count)
        return jax.tree.map(lambda each: each.take(own, 0, mode="clip"), result)


def _when(flag: ArrayLike | None, change: Callable[..., Batch], *batch: jax.Array) -> Sequence[jax.Array]:
    """Change a batch, unless there is a flag and it is false."""
    if flag is None:
        return change(*batch)
    dtypes = [each.dtype for each in jax.eval_shape(change, *batch)]
    return lax.cond(flag, lambda: tuple(change(*batch)), lambda: tuple(map(jnp.astype, batch, dtypes, strict=True)))


def _summed_over(axis_name: Hashable | None, loss: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """Give `value_and_grad` of the sum of the devices' losses.

    `shard_map` sums the gradient of a replicated array itself, which shows in its type. `vmap` and `pmap` do not.
    """
    differentiated = jax.value_and_grad(loss, has_aux=True)
    if axis_name is None:
        return differentiated
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)

    def summed(params: Arrays) -> PyTree:
        (value, aux), grads = differentiated(params)

        def total(grad: jax.Array) -> jax.Array:
            done = _varying(value) - _varying(grad)
            return lax.psum(grad, tuple(axis for axis in axes if axis not in done))

        return (lax.psum(value, axis_name), aux), jax.tree.map(total, grads)

    return summed


def _varying(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def make_train_step(
    net: Net,
    optimizer: optax.GradientTransformation,
    *,
    task: TaskName | None = None,
    cost: Cost = None,
    class_weight: Sequence[float] | None = None,
    ignore_label: int | None = None,
    transform: Transform | None = None,
    augment: Augmentation | None = None,
    label_smoothing: float = 0.0,
    freeze: str | Collection[str] = (),
    freeze_statistics: bool = False,
    compute_dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
) -> TrainStep:
    """Make the pure step that `fit` runs: `(state, images, targets, mask=None) -> (state, metrics)`.

    Put it under your own `jit`, `scan`, `vmap`, `pmap` or `shard_map`, naming the device axis in `axis_name`.
    The options are those of `fit`, but with no `transform` the images go to the net as they are, and with no
    `task` only the targets' dtype and shape are looked at. Regression targets are not standardised.

    >>> net, optimizer = timl.Net((1, 8, 8), [L.Dense(10)]), optax.sgd(0.01)
    >>> state = timl.TrainState.create(*net.init(jax.random.key(0)), optimizer, jax.random.key(1))
    >>> step = jax.jit(timl.make_train_step(net, optimizer))
    >>> state, metrics = step(state, jnp.zeros((4, 1, 8, 8)), jnp.arange(4))
    >>> print(state.step, f"{metrics.loss:.3f}")
    1 2.303
    """
    if not isinstance(net, Net):
        raise DTypeError(f"make_train_step takes a Net, such as model.net; got {type(net).__name__}")
    objective = Objective(net, task, cost, ignore_label).weighted(class_weight)
    options = augment, label_smoothing, freeze_statistics
    return TrainStep(objective, optimizer, transform, net.matching(freeze), compute_dtype, axis_name, *options)

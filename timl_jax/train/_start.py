"""The weights that a run starts from. A new head on a trained net is first fitted alone, so that it spoils nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import PyTree

from timl_jax import _interrupts, _tasks, init
from timl_jax._programs import cached_program
from timl_jax.data import Transform
from timl_jax.layers import Conv, Dense
from timl_jax.layers.internal import Arrays
from timl_jax.model import Forward, Job, Model, Objective, TrainState, over_batches
from timl_jax.net import Net
from timl_jax.train._feed import Feed
from timl_jax.train._step import TrainStep
from timl_jax.train._units import output_layer

_EXAMPLES, _EXAMPLES_A_CLASS, _FEATURE_VALUES = 2048, 8, 2**26
# The penalty is on the squared weights of standardised features, for each feature. It is stronger than a head alone
# would want: one that has learned the examples by heart leaves the other layers nothing to learn from.
_ITERATIONS, _PENALTY = 100, 0.25
_WIDE = 1024


def first_state(model: Model, step: TrainStep, feed: Feed, *, fits_head: bool, clears_head: bool) -> TrainState:
    """Draw a net's weights or take a model's, and prepare a head that has never been trained."""
    with _interrupts.deferred():
        init_key, run_key = jax.random.split(jax.random.key(feed.seed))
        params, state = model.net.init(init_key) if model.params is None else model.weights
    head = output_layer(step.objective.logits(feed.data.labels))
    if head is not None and head.name not in step.frozen:
        own, is_new = params[head.name], model.params is None or model.drawn.holds(params[head.name])
        if fits_head:
            own = _interrupts.in_background(lambda: _fitted_head(model, head, step, feed)).result()
        elif clears_head and is_new and head.weight_init in (init.he(), init.xavier()) and _is_wide(own, model):
            own = own | {"weight": np.zeros_like(own["weight"])}
        params = params | {head.name: own}
        # A caller's own `net.init` leaves the biases at zero, which no training does.
        is_new |= "bias" in own and not np.any(own["bias"]) and not len(model.trained_on.digests)
        params = step.units.from_standard(params) if step.units and is_new else params
    with _interrupts.deferred():
        return cached_program(_new_state, step.optimizer, shapes=model.net)(params, state, run_key)


def _new_state(optimizer: optax.GradientTransformation, params: Arrays, state: Arrays, key: jax.Array) -> TrainState:
    return TrainState.create(params, state, optimizer, key)


def _is_wide(head: Arrays, model: Model) -> bool:
    """Few weights an output cannot grow from zero to sure answers in a short run."""
    return head["weight"].size >= _WIDE * model.net.output_shape[0]


def can_fit_head(model: Model, net: Net) -> bool:
    """Tell whether the net's head is new, and is one matrix on a vector of a size that many can be kept at."""
    if (head := output_layer(net)) is None or not model.drawn.holds(model.weights[0][head.name]):
        return False
    kernel = net.weight_shapes[0][head.name]["weight"].shape
    width = math.prod(net.input_shapes(head)[0])
    whole = isinstance(head, Dense) or (isinstance(head, Conv) and kernel[1:] == (width, 1, 1))
    return whole and _tasks.is_vector(net.shapes[head.name]) and width * _EXAMPLES <= _FEATURE_VALUES


def _fitted_head(model: Model, head: Any, step: TrainStep, feed: Feed) -> Arrays:
    kernel = model.net.weight_shapes[0][head.name]["weight"].shape
    wanted = min(max(_EXAMPLES, _EXAMPLES_A_CLASS * kernel[0]), _FEATURE_VALUES // math.prod(kernel[1:]))
    features, targets = [], []
    with jax.default_device(feed.placement.own_device):
        model = jax.device_put(model, feed.placement.own_device)
        job = Job(_features, (model.transform,), model.net, head.inputs[0])
        for part in feed.sample(wanted):
            batches = over_batches(job, model, [part.images], min(feed.source.batch_size, 32))
            features.append(np.concatenate(batches)[: len(part)])
            targets.append(np.asarray(part.labels))
        labels = jnp.asarray(np.concatenate(targets))
        labels = labels if step.units is None else step.units.standardised(labels)
        solve = cached_program(_solve, step.objective, step.label_smoothing, head.bias, shapes=len(labels))
        weight, bias = solve(np.concatenate(features), labels)
        return jax.device_get({"weight": weight.reshape(kernel)} | ({"bias": bias} if head.bias else {}))


def _features(transform: Transform, forward: Forward, images: jax.Array, count: jax.Array) -> jax.Array:
    return forward(transform(images)).reshape(len(images), -1)


def _solve(
    objective: Objective, smoothing: float, has_bias: bool, features: jax.Array, targets: jax.Array
) -> tuple[jax.Array, ...]:
    """Minimise the cost of a linear layer by L-BFGS, with a penalty on the weights that fades as examples are added."""
    mean = features.mean(0, keepdims=True) * has_bias
    spread = jnp.maximum(jnp.sqrt(jnp.square(features - mean).mean()), 1e-20)
    x, shape = (features - mean) / spread, objective.net.output_shape

    def loss(params: tuple[jax.Array, jax.Array]) -> jax.Array:
        scores = jnp.matmul(x, params[0].T, precision="highest") + params[1][None] * has_bias
        costs, weights = objective.costs(scores.reshape(-1, *shape), targets, jnp.ones(len(x), bool), smoothing)
        return (costs.sum() + _PENALTY * x.shape[1] * jnp.square(params[0]).sum()) / jnp.maximum(weights.sum(), 1e-20)

    solver = optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20, store_grad=True))

    def iterate(_: int, carry: PyTree) -> PyTree:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    zeros = jnp.zeros((shape[0], x.shape[1]), x.dtype), jnp.zeros(shape[0], x.dtype)
    (weight, bias), _ = lax.fori_loop(0, _ITERATIONS, iterate, (zeros, solver.init(zeros)))
    return weight / spread, bias - (weight * mean).sum(1) / spread

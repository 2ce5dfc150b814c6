"""The default optimiser: AdamW, with Muon for some layers' kernels."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from timl_jax.layers.internal import Arrays

_WEIGHT_DECAY, _MOMENTUM = 0.05, 0.9
# The root mean square of an orthogonal update, over the learning rate.
_SIZE = 0.5
# Each round takes a singular value s to s · (a + b s² + c s⁴), which lifts small ones to about 1 (Jordan et al., 2024).
_ROUNDS, _POLYNOMIAL = 4, (3.4445, -4.7750, 2.0315)


class Rules(NamedTuple):
    """The default optimiser's settings that shape its program.

    Attributes:
        head: the layer whose rate has a gain.
        orthogonal: the layers whose kernels follow Muon.
        skipped: the layers that get no update and no state.
        linear: whether the rate falls in a straight line, and not along a cosine.
    """

    head: str | None = None
    orthogonal: frozenset[str] = frozenset()
    skipped: frozenset[str] = frozenset()
    linear: bool = False


class Rates(NamedTuple):
    """Those that are data. The rate is at its `peak` after a tenth of the `steps`. The head's is `gain` times it."""

    peak: ArrayLike
    steps: ArrayLike
    gain: ArrayLike = 1.0


@functools.lru_cache(maxsize=32)  # the same optimiser object lets a second run skip compiling
def default_optimizer(rules: Rules) -> optax.GradientTransformationExtraArgs:
    """Make the optimiser, whose `update` takes `rates`. Biases and scales are not decayed."""

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        return _at(rules, extra["rates"]).update(grads, state, params)

    return optax.GradientTransformationExtraArgs(_at(rules, Rates(0.0, 1)).init, update)


def _at(rules: Rules, rates: Rates) -> optax.GradientTransformation:
    schedule: Any = functools.partial(_rate, rules, rates)
    descent = optax.adamw(schedule, weight_decay=_WEIGHT_DECAY, mask=lambda tree: jax.tree.map(_is_kernel, tree))
    if rules.orthogonal or rules.skipped:
        muon = optax.chain(
            optax.trace(_MOMENTUM, nesterov=True),
            optax.stateless_with_tree_map(lambda update, _: _SIZE * orthogonalized(jnp.asarray(update))),
            optax.add_decayed_weights(_WEIGHT_DECAY),
            optax.scale_by_learning_rate(schedule),
        )
        kinds: Any = {"adamw": descent, "muon": muon, "none": optax.set_to_zero()}
        descent = optax.partition(kinds, functools.partial(_kinds, rules))
    faster = optax.masked(optax.scale(rates.gain), lambda tree: {key: key == rules.head for key in tree})
    return optax.chain(descent, faster)


def _rate(rules: Rules, rates: Rates, step: jax.Array) -> jax.Array:
    """Optax's schedules cannot take a traced number of steps."""
    warm_up = jnp.asarray(rates.steps) // 10
    rise = (1 + 24 * step / jnp.maximum(warm_up, 1)) / 25
    gone = jnp.minimum((step - warm_up) / (rates.steps - warm_up), 1)
    fall = 1 - gone if rules.linear else (1 + jnp.cos(jnp.pi * gone)) / 2
    return jnp.where(step < warm_up, rise, fall) * rates.peak


def _is_kernel(parameter: jax.Array) -> bool:
    return parameter.ndim > 1


def _kinds(rules: Rules, params: Arrays) -> Arrays:
    def rule(name: str, parameter: jax.Array) -> str:
        if name in rules.skipped:
            return "none"
        return "muon" if name in rules.orthogonal and _is_kernel(parameter) else "adamw"

    return {name: jax.tree.map(functools.partial(rule, name), own) for name, own in params.items()}


def orthogonalized(kernel: jax.Array) -> jax.Array:
    """Bring the singular values of a kernel, as (filters, the rest), near the one that gives a mean square of 1.

    The Newton-Schulz rounds run on the small Gram matrix, so that only two products touch the whole kernel.
    """
    x = kernel.reshape(len(kernel), -1)
    if x.shape[0] > x.shape[1]:
        return orthogonalized(x.T).T.reshape(kernel.shape)
    with jax.default_matmul_precision("highest"):
        x = x / jnp.maximum(jnp.abs(x).max(), jnp.finfo(x.dtype).tiny)
        gram, eye = x @ x.T, jnp.eye(len(x), dtype=x.dtype)
        bound = jnp.maximum(jnp.linalg.norm(gram), 1)  # no eigenvalue is larger
        gram, factors = gram / bound, []
        for _ in range(_ROUNDS):
            factors.append(_POLYNOMIAL[0] * eye + _POLYNOMIAL[1] * gram + _POLYNOMIAL[2] * gram @ gram)
            gram = factors[-1] @ gram @ factors[-1]
        whole = functools.reduce(jnp.matmul, factors) * jnp.sqrt(x.shape[1] / bound)
        return (whole @ x).reshape(kernel.shape)


def orthogonalizing_work(shape: tuple[int, ...]) -> int:
    """Count the multiply-adds of `orthogonalized`."""
    short, long = sorted([shape[0], math.prod(shape[1:])])
    return 2 * short**2 * long + (4 * _ROUNDS - 3) * short**3

"""Costs, in float32 or wider.

Scores are (classes,), (batch, classes), or images whose channels are the classes. Targets are integer
labels, which lack the class axis, or an array of the scores' own shape.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.ops._layout import Layout, class_axis
from timl_jax.ops._operator import operator

Terms = Callable[[jax.Array, jax.Array, int], jax.Array]


def cross_entropy(
    logits: Real[ArrayLike, "..."], labels: Real[ArrayLike, "..."], *, reduce: bool = True, layout: Layout = "NCHW"
) -> Float[Array, "..."]:
    """Average `-log softmax(logits)[label]` over pixels and, if `reduce`, over the batch.

    A label out of range is an error, or NaN under `jit`. Labels may also be class probabilities.

    >>> timl.cross_entropy(jnp.zeros((1, 2)), jnp.array([1]))
    Array(0.6931472, dtype=float32)
    """
    return _cost(logits, _checked(logits, labels, layout), cross_entropy_terms, jnp.mean, reduce, layout)


def multinomial_cross_entropy(
    probs: Real[ArrayLike, "..."], labels: Real[ArrayLike, "..."], *, reduce: bool = True, layout: Layout = "NCHW"
) -> Float[Array, "..."]:
    """Like `cross_entropy`, from probabilities. A probability of zero counts as the smallest normal float.

    >>> round(timl.multinomial_cross_entropy(jnp.array([[0.5, 0.5]]), jnp.array([1])).item(), 3)
    0.693
    """
    return _cost(probs, _checked(probs, labels, layout), _multinomial_terms, jnp.mean, reduce, layout)


def mean_square_error(
    x: Real[ArrayLike, "..."], targets: Real[ArrayLike, "..."], *, reduce: bool = True, layout: Layout = "NCHW"
) -> Float[Array, "..."]:
    """Compute `Σ (x - t)² / 2` for each example and, if `reduce`, average over the batch.

    Labels count as one-hot targets.

    >>> timl.mean_square_error(jnp.array([[0.0, 3.0]]), jnp.array([1]))
    Array(2., dtype=float32)
    """
    return _cost(x, _checked(x, targets, layout), square_error_terms, jnp.sum, reduce, layout)


def cross_entropy_terms(logits: jax.Array, targets: jax.Array, axis: int) -> jax.Array:
    """Give the cross-entropy at each label's place."""
    logits = _checks.widened(logits)
    if targets.shape == logits.shape:
        return _expected(-jax.nn.log_softmax(logits, axis), targets, axis)
    largest = jax.lax.stop_gradient(logits.max(axis, keepdims=True))
    return jnp.log(jnp.exp(logits - largest).sum(axis)) + (largest.squeeze(axis) - _expected(logits, targets, axis))


def square_error_terms(x: jax.Array, targets: jax.Array, axis: int) -> jax.Array:
    """Give half the squared distance at each label's place."""
    x = _checks.widened(x)
    poison: ArrayLike = 1
    if targets.shape != x.shape:
        labels, poison = _labels(x, targets, axis)
        targets = labels == jax.lax.broadcasted_iota(int, x.shape, axis)
    return jnp.square(x - targets.astype(x.dtype)).sum(axis) * (poison / 2)


def binary_cross_entropy_terms(logits: jax.Array, targets: jax.Array, axis: int) -> jax.Array:
    """Give the mean over the classes of `-t · log sigmoid(x) - (1 - t) · log sigmoid(-x)`."""
    logits = _checks.widened(logits)
    _checks.same_shape(outputs=logits, targets=targets)
    targets = targets.astype(logits.dtype)
    return (targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)).mean(axis)


def _multinomial_terms(probs: jax.Array, targets: jax.Array, axis: int) -> jax.Array:
    probs = _checks.widened(probs)
    tiny = jnp.finfo(probs.dtype).tiny
    return _expected(-jnp.log(jnp.where((probs >= 0) & (probs < tiny), tiny, probs)), targets, axis)


def _expected(values: jax.Array, targets: jax.Array, axis: int) -> jax.Array:
    """Weight the values of the classes by their probabilities, or pick each label's."""
    if targets.shape == values.shape:
        return (targets.astype(values.dtype) * jnp.where((targets == 0) & jnp.isinf(values), 0, values)).sum(axis)
    labels, poison = _labels(values, targets, axis)
    return jnp.take_along_axis(values, labels, axis, mode="clip").squeeze(axis) * poison


def _labels(scores: jax.Array, labels: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Give the labels with an axis for the classes, and a factor that is NaN for one out of range, or else one."""
    label_shape = scores.shape[:axis] + scores.shape[axis + 1 :]
    if labels.shape != label_shape or _checks.is_float(labels):
        raise ArgumentError(
            f"outputs {scores.shape} need integer labels of shape {label_shape} or targets of shape "
            f"{scores.shape}; got {labels.dtype} {labels.shape}. Reshape or cast the targets"
        )
    labels = labels.astype(int)
    known = (labels >= 0) & (labels < scores.shape[axis])
    return jnp.expand_dims(labels, axis), jnp.where(known, 1, jnp.nan).astype(scores.dtype)


def _checked(scores: ArrayLike, targets: ArrayLike, layout: Layout) -> Any:
    if not _checks.is_traced(targets):
        shape, values = np.shape(scores), np.asarray(targets)
        if values.dtype.kind in "iu" and values.ndim == len(shape) - 1:
            _checks.indices("labels", values, 0, shape[class_axis(len(shape), layout)])
    return targets


@operator(2)
def _cost(
    scores: ArrayLike,
    targets: ArrayLike,
    terms: Terms,
    over_pixels: Callable[..., jax.Array],
    reduce: bool,
    layout: Layout,
) -> jax.Array:
    scores = jnp.asarray(scores)
    values = terms(scores, jnp.asarray(targets), class_axis(scores.ndim, layout))
    if scores.ndim >= 3:
        values = over_pixels(values, (-2, -1))
    return values.mean() if reduce else values

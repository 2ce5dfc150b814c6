"""Ranking of scores, and top-N accuracy."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.kernels import Kernel, Target, ranking_fits, ranking_kernel
from timl_jax.ops import _native
from timl_jax.ops._native import run_operation
from timl_jax.ops._operator import keeps_width, operator


def label_rank(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Give each label's place in the order of `top_n` along axis 1, without sorting. With a NaN it is past all."""
    labels = labels[:, None].astype(int)
    classes = jax.lax.broadcasted_iota(int, scores.shape, 1)
    own = jnp.where(classes == labels, scores, 0).sum(1, keepdims=True)
    ahead = ((scores > own) | ((scores == own) & (classes < labels))).sum(1)
    return jnp.where(jnp.isnan(scores).any(1), jnp.iinfo(jnp.int32).max, ahead)


@keeps_width
@operator()
def top_n(scores: Real[ArrayLike, "*batch classes"], n: int = 1) -> Int[Array, "*batch n"]:
    """Give the `n` best classes of each row, best first. Ties go to the lower class.

    A row that holds a NaN gives -1 throughout, so that it counts as wrong.

    >>> timl.top_n(jnp.array([[0.1, 0.7, 0.2]]), 2)
    Array([[1, 2]], dtype=int32)
    """
    scores = jnp.asarray(scores)
    if scores.ndim == 0 or _checks.integer("n", n) > scores.shape[-1]:
        raise ArgumentError(f"n={n} is more than the classes in the last axis of scores {scores.shape}")
    keys = _checks.widened(scores) if _checks.is_float(scores) or scores.dtype.itemsize < 4 else scores
    ranking = _Ranking(keys.shape, int(n))
    if keys.dtype == jnp.float32 and _native.takes(keys) and ranking_fits(keys.shape, n):
        return run_operation(ranking, jax.lax.stop_gradient(keys))[0]
    return ranking.plain(keys)[0]


@dataclasses.dataclass(frozen=True)
class _Ranking:
    shape: _checks.Shape
    n: int

    def plain(self, keys: jax.Array) -> list[jax.Array]:
        # `top_k` may rank -0.0 below 0.0, and where it ranks NaN depends on the platform.
        best = jax.lax.top_k(jnp.where(keys == 0, 0, keys), self.n)[1]
        return [jnp.where(jnp.isnan(keys).any(-1, keepdims=True), -1, best)]

    def kernel(self, target: Target) -> Kernel:
        return ranking_kernel(self.shape, self.n, target)


def count_correct(top_labels: Int[ArrayLike, "*batch n"], labels: Int[ArrayLike, "*batch"]) -> Int[Array, ""]:
    """Count the examples whose label is among their top labels.

    >>> timl.count_correct(jnp.array([[1, 2], [0, 1]]), jnp.array([2, 2]))
    Array(1, dtype=int32)
    """
    _checks.indices("labels", labels, 0, math.inf)
    return _count_correct(top_labels, labels)


@operator(2)
def _count_correct(top_labels: Any, labels: Any) -> jax.Array:
    top_labels, labels = jnp.asarray(top_labels), jnp.asarray(labels)
    if _checks.is_float(top_labels) or top_labels.ndim == 0 or top_labels.shape[:-1] != labels.shape:
        raise ArgumentError(
            f"top_labels must be integers with one row for each of labels {labels.shape}, got "
            f"{top_labels.dtype} {top_labels.shape}; make them from scores with top_n"
        )
    return ((top_labels == labels[..., None]).any(-1) & (labels >= 0)).sum()

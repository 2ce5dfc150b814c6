"""What training minimises and evaluation reports, for one batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.layers import Softmax
from timl_jax.net.net import Net
from timl_jax.ops import costs
from timl_jax.ops.layout import along
from timl_jax.ops.ranking import label_rank

Cost = Literal["cross_entropy", "mean_square_error"] | Callable[[Any, Any], Any] | None

_TERMS = {"cross_entropy": costs.cross_entropy_terms, "mean_square_error": costs.square_error_terms}


class Totals(NamedTuple):
    """Sums over examples, or over labelled pixels, which add across batches and devices."""

    cost: Any
    weight: Any
    correct: Any
    correct_top_n: Any
    labelled: Any

    def means(self) -> tuple[float, float | None, float | None]:
        """Give the loss, the accuracy and the top-N accuracy over any number of batches."""
        cost, weight, correct, top_n, labelled = (float(np.sum(each, dtype=np.float64)) for each in self)
        loss = cost / weight if weight else float("nan")
        return (loss, correct / labelled, top_n / labelled) if labelled else (loss, None, None)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A cost with its options. With no cost, labels get cross-entropy and float targets the square error."""

    cost: Cost = None
    class_weight: tuple[float, ...] | None = None
    ignore_label: int | None = None
    top_n: int = 5

    def __post_init__(self) -> None:
        if self.cost in (costs.cross_entropy, costs.mean_square_error):
            vars(self).update(cost=self.cost.__name__)  # type: ignore[union-attr]
        elif self.cost is costs.multinomial_cross_entropy:  # a final Softmax is taken off, so these are the same
            vars(self).update(cost="cross_entropy")
        if not callable(self.cost):
            _checks.choice("cost", self.cost, (None, *_TERMS))
        _checks.integer("top_n", self.top_n)

    def weighted(self, net: Net, class_weight: Sequence[float] | None) -> "Objective":
        """Give each of the net's classes a weight, or none."""
        weights, classes = None if class_weight is None else tuple(map(float, class_weight)), net.output_shape[0]
        if weights is not None and not (
            len(weights) == classes and all(0 <= w < np.inf for w in weights) and any(weights)
        ):
            raise ArgumentError(f"class_weight must be {classes} numbers of at least 0, not all 0; got {weights}")
        return dataclasses.replace(self, class_weight=weights)

    def check_targets(self, net: Net, targets: Any) -> None:
        """Refuse labels that the net has no output for, and targets that are not finite."""
        step = max(2**24 // max(targets[:1].size, 1), 1)
        for start in range(0, len(targets), step):
            some = np.asarray(targets[start : start + step])
            if _checks.is_float(some) and not callable(self.cost) and not np.isfinite(some).all():
                raise ArgumentError("some targets are NaN or infinite; leave those examples out")
            if not callable(self.cost) and _are_labels(some, len(net.output_shape) + 1):
                classes = net.output_shape[0]
                _checks.indices(f"labels for a net with {classes} outputs", some[some != self.ignore_label], 0, classes)

    def classifies(self, net: Net, targets: Any) -> bool:
        """Tell whether training on targets like these makes the net's outputs class scores."""
        labels = _are_labels(targets, len(net.output_shape) + 1)
        return net.output_shape[0] > 1 and (labels or self.cost == "cross_entropy")

    def totals(self, net: Net, logits: Any, targets: jax.Array, mask: jax.Array) -> Totals:
        """Score the output of `net.logits`. Built-in costs add up over the heads; the last gives the accuracy."""
        heads = {name: _fitted(y, targets) for name, y in _by_head(net, logits).items()}
        scores = heads[net.heads[-1]]
        labelled = _are_labels(targets, scores.ndim) and targets.shape[1:] == scores.shape[2:]
        if not labelled and (self.class_weight or self.ignore_label is not None):
            raise ArgumentError("class_weight and ignore_label need integer labels, one an example or one a pixel")
        counted, labels = mask, targets
        if labelled:
            counted = jnp.broadcast_to(along(mask, 0, targets.ndim), targets.shape)
            counted &= True if self.ignore_label is None else targets.astype(int) != self.ignore_label
            labels = jnp.where(counted, targets, 0)
        weights = counted.astype(scores.dtype)
        if self.class_weight:
            weights *= jnp.array(self.class_weight, scores.dtype).take(labels)
        if not callable(self.cost):
            values: Any = sum(self._built_in(net, name, y, labels) for name, y in heads.items())
            values = values if labelled else values.sum(range(1, values.ndim))
        elif weights.ndim == 1:
            values = self._custom(logits, labels)
        elif self.class_weight:
            raise ArgumentError("class_weight cannot reach the pixels inside your own cost; weight them there")
        else:
            values, weights = self._custom(logits, targets), mask.astype(scores.dtype)
        sums = [(jnp.where(weights > 0, values, 0) * weights).sum(), weights.sum()]
        if labelled and scores.shape[1] > 1:
            rank = jnp.where(labels.astype(int) < scores.shape[1], label_rank(scores, labels), self.top_n)
            sums += [
                flags.sum(dtype=scores.dtype)
                for flags in (counted & (rank == 0), counted & (rank < self.top_n), counted)
            ]
        return Totals(*sums, *[jnp.zeros_like(sums[1])] * (5 - len(sums)))

    def _built_in(self, net: Net, head: str, scores: jax.Array, targets: jax.Array) -> Any:
        cost = self.cost or ("cross_entropy" if _are_labels(targets, scores.ndim) else "mean_square_error")
        if cost == "cross_entropy" and scores.shape[1] == 1:
            raise ArgumentError(
                "cross-entropy needs one output a class, so at least two; for a number, use float targets"
            )
        if cost == "mean_square_error" and head in softmax_heads(net):
            scores = jax.nn.softmax(scores, 1)
        return _TERMS[str(cost)](scores, targets, 1)

    def _custom(self, outputs: Any, targets: jax.Array) -> jax.Array:
        cost: Any = self.cost
        if any(y.shape[1:2] == (1,) and y.ndim == targets.ndim + 1 for y in jax.tree.leaves(outputs)):
            # In batches of one, (N, 1) against (N,) cannot broadcast to (N, N).
            values = jax.vmap(lambda *pair: cost(*jax.tree.map(lambda a: a[None], pair)))(outputs, targets)
            values = values.ravel() if values.ndim > 1 else values
        else:
            values = cost(outputs, targets)
        if jnp.shape(values) != targets.shape[:1]:
            raise ArgumentError(f"a cost must give one value an example, {targets.shape[:1]}; got {jnp.shape(values)}")
        return values


def softmax_heads(net: Net) -> list[str]:
    """Name the heads that are a `Softmax`."""
    return [layer.name for layer in net.layers if isinstance(layer, Softmax) and layer.name in net.heads]


def last_scores(net: Net, outputs: Any, targets: jax.Array) -> jax.Array:
    """Give the last head's output, as it is compared with the targets."""
    return _fitted(_by_head(net, outputs)[net.heads[-1]], targets)


def _by_head(net: Net, outputs: Any) -> dict[str, jax.Array]:
    return outputs if len(net.heads) > 1 else {net.heads[0]: outputs}


def _fitted(scores: jax.Array, targets: jax.Array) -> jax.Array:
    """Drop the 1x1 pixel that global pooling leaves in Caffe's nets."""
    return scores[:, :, 0, 0] if scores.shape[2:] == (1, 1) and targets.ndim <= 2 else scores


def _are_labels(targets: Any, output_rank: int) -> bool:
    return targets.dtype.kind in "iu" and targets.ndim < output_rank

"""A task on the heads of one net: which of them give scores, and what turns those into predictions."""

import dataclasses
import functools

import jax

from timl_jax import _tasks
from timl_jax._checks import ArraySource
from timl_jax._tasks import TASKS, Task
from timl_jax.layers import Dropout, Flatten, GlobalMeanPool, Layer, Linear, MeanPool, Sigmoid, Softmax
from timl_jax.net import Net, Outputs

# The weight in the cost of each head whose weight is not 1, as (name, weight).
HeadWeights = tuple[tuple[str, float], ...]

_LAYERS: dict[str | None, type[Layer]] = {"softmax": Softmax, "sigmoid": Sigmoid}
_AVERAGING = (MeanPool, GlobalMeanPool, Flatten, Dropout, Linear)


@dataclasses.dataclass(frozen=True)
class Heads:
    """A net's outputs under a task."""

    net: Net
    task: Task
    head_weights: HeadWeights = ()

    @functools.cached_property
    def weights(self) -> dict[str, float]:
        """The weight of each head that has a cost. The others are only outputs."""
        weights = dict.fromkeys(self.net.heads, 1.0) | dict(self.head_weights)
        return {head: weight for head, weight in weights.items() if weight}

    @functools.cached_property
    def finished(self) -> dict[str, str]:
        """The heads that apply the task's output function themselves, each with the layer that does."""
        return self.net.endings(self._last)

    @functools.cached_property
    def averaged(self) -> set[str]:
        """The heads that are a softmax averaged over pixels, whose scores are their logarithms."""
        found = set()
        for head in self.net.heads if self.task.picks_one else ():
            chain = (layer for layer in self.net.leading_to(head) if not isinstance(layer, _AVERAGING))
            if (
                isinstance(last := next(chain, None), Softmax)
                and self.net.shapes[last.name][0] == self.net.shapes[head][0]
            ):
                found.add(head)
        return found - set(self.finished)

    @functools.cached_property
    def scores(self) -> list[str]:
        """The heads to which the output function is still to be applied."""
        done = {*self.finished, *self.averaged}
        return [head for head in self.weights if self.task.has_classes and head not in done]

    @functools.cached_property
    def logits(self) -> Net:
        """The net whose outputs a cost sees."""
        return self.net.without_last(self._last)

    @property
    def _last(self) -> type[Layer]:
        return _LAYERS.get(self.task.output, Softmax)

    def by_name[T](self, outputs: T | dict[str, T]) -> dict[str, T]:
        """Give the net's output as a dict, even if it has one head."""
        return outputs if isinstance(outputs, dict) else {self.net.heads[0]: outputs}

    def activate(self, scores: jax.Array) -> jax.Array:
        """Turn one head's scores into probabilities."""
        return jax.nn.sigmoid(scores) if self._last is Sigmoid else jax.nn.softmax(scores, 1)

    def predictions(self, outputs: Outputs) -> Outputs:
        """Turn the net's output into what `predict` gives."""
        found = {head: self.activate(y) if head in self.scores else y for head, y in self.by_name(outputs).items()}
        return found if len(found) > 1 else found[self.net.heads[0]]


def unsaid_task(net: Net) -> Task:
    """Give the task of a model that was told none. A net that applies its own softmax is left as it is."""
    task = _tasks.for_outputs(net.output_shape)
    if len(net.endings(Softmax)) == len(net.heads):
        return task
    for head in net.heads:
        for layer in net.leading_to(head):
            if isinstance(layer, Softmax):
                return TASKS["features"]
            if layer.name in net.weight_shapes[0]:
                break
    return task


def task_for_targets(net: Net, targets: ArraySource, cost: object) -> Task:
    """Give the task that was left unsaid, from the targets and the cost.

    Numbers that only look like probabilities are numbers to a net that ends in some other activation.
    """
    task = _tasks.for_targets(targets, net.output_shape, cost)
    if cost is None and task.has_classes and not task.are_labels(targets, net.output_shape):
        head = net.leading_to(net.heads[-1])[0]
        ends_otherwise = head.name not in net.weight_shapes[0] and net.input_shapes(head) == [net.output_shape]
        if ends_otherwise and head.name not in Heads(net, task).finished:
            return TASKS["regression"]
    return task

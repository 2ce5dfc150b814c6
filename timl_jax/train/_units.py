"""Regression on standardised targets, by a net that still gives their own units.

A step learns in other coordinates for the last layer's weights, so the model itself needs nothing added.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _tasks
from timl_jax import layers as L
from timl_jax._checks import ArraySource
from timl_jax.layers.internal import Arrays
from timl_jax.net import Net
from timl_jax.ops import along

# Scaling and shifting the input of one of these does the same to its output.
_TRANSPARENT = (L.Linear, L.Flatten, L.GlobalMeanPool, L.Resize, L.Upsample, L.Crop)


def output_layer(net: Net) -> L.Dense | L.Conv | L.ConvTranspose | None:
    """Give the layer whose channels are a one-headed net's outputs, if nothing after it bends their values."""
    layers = {layer.name: layer for layer in net.layers}
    layer = layers[net.heads[-1]]
    while type(layer) in _TRANSPARENT and layer.inputs[0] in layers:
        layer = layers[layer.inputs[0]]
    if len(net.heads) > 1 or not isinstance(layer, L.Dense | L.Conv | L.ConvTranspose):
        return None
    plain = layer.axis == 0 if isinstance(layer, L.Dense) else layer.groups == 1
    return layer if plain and net.shapes[layer.name][0] == net.output_shape[0] else None


class Units(NamedTuple):
    """The mean and the deviation of each output, and the layer that gives them, along an `axis` of its kernel."""

    layer: str
    axis: int
    mean: Sequence[float]
    deviation: Sequence[float]

    @classmethod
    def measure(cls, net: Net, targets: ArraySource) -> Units | None:
        """Measure the targets, if the net has an `output_layer`. Without a bias there, they are only scaled."""
        if (layer := output_layer(net)) is None:
            return None
        outputs, count = net.output_shape[0], targets[:1].size // net.output_shape[0] * len(targets)

        def means(power: int, centre: np.ndarray) -> np.ndarray:
            parts = (part.reshape(len(part), outputs, -1) - centre[None, :, None] for part in _tasks.in_parts(targets))
            return sum(((part**power).sum((0, 2)) for part in parts), np.zeros(outputs)) / count

        mean = means(1, np.zeros(outputs)) * layer.bias
        deviation = np.sqrt(means(2, mean))
        deviation = np.where(deviation > np.maximum(1e-7 * np.abs(mean), 1e-18), deviation, 1)
        return cls(layer.name, int(isinstance(layer, L.ConvTranspose)), tuple(mean.tolist()), tuple(deviation.tolist()))

    def standardised(self, targets: jax.Array) -> jax.Array:
        """Take a batch of targets to a mean of 0 and a deviation of 1."""
        mean, deviation = self._along(min(targets.ndim - 1, 1), targets.ndim)
        return (targets - mean) / deviation

    def restored(self, outputs: jax.Array) -> jax.Array:
        """Undo `standardised`."""
        mean, deviation = self._along(1, outputs.ndim)
        return outputs * deviation + mean

    def to_standard(self, params: Arrays) -> Arrays:
        """Give the parameters with which the net's outputs are standardised."""
        own = params[self.layer]
        changed = {"weight": own["weight"] / self._along(self.axis, own["weight"].ndim)[1]}
        changed |= {"bias": self.standardised(own["bias"][None])[0]} if "bias" in own else {}
        return params | {self.layer: changed}

    def from_standard(self, params: Arrays) -> Arrays:
        """Undo `to_standard`."""
        own = params[self.layer]
        changed = {"weight": own["weight"] * self._along(self.axis, own["weight"].ndim)[1]}
        changed |= {"bias": self.restored(own["bias"][None])[0]} if "bias" in own else {}
        return params | {self.layer: changed}

    def _along(self, axis: int, ndim: int) -> list[jax.Array]:
        return [along(jnp.array(each, jnp.float32), axis, ndim) for each in (self.mean, self.deviation)]

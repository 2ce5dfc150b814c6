"""A net while it is being imported: its layers by number, with their weights and the names that they will get."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.interop._onnx._parsing import MAX_CONSTANT_VALUES
from timl_jax.layers import Dropout, Layer, Linear
from timl_jax.layers.internal import Arrays
from timl_jax.net import INPUT, Net, blaming, bounded_shape

LayerWeights = dict[str, np.ndarray]

MAX_LAYERS = 10_000


class Draft:
    """Layers in order. Each one's `name` is the label that it would like, and its key is its number as text.

    Attributes:
        label: the label of the layers that are added next.
        learned: the layers whose outputs depend on a weight that is trained.
    """

    def __init__(self, input_shape: Shape) -> None:
        self.layers: dict[str, Layer] = {}
        self.weights: dict[str, LayerWeights] = {}
        self.shapes = {INPUT: bounded_shape(input_shape)}
        self.label, self.learned = "", set[str]()
        self._known: dict[Layer, str] = {}
        self._values = 0

    def add(self, layer: Layer, *inputs: str, fixed: bool = False, **weights: np.ndarray | None) -> str:
        """Add a layer, unless the same is there already, and give its key. `fixed` weights are not trained."""
        layer, own = dataclasses.replace(layer, inputs=inputs), {n: w for n, w in weights.items() if w is not None}
        if layer in self._known:
            return self._known[layer]
        key, self._values = str(len(self.shapes)), self._values + sum(each.size for each in own.values())
        if self._values > MAX_CONSTANT_VALUES or len(self.layers) >= MAX_LAYERS:
            raise ArgumentError(
                f"the net is past the limit of {MAX_CONSTANT_VALUES:,} weights or {MAX_LAYERS:,} layers"
            )
        self.shapes[key] = bounded_shape(layer.shape(*(self.shapes[source] for source in inputs)))
        self.layers[key], self.weights[key] = dataclasses.replace(layer, name=self.label), own
        if not own and not isinstance(layer, Dropout):
            self._known[layer] = key
        if (own and not fixed) or self.learned.intersection(inputs):
            self.learned.add(key)
        return key

    def source(self, layer: Layer | None, place: int = 0) -> Any:
        """Give the layer that another reads, or None for the image or for the source of None."""
        return None if layer is None else self.layers.get(layer.inputs[place])

    def prune(self, outputs: Mapping[str, str]) -> collections.Counter[str]:
        """Drop the layers that lead to no output, and count the readers of the rest. An output is one."""
        readers = collections.Counter(outputs.values())
        for key in reversed([*self.layers]):
            if readers[key]:
                readers.update(self.layers[key].inputs)
            else:
                del self.layers[key]
        return readers

    def finish(self, outputs: Mapping[str, str]) -> tuple[Net, Arrays, Arrays]:
        """Give the net and its weights. `outputs` has the key for each head's name, and the heads keep its order."""
        readers, heads = self.prune(outputs), set[str]()
        for name, key in outputs.items():
            # A layer that has weights keeps its own name, by which it can be frozen.
            if key == INPUT or readers[key] > 1 or (self.weights[key] and self.layers[key].name != name):
                self.layers[key := f"output {len(heads)}"] = Linear(inputs=(outputs[name],))
            heads.add(key)
            self.layers[key] = dataclasses.replace(self.layers.pop(key), name=name)
        names, counts = {INPUT: INPUT}, collections.Counter[str]()
        taken = {INPUT}
        for key in sorted(self.layers, key=lambda key: (key not in heads, not self.weights.get(key))):
            stem = self.layers[key].name or type(self.layers[key]).__name__.lower()
            name = self.layers[key].name
            while not name or name in taken:
                counts[stem] += 1
                name = f"{stem}_{counts[stem]}" if self.layers[key].name else f"{stem}{counts[stem]}"
            names[key] = name
            taken.add(name)
        layers = [
            dataclasses.replace(layer, name=names[key], inputs=[names[source] for source in layer.inputs])
            for key, layer in self.layers.items()
        ]
        net = Net(self.shapes[INPUT], layers, conv_method="precise")
        return net, *_shaped(net, {names[key]: self.weights.get(key, {}) for key in self.layers})


def _shaped(net: Net, weights: Mapping[str, LayerWeights]) -> tuple[Arrays, Arrays]:
    """Part the weights into parameters and state."""
    for layer in net.layers:
        found = {part: array.shape for part, array in weights[layer.name].items()}
        wanted = {part: like.shape for tree in net.weight_shapes for part, like in tree.get(layer.name, {}).items()}
        with blaming(layer):
            if found != wanted:
                raise ArgumentError(f"on {net.input_shapes(layer)[0]} it needs weights {wanted}, but they are {found}")
    return jax.device_put(
        tuple(
            {name: {part: np.array(weights[name][part], np.float32) for part in parts} for name, parts in tree.items()}
            for tree in net.weight_shapes
        )
    )

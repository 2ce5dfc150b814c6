"""Putting back the layers that an exporter spelled out. No rule changes what the net computes.

A rule gives a layer, with its weights, to stand in the place of one; the layers that it skips are then pruned.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from timl_jax import layers as L
from timl_jax.interop._onnx._draft import Draft, LayerWeights
from timl_jax.layers.internal import Pointwise
from timl_jax.net import INPUT

Rewrite = tuple[L.Layer, LayerWeights] | None
Readers = collections.Counter[str]

_ACTIVATIONS = (L.Silu(), L.HardSwish(), L.HardSigmoid(), L.Gelu(), L.Gelu(approximate=True))
_LONGEST_FORMULA = 10
_PROBE = np.concatenate([np.linspace(-9, 9, 289), np.logspace(1, 12, 23), -np.logspace(1, 12, 23)], dtype="f")[None]


def simplify(draft: Draft, outputs: Mapping[str, str]) -> None:
    """Apply each rule to each layer."""
    for rule in _RULES:
        readers = draft.prune(outputs)
        for key in draft.layers:
            if rewrite := rule(draft, key, readers):
                draft.layers[key], draft.weights[key] = rewrite


def _activation(draft: Draft, key: str, readers: Readers) -> Rewrite:
    """Know an activation by its values, in whatever order its formula was written."""
    members, open_ends, found = list[str](), {key}, None
    while len(members) < _LONGEST_FORMULA and (latest := max(open_ends, key=_place)) != INPUT:
        if not isinstance(draft.layers[latest], Pointwise | L.Add | L.Multiply):
            break
        members.insert(0, latest)
        open_ends = open_ends - {latest} | set(draft.layers[latest].inputs)
        if len(open_ends) == 1 and len(members) > 1:
            numbers = {name: str(number) for number, name in enumerate([*open_ends, *members])}
            steps = (draft.layers[name] for name in members)
            formula = tuple(dataclasses.replace(s, name="", inputs=tuple(numbers[n] for n in s.inputs)) for s in steps)
            if known := _recognised(formula):
                found = dataclasses.replace(known, name=draft.layers[key].name, inputs=tuple(open_ends)), LayerWeights()
    return found


def _place(key: str) -> int:
    return 0 if key == INPUT else int(key)


@functools.lru_cache(maxsize=256)
def _recognised(formula: tuple[L.Layer, ...]) -> L.Layer | None:
    values = [jnp.asarray(_PROBE)]
    for layer in formula:
        values.append(layer.apply({}, {}, L.Context(), *(values[int(number)] for number in layer.inputs))[0])
    return next((each for each in _ACTIVATIONS if np.allclose(values[-1], _curve(each), rtol=1e-6, atol=1e-6)), None)


@functools.cache
def _curve(activation: Pointwise) -> np.ndarray:
    return np.asarray(activation.function(jnp.asarray(_PROBE)))


def _powers(draft: Draft, key: str, readers: Readers) -> Rewrite:
    layer = draft.layers[key]
    if not (isinstance(layer, L.Power) and isinstance(inner := draft.source(layer), L.Power)):
        return None
    scale, shift = layer.scale * inner.scale, layer.scale * inner.shift + layer.shift
    if inner.power == 1 and max(abs(scale), abs(shift)) < 1e38:
        return dataclasses.replace(layer, scale=scale, shift=shift, inputs=inner.inputs), {}
    if (inner.power, layer.power, layer.scale, layer.shift) == (0.5, -1, 1, 0):
        return dataclasses.replace(inner, power=-0.5), {}
    return None


def _is(layer: L.Layer | None, like: L.Layer) -> bool:
    return layer is not None and dataclasses.replace(layer, name="", inputs=()) == like


def _layer_norm(draft: Draft, key: str, readers: Readers) -> Rewrite:
    """`(x - mean(x)) · (mean((x - mean(x))²) + eps) ^ -0.5`, along the channels."""
    layer, mean = draft.layers[key], L.Reduce("mean", (0,))
    if not isinstance(layer, L.Multiply):
        return None
    centred, root = draft.source(layer), draft.source(layer, 1)
    if not (_is(centred, L.Add(coefficients=(1, -1))) and isinstance(root, L.Power) and root.shift >= 0):
        return None
    average, squares = draft.source(centred, 1), draft.source(draft.source(root))
    if not (_is(average, mean) and average.inputs == centred.inputs[:1] and _is(draft.source(root), mean)):
        return None
    squared = _is(squares, L.Power(2)) or isinstance(squares, L.Multiply)
    if squared and set(squares.inputs) == {layer.inputs[0]} and _is(root, L.Power(-0.5, shift=root.shift)):
        return L.LayerNorm(eps=root.shift, affine=False, name=layer.name, inputs=average.inputs), {}
    return None


def _between_reshapes(draft: Draft, key: str, readers: Readers) -> Rewrite:
    """A group normalisation or a shuffle: something done to the groups of channels, and the shape put back."""
    middle = draft.source(layer := draft.layers[key])
    if not (isinstance(layer, L.Reshape | L.Flatten) and isinstance(first := draft.source(middle), L.Reshape)):
        return None
    shape, grouped = draft.shapes[key], draft.shapes[middle.inputs[0]]
    if draft.shapes[first.inputs[0]] != shape or shape[0] % (groups := grouped[0]):
        return None
    if isinstance(middle, L.GroupNorm) and middle.groups == groups:
        weights = {part: each.repeat(shape[0] // groups) for part, each in draft.weights[layer.inputs[0]].items()}
        return dataclasses.replace(middle, inputs=first.inputs), weights
    if _is(middle, L.Transpose((1, 0, *range(2, len(grouped))))) and groups * grouped[1] == shape[0]:
        return L.ChannelShuffle(groups, name=layer.name, inputs=first.inputs), {}
    return None


def _channel_terms(draft: Draft, key: str, readers: Readers) -> Rewrite:
    """Fold a factor or a term into the layer before, if that has a place for it."""
    layer, own = draft.layers[key], draft.weights[key]
    if not isinstance(layer, L.Scale | L.Affine) or layer.inputs[0] == INPUT or readers[layer.inputs[0]] > 1:
        return None
    before, weights = draft.source(layer), draft.weights[layer.inputs[0]]
    if isinstance(layer, L.Affine):
        if not (isinstance(before, L.Affine) and before.size == layer.size):
            return None
        return before, {
            "scale": weights["scale"] * own["scale"],
            "shift": weights["shift"] * own["scale"] + own["shift"],
        }
    bias = weights.get("bias", 0) * own["scale"] + own.get("bias", 0)
    scaled = weights | {"scale": weights.get("scale", 1) * own["scale"], "bias": bias}
    if isinstance(before, L.BatchNorm | L.GroupNorm | L.LayerNorm):
        return dataclasses.replace(before, affine=True, name=_named(before, layer)), scaled
    if isinstance(before, L.Scale):
        return dataclasses.replace(before, bias=True), scaled
    has_bias = isinstance(before, L.Conv | L.ConvTranspose) or (isinstance(before, L.Dense) and before.axis == 0)
    if has_bias and layer.bias and (own["scale"] == 1).all():
        return dataclasses.replace(before, bias=True, name=layer.name or before.name), weights | {"bias": bias}
    return None


def _named(norm: Any, scale: L.Layer) -> str:
    """The trained weights of a group or layer normalisation, and so its name, come with the factor after it."""
    return norm.name if isinstance(norm, L.BatchNorm) else scale.name or norm.name


def _padding(draft: Draft, key: str, readers: Readers) -> Rewrite:
    layer = draft.layers[key]
    if not (isinstance(layer, L.Conv) and layer.padding == 0 and isinstance(pad := draft.source(layer), L.Pad)):
        return None
    if not _is(pad, L.Pad(pad.padding)):
        return None
    return dataclasses.replace(layer, padding=tuple(pad.sides[1:]), inputs=pad.inputs), draft.weights[key]


def _flat_pool(draft: Draft, key: str, readers: Readers) -> Rewrite:
    layer = draft.layers[key]
    if isinstance(layer, L.Flatten) and isinstance(pool := draft.source(layer), L.GlobalMeanPool):
        return (dataclasses.replace(pool, keepdims=False), {}) if readers[layer.inputs[0]] == 1 else None
    return None


def _relative_size(draft: Draft, key: str, readers: Readers) -> Rewrite:
    """Resize to the size of the image or of an earlier layer that has it, so that the net takes other sizes too."""
    layer = draft.layers[key]
    if not isinstance(layer, L.Resize) or layer.size is None:
        return None
    earlier = (name for name in reversed(draft.layers) if _place(name) < _place(key))
    like = next((name for name in (INPUT, *earlier) if draft.shapes[name][1:] == layer.size), None)
    return None if like is None else (dataclasses.replace(layer, size=None, inputs=(*layer.inputs, like)), {})


_RULES: list[Callable[[Draft, str, Readers], Rewrite]] = [
    _activation,
    _powers,
    _layer_norm,
    _between_reshapes,
    _channel_terms,
    _padding,
    _flat_pool,
    _relative_size,
]

"""The one place where a net is rewritten before it runs: from its layers and parameters to fewer, faster steps."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from timl_jax import layers as L
from timl_jax._checks import Shape
from timl_jax.layers import Layer
from timl_jax.layers.internal import Arrays, Fused
from timl_jax.ops import pooling_passes

_ORDER = ("shift", "norm", "residual", "activation", "pool")
_ACTIVATIONS: dict[Layer, str] = {
    L.Relu(): "relu",
    L.Relu6(): "relu6",
    L.Silu(): "silu",
    L.HardSwish(): "hard_swish",
    L.Gelu(): "gelu",
}


class NetStep(NamedTuple):
    """A layer with its parameters. It has the state, the random key and the freezing of the listed layer `owner`."""

    layer: Layer
    params: Arrays
    owner: str


def lower_net(
    layers: Sequence[Layer], shapes: Mapping[str, Shape], params: Arrays, kept: Collection[str]
) -> list[NetStep]:
    """Give steps that compute what the layers do. The heads, and the layers named in `kept`, still have outputs."""
    steps = [NetStep(layer, params.get(layer.name, {}), layer.name) for layer in layers]
    return fuse(list(split_biases(steps)), shapes, kept)


def split_biases(steps: Sequence[NetStep]) -> Iterator[NetStep]:
    """Take the bias out of each convolution, so that it can join what follows."""
    names = {step.layer.name for step in steps}
    for layer, params, owner in steps:
        if _is_exactly(layer, L.Conv, L.ConvTranspose) and layer.bias:
            name = layer.name
            while name in names:
                name += "'"
            names.add(name)
            yield NetStep(dataclasses.replace(layer, name=name, bias=False), {"weight": params["weight"]}, owner)
            yield NetStep(Fused(name=layer.name, inputs=(name,), shift=True), {"shift": params["bias"]}, owner)
        else:
            yield NetStep(layer, params, owner)


def fuse(steps: Sequence[NetStep], shapes: Mapping[str, Shape], kept: Collection[str]) -> list[NetStep]:
    """Join each run of layers that `Fused` can do in one pass, if nothing else needs the values between them."""
    readers = collections.Counter(source for step in steps for source in step.layer.inputs)
    found: dict[str, NetStep] = {}
    for step in steps:
        spare = [name for name in step.layer.inputs if name in found and readers[name] == 1 and name not in kept]
        for name in spare:
            if joined := _join(found[name], step, shapes):
                del found[name]
                step = joined
                break
        found[step.layer.name] = step
    return list(found.values())


def _join(first: NetStep, second: NetStep, shapes: Mapping[str, Shape]) -> NetStep | None:
    before, after = as_fused(first.layer, shapes), as_fused(second.layer, shapes)
    if before is None or after is None:
        return None
    done, (stage,) = [name for name in _ORDER if getattr(before, name)], [n for n in _ORDER if getattr(after, n)]
    pool, activation = before.pool or after.pool, before.activation or after.activation
    maximum = pool is not None and pool.kind == "max"
    commutes = maximum and after.activation == "relu"
    if stage == "shift" or not (commutes or _ORDER.index(done[-1]) < _ORDER.index(stage)):
        return None
    if maximum and activation not in (None, "relu"):
        return None
    inputs = (*before.inputs, *(source for source in after.inputs if source != before.name))
    layer = dataclasses.replace(before, name=after.name, inputs=inputs, **{stage: getattr(after, stage)})
    return NetStep(layer, first.params | second.params, second.owner if stage == "norm" else first.owner)


def as_fused(layer: Layer, shapes: Mapping[str, Shape]) -> Fused | None:
    """Write a layer as a `Fused`, if it can be."""
    fused = Fused(name=layer.name, inputs=layer.inputs)
    if isinstance(layer, Fused):
        return layer
    if _is_exactly(layer, L.BatchNorm) or _is_exactly(layer, L.Scale):
        return dataclasses.replace(fused, norm=layer)
    if _is_exactly(layer, L.Add) and len(layer.inputs) == 2 and not layer.coefficients:
        alike = shapes[layer.inputs[0]] == shapes[layer.inputs[1]]
        return dataclasses.replace(fused, residual=True) if alike else None
    if _is_exactly(layer, L.MaxPool, L.MeanPool):
        pool = layer.pool(shapes[layer.inputs[0]])
        return dataclasses.replace(fused, pool=pool) if len(pooling_passes(pool.windows)) == 1 else None
    activation = _ACTIVATIONS.get(dataclasses.replace(layer, name="", inputs=()))
    return dataclasses.replace(fused, activation=activation) if activation else None


def _is_exactly[Kind](layer: Layer, *kinds: type[Kind]) -> TypeGuard[Kind]:
    """A user's subclass of a built-in layer may compute anything, so it is never rewritten."""
    return type(layer) in kinds

"""The rest of a net's lowering, for weights that stay the same over many calls on a CPU.

Normalisation is folded into each convolution, which takes in the steps around it and has its weights packed.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from timl_jax import layers as L
from timl_jax._programs import cached_program
from timl_jax._windows import Windows
from timl_jax.kernels import LARGEST_TILE, LINE, PRECISE_TILE, ConvChain, Convolution, Launch, Target, blocks
from timl_jax.layers.internal import Arrays, Fused, PackedConv
from timl_jax.net._graph import INPUT, Graph
from timl_jax.net._lowering import NetStep, as_fused, lower_net

_TILES = {"auto": LARGEST_TILE, "precise": PRECISE_TILE}


class _Folded(NamedTuple):
    """A chain's OIHW weights and its offsets."""

    layer: PackedConv
    kernel: np.ndarray
    offset: np.ndarray


def pack_net(
    net: Graph, weights: tuple[Arrays, Arrays], wanted: Collection[str], batch: int, target: Target, device: jax.Device
) -> tuple[list[NetStep], jax.Array]:
    """Give the steps at test for a batch of one size, and the store that is the parameter of each `PackedConv`."""
    params, state = weights
    steps = {step.layer.name: step for step in lower_net(net.layers, net.shapes, params, wanted)}
    readers = collections.Counter([*wanted, *(source for step in steps.values() for source in step.layer.inputs)])
    fusible = (step._replace(layer=fused) for step in steps.values() if (fused := as_fused(step.layer, net.shapes)))
    followers, chains, line = {step.layer.inputs[0]: step for step in fusible}, [], 0
    for step in list(steps.values()):
        if (layer := _alone(net, step, batch, target)) is None:
            continue
        source = layer.inputs[0]
        after = followers.get(layer.name) if readers[layer.name] == 1 else None
        if after and isinstance(after.layer, Fused):
            del steps[layer.name]
            layer = _followed(layer, after.layer)
        if readers[source] == 1 and type(step.layer) is L.Conv and (gate := _gate(net, steps.get(source))):
            del steps[source]
            chain = dataclasses.replace(layer.chain, gated=True)
            layer = dataclasses.replace(layer, chain=chain, inputs=(gate[0], *layer.inputs[1:], gate[1]))
        steps[layer.name] = NetStep(layer := dataclasses.replace(layer, line=line), {}, "")
        chains.append(_Folded(layer, *_folded(_filters(net, step), step.params.get("bias", 0), after, state)))
        line += blocks(layer.chain.header + layer.launches.packed.floats, LINE)
    return list(steps.values()), _store(chains, line, device)


def _alone(net: Graph, step: NetStep, batch: int, target: Target) -> PackedConv | None:
    """Write a convolution, or a dense layer on whole examples, as a chain with no other step."""
    layer, shape = step.layer, net.shapes.get(step.layer.inputs[0], ())
    if type(layer) is L.Conv and net.conv_method in _TILES:
        problem = layer.problem(shape)
        convolution = Convolution("y", batch, problem.windows, problem.channels, problem.filters, problem.groups)
        chain, tile = ConvChain(convolution, planar=layer.inputs[0] == INPUT), _TILES[net.conv_method]
    elif type(layer) is L.Dense and layer.axis == 0:
        chain, tile = (
            ConvChain(Convolution("y", batch, Windows.over((1, 1), 1), math.prod(shape), layer.features, 1)),
            1,
        )
    else:
        return None
    output = layer.shape(shape)
    return PackedConv(name=layer.name, inputs=layer.inputs, chain=chain, target=target, tile=tile, output=output)


def _followed(layer: PackedConv, after: Fused) -> PackedConv:
    chain = dataclasses.replace(layer.chain, residual=after.residual, activation=after.activation, pool=after.pool)
    inputs = (*layer.inputs, *after.inputs[1:])
    return dataclasses.replace(layer, name=after.name, inputs=inputs, chain=chain, output=after.shape(layer.output))


def _gate(net: Graph, step: NetStep | None) -> Sequence[str] | None:
    """Name the image and the gate, if a step multiplies each channel of an image by a number."""
    if step is None or type(layer := step.layer) is not L.Multiply or len(layer.inputs) != 2:
        return None
    gate, image = sorted(layer.inputs, key=lambda name: math.prod(net.shapes[name]))
    shape = net.shapes[image]
    return (image, gate) if len(shape) == 3 and net.shapes[gate] == (shape[0], 1, 1) != shape else None


def _filters(net: Graph, step: NetStep) -> np.ndarray:
    """Give a layer's weights as OIHW. A dense layer's inputs go in the order of an example with the channels last."""
    weight = np.asarray(step.params["weight"], np.float32)
    if isinstance(step.layer, L.Conv):
        return weight
    shape = net.shapes[step.layer.inputs[0]]
    return np.moveaxis(weight.reshape(-1, *shape), 1, -1).reshape(len(weight), -1, 1, 1)


def _folded(kernel: np.ndarray, bias: Arrays, after: NetStep | None, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Give the weights and the offset that do the work of a bias, and of the shift and normalisation after it."""
    offset = np.zeros(len(kernel)) + np.asarray(bias, np.float64)
    if after is None or not isinstance(after.layer, Fused):
        return kernel, offset.astype(np.float32)
    own = {name: np.asarray(each, np.float64) for name, each in (after.params | state.get(after.owner, {})).items()}
    offset += own.get("shift", 0)
    if (norm := after.layer.norm) is not None:
        with np.errstate(all="ignore"):  # weights that are not finite give such outputs, as they do unfolded
            gain = own.get("scale", np.ones(len(kernel)))
            if isinstance(norm, L.BatchNorm):
                gain, offset = gain / np.sqrt(own["variance"] + norm.eps), offset - own["mean"]
            kernel, offset = kernel * gain.astype(np.float32)[:, None, None, None], offset * gain + own.get("bias", 0)
    return kernel, offset.astype(np.float32)


def _store(chains: Sequence[_Folded], lines: int, device: jax.Device) -> jax.Array:
    """Pack weights into one array. NumPy asks for huge pages for it, and JAX takes it as it is if it is aligned."""
    store = np.zeros((lines + 1) * LINE, np.float32)
    store = store[-(store.ctypes.data // store.itemsize) % LINE :][: lines * LINE]
    packed = [layer.launches.packed.arrange(kernel) for layer, kernel, _ in chains]
    if places := [place for place, each in enumerate(chains) if each.layer.launches.transform]:
        program = cached_program(_transformed, tuple(chains[place].layer.launches.transform for place in places))
        for place, weights in zip(places, program(jax.device_put([packed[n] for n in places], device)), strict=True):
            packed[place] = np.asarray(weights)
    for (layer, _, offset), weights in zip(chains, packed, strict=True):
        own = store[layer.line * LINE :]
        own[: len(offset)], own[layer.chain.header :][: len(weights)] = offset, weights
    return jax.device_put(store, device, may_alias=True)


def _transformed(transforms: Sequence[Launch], weights: Sequence[jax.Array]) -> list[jax.Array]:
    return [transform(each)[0] for transform, each in zip(transforms, weights, strict=True)]

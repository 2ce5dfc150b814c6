"""The rest of a net's lowering, for weights that stay the same over many calls on a CPU.

Normalisation is folded into each convolution, which takes in the steps around it and has its weights packed.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import jax
import numpy as np

from timl_jax import layers as L
from timl_jax._programs import kept
from timl_jax._windows import Windows
from timl_jax.kernels.conv.chain import Chain
from timl_jax.kernels.conv.convolution import Convolution
from timl_jax.kernels.conv.toom_cook import LARGEST_TILE, PRECISE_TILE
from timl_jax.kernels.kernel import Target, round_up
from timl_jax.layers._contract import Arrays
from timl_jax.layers._fused import Fused
from timl_jax.layers._packed import PackedConv
from timl_jax.net.graph import INPUT, Graph
from timl_jax.net.lowering import Step, as_fused, lower

_TILES = {"auto": LARGEST_TILE, "precise": PRECISE_TILE}
# In floats. JAX takes memory that is aligned like this as it is.
_ALIGNMENT = 16


def pack(
    net: Graph, weights: tuple[Arrays, Arrays], wanted: Collection[str], batch: int, target: Target, device: jax.Device
) -> list[Step]:
    """Give the steps at test for a batch of one size, with the weights that they have not kept on a `device`."""
    params, state = weights
    steps = {step.layer.name: step for step in lower(net.layers, net.shapes, params, wanted)}
    readers = collections.Counter([*wanted, *(source for step in steps.values() for source in step.layer.inputs)])
    fusible = (step._replace(layer=fused) for step in steps.values() if (fused := as_fused(step.layer, net.shapes)))
    followers, folded = {step.layer.inputs[0]: step for step in fusible}, {}
    for step in list(steps.values()):
        if (layer := _alone(net, step, batch, target)) is None:
            continue
        source = layer.inputs[0]
        after = followers.get(layer.name) if readers[layer.name] == 1 else None
        gate = _gate(net, steps.get(source)) if readers[source] == 1 and type(step.layer) is L.Conv else None
        if after and isinstance(after.layer, Fused):
            layer = _followed(layer, after.layer)
        if gate:
            chain = dataclasses.replace(layer.chain, gated=True)
            layer = dataclasses.replace(layer, chain=chain, inputs=(gate[0], *layer.inputs[1:], gate[1]))
        if layer.launches:
            for gone in [step.layer.name] * bool(after) + [source] * bool(gate):
                del steps[gone]
            kernel, offset = _folded(_filters(net, step), step.params.get("bias", 0), after, state)
            folded[layer.name] = {"weights": layer.launches.packed.arrange(kernel), "offset": offset}
            steps[layer.name] = Step(layer, {}, "")
    placed = _placed(folded, device)
    return _transformed([step._replace(params=placed.get(name, step.params)) for name, step in steps.items()])


def _placed(tree: Arrays, device: jax.Device) -> Arrays:
    """Put arrays side by side in one block of memory, for which NumPy asks for huge pages if it is large."""
    arrays, structure = jax.tree.flatten(tree)
    starts = np.cumsum([0, *(round_up(array.size, _ALIGNMENT) for array in arrays)])
    block = np.empty(starts[-1] + _ALIGNMENT, np.float32)
    block = block[-(block.ctypes.data // block.itemsize) % _ALIGNMENT :]
    views = [block[start : start + array.size] for start, array in zip(starts, arrays, strict=False)]
    for view, array in zip(views, arrays, strict=True):
        view[...] = array
    return jax.tree.unflatten(structure, jax.device_put(views, device, may_alias=True))


def _alone(net: Graph, step: Step, batch: int, target: Target) -> PackedConv | None:
    """Write a convolution, or a dense layer on whole examples, as a chain with no other step."""
    layer, shape = step.layer, net.shapes.get(step.layer.inputs[0], ())
    if type(layer) is L.Conv and net.conv_method in _TILES:
        problem = layer.problem(shape)
        convolution = Convolution("y", batch, problem.windows, problem.channels, problem.filters, problem.groups)
        chain, tile = Chain(convolution, planar=layer.inputs[0] == INPUT), _TILES[net.conv_method]
    elif type(layer) is L.Dense and layer.axis == 0:
        chain, tile = Chain(Convolution("y", batch, Windows.over((1, 1), 1), math.prod(shape), layer.features, 1)), 1
    else:
        return None
    output = layer.shape(shape)
    return PackedConv(name=layer.name, inputs=layer.inputs, chain=chain, target=target, tile=tile, output=output)


def _followed(layer: PackedConv, after: Fused) -> PackedConv:
    chain = dataclasses.replace(layer.chain, residual=after.residual, activation=after.activation, pool=after.pool)
    inputs = (*layer.inputs, *after.inputs[1:])
    return dataclasses.replace(layer, name=after.name, inputs=inputs, chain=chain, output=after.shape(layer.output))


def _gate(net: Graph, step: Step | None) -> Sequence[str] | None:
    """Name the image and the gate, if a step multiplies each channel of an image by a number."""
    if step is None or type(layer := step.layer) is not L.Multiply or len(layer.inputs) != 2:
        return None
    gate, image = sorted(layer.inputs, key=lambda name: math.prod(net.shapes[name]))
    shape = net.shapes[image]
    return (image, gate) if len(shape) == 3 and net.shapes[gate] == (shape[0], 1, 1) != shape else None


def _filters(net: Graph, step: Step) -> np.ndarray:
    """Give a layer's weights as OIHW. A dense layer's inputs go in the order of an example with the channels last."""
    weight = np.asarray(step.params["weight"], np.float32)
    if isinstance(step.layer, L.Conv):
        return weight
    shape = net.shapes[step.layer.inputs[0]]
    return np.moveaxis(weight.reshape(-1, *shape), 1, -1).reshape(len(weight), -1, 1, 1)


def _folded(kernel: np.ndarray, bias: Arrays, after: Step | None, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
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


def _transformed(steps: list[Step]) -> list[Step]:
    """Run the weights' transforms, all in one program."""
    todo = [step for step in steps if isinstance(layer := step.layer, PackedConv) and layer.launches.transform]
    if todo:
        program = kept(_transforms, tuple(step.layer for step in todo))
        for step, weights in zip(todo, program([step.params["weights"] for step in todo]), strict=True):
            step.params["weights"] = weights
    return steps


def _transforms(layers: Sequence[PackedConv], weights: Sequence[jax.Array]) -> list[jax.Array]:
    return [layer.launches.transform(each)[0] for layer, each in zip(layers, weights, strict=True)]

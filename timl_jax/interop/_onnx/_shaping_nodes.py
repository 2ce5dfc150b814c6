"""The ONNX operators that move, choose or resample values, as layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from timl_jax import _checks
from timl_jax import layers as L
from timl_jax.interop._onnx._parsing import Converter, Node, supported
from timl_jax.interop._onnx._values import MAX_REPEATS, OnnxValue, Raveled
from timl_jax.interop._onnx._weighted_nodes import brief
from timl_jax.ops import Alignment

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _reshape(node: Node) -> OnnxValue:
    asked, x = node.get("shape", []), node.inputs[0]
    if asked == [-1] and x.batch_axis == 0 and 1 < x.batch < math.prod(x.shape):
        return Raveled(**vars(x.regrouped([x.batch, math.prod(x.shape[1:])])))
    shape = [x.shape[axis] if size == 0 and not node.get("allowzero") else size for axis, size in enumerate(asked)]
    rest = math.prod(x.shape) // max(-math.prod(shape), 1)
    return x.regrouped([rest if size == -1 else size for size in shape])


def _flatten(node: Node) -> OnnxValue:
    x, axis = node.inputs[0], node.get("axis")
    return x.regrouped([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _squeeze(node: Node) -> OnnxValue:
    x = node.inputs[0]
    return x.squeezed(node.get("axes") or [axis for axis, size in enumerate(x.shape) if size == 1])


def _concat(node: Node) -> OnnxValue:
    values = [each for each in node.inputs if math.prod(each.shape)]
    like = next(each for each in values if isinstance(each, OnnxValue))
    first, *rest = (each if isinstance(each, OnnxValue) else _constant(each, like, node.get("axis")) for each in values)
    layer = L.Concat(axis=first.own_axis(node.get("axis")))
    return first.through(layer, *(each.arranged(first.order) for each in rest)) if rest else first


def _constant(array: np.ndarray, like: OnnxValue, axis: int) -> OnnxValue:
    """Give a constant, which has the shape of a value but along one axis, as the output of a layer."""
    x, values = like.taken(axis, range(1)).whole(), like.aligned(array.astype(np.float32))
    return x.at(x.draft.add(L.Affine(values.shape), x.key, fixed=True, scale=np.zeros_like(values), shift=values))


def _slice(node: Node) -> OnnxValue:
    starts, ends, x = node.get("starts"), node.get("ends"), node.inputs[0]
    axes, steps = node.get("axes", range(len(starts))), node.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = x.taken(axis, range(x.shape[x.place(axis)])[start:end:step])
    return x


def _split(node: Node) -> list[OnnxValue]:
    x, axis, count = node.inputs[0], node.get("axis"), len(node.proto.output)
    places = range(x.shape[x.place(axis)])
    sizes = node.get("split") or [-(-len(places) // count)] * count
    return [x.taken(axis, places[end - size : end]) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def _gather(node: Node) -> OnnxValue:
    return _gathered(node.inputs[0], node.inputs[0].place(node.get("axis")), node.array(1))


def _gather_nd(node: Node) -> OnnxValue:
    indices, x = node.array(1), node.inputs[0]
    supported(not node.get("batch_dims"), "batch_dims")
    sizes, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    places = np.ravel_multi_index(tuple(np.moveaxis(np.where(indices < 0, indices + sizes, indices), -1, 0)), sizes)
    if x.batch_axis is None or x.batch_axis < len(sizes):
        return _gathered(x.regrouped([math.prod(sizes), *rest]), 0, places)
    return _gathered(x.reshaped([math.prod(sizes), *rest], x.batch_axis - len(sizes) + 1), 0, places)


def _gathered(x: OnnxValue, axis: int, indices: np.ndarray) -> OnnxValue:
    if isinstance(x, Raveled):
        supported(indices.shape[:1] == (x.batch,), "mixing the examples of a batch")
        places = (indices.T - np.arange(x.batch) * x.shape[1]).T
        supported(places.min() >= 0 and (places == places[0]).all(), "mixing the examples of a batch")
        x, axis, indices = x.at(x.key), 1, places[0]
    supported(indices.size <= MAX_REPEATS, f"a table of over {MAX_REPEATS:,} indices")
    _checks.indices("its indices", indices, -x.shape[axis], x.shape[axis])
    y = x.taken(axis, (indices.ravel() % x.shape[axis]).tolist())
    if indices.ndim == 0:
        return y.squeezed([axis])
    if indices.ndim == 1:
        return y
    batch_axis = y.batch_axis and y.batch_axis + (indices.ndim - 1) * (y.batch_axis > axis)
    return y.reshaped([*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]], batch_axis)


def _tile(node: Node) -> OnnxValue:
    repeats, x = node.get("repeats"), node.inputs[0]
    for axis, times in enumerate(repeats):
        x = x if times == 1 else x.tiled(axis, times)
    return x


def _pad(node: Node) -> OnnxValue:
    pads, x = node.get("pads"), node.inputs[0]
    if x.rank == 5 and len(pads) == 10 and not any(pads[3:5] + pads[8:]):  # as in PyTorch's LRN
        y = _padded(node, x.regrouped([*x.shape[:3], math.prod(x.shape[3:])]), pads[:4] + pads[5:9])
        return y.regrouped([*y.shape[:3], *x.shape[3:]])
    return _padded(node, x, pads)


def _padded(node: Node, x: OnnxValue, pads: list[int]) -> OnnxValue:
    sides, axes = [[0, 0], [0, 0], [0, 0]], node.get("axes", range(x.rank))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = x.taken(axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        if max(before, after) > 0:
            supported(len(x.example) == 3, f"padding an input of rank {x.rank}")
            sides[x.own_axis(axis)] = [max(before, 0), max(after, 0)]
    if not np.any(sides):
        return x
    value = float(np.clip(np.ravel(node.get("constant_value", node.get("value", 0)))[0], -9e37, 9e37))
    channels, *both = map(brief, sides)
    padding = brief(both) if all(isinstance(each, int) for each in both) else tuple(both)
    return x.through(L.Pad(padding, mode=node.get("mode"), value=value, channels=channels))


def _depth_to_space(node: Node) -> OnnxValue:
    x, side = node.inputs[0], node.get("blocksize")
    batch, channels, height, width = x.shape
    if node.get("mode") == "CRD":
        y = x.regrouped([batch, channels // side**2, side, side, height, width]).transposed([0, 1, 4, 2, 5, 3])
    else:
        y = x.regrouped([batch, side, side, channels // side**2, height, width]).transposed([0, 3, 4, 1, 5, 2])
    return y.regrouped([batch, channels // side**2, height * side, width * side])


def _space_to_depth(node: Node) -> OnnxValue:
    x, side = node.inputs[0], node.get("blocksize")
    batch, channels, height, width = x.shape
    blocks = x.regrouped([batch, channels, height // side, side, width // side, side])
    y = blocks.transposed([0, 1, 3, 5, 2, 4] if node.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4])
    return y.regrouped([batch, channels * side**2, height // side, width // side])


def _positions(node: Node, size: int, count: int, factor: float) -> np.ndarray:
    """Give the pixel or, for a linear mode, the position that each output reads. ONNX Runtime works in float32."""
    places, scale = np.arange(count, dtype=np.float32), np.float32(factor)
    centres = (places + 0.5) / scale - 0.5
    modes = {
        "asymmetric": places / scale,
        "half_pixel": centres,
        "pytorch_half_pixel": centres * (count > 1),
        "half_pixel_symmetric": centres + size / 2 * (1 - count / (factor * size)),
        "tf_half_pixel_for_nn": centres + 0.5,
        "align_corners": places * (size - 1) / max(count - 1, 1),
    }
    mode = node.get("coordinate_transformation_mode", "asymmetric")
    supported(mode in modes, f"the coordinate_transformation_mode {mode!r}")
    rounding = _ROUNDINGS[node.get("nearest_mode", "ceil" if factor < 1 else "floor")]
    return (rounding(modes[mode]) if node.get("mode") == "nearest" else modes[mode]).clip(0, size - 1)


def _resize_amount(node: Node, shape: Sequence[int]) -> dict[str, Any]:
    """Give the option of `Resize` that states the output's size."""
    scales, sizes = np.ones(4, np.float32), np.array(shape)
    axes = node.get("axes", [0, 1, 2, 3])
    if node.get("sizes"):
        sizes[axes] = node.get("sizes")
        supported(tuple(sizes[:2]) == shape[:2], "resizing the batch or the channels")
        return {"size": tuple(sizes[2:].tolist())}
    scales[axes] = node.get("scales")
    supported(scales[0] == scales[1] == 1, "resizing the batch or the channels")
    exact, factors = (scales * sizes.astype(np.float32))[2:], scales[2:].tolist()
    # A factor such as 50 / 7 stands for a size.
    if np.allclose(exact, np.floor(exact), rtol=1e-6) and any(each * 8 % 1 for each in factors):
        return {"size": tuple(map(int, exact))}
    return {"factor": brief([int(each) if each.is_integer() else each for each in factors])}


def _resize(node: Node) -> OnnxValue:
    mode, x = node.get("mode"), node.inputs[0].arranged().whole()
    supported(x.rank == 4, f"an input of rank {x.rank}")
    supported(mode in ("nearest", "linear", "bilinear"), f"the mode {mode!r}")
    supported(not node.get("antialias"), "antialias")
    supported(node.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keep_aspect_ratio_policy")
    options = _resize_amount(node, x.shape)
    options["method"] = "nearest" if mode == "nearest" else "bilinear"
    stretches = L.Resize(**options).stretches(x.example)
    _checks.within("its output's side", max(each.count for each in stretches), 1, MAX_REPEATS)
    wanted = [_positions(node, each.size, each.count, each.factor) for each in stretches]
    for alignment in (None, *get_args(Alignment)):
        layer = L.Resize(**options, alignment=alignment)
        found = ((each.taps.pixels * each.taps.weights).sum(0) for each in layer.stretches(x.example))
        if all(np.allclose(a, b, rtol=1e-6, atol=1e-5) for a, b in zip(found, wanted, strict=True)):
            return x.through(layer)
    supported(mode == "nearest", "this coordinate_transformation_mode at these sizes")
    return x.taken(2, wanted[0].astype(int).tolist()).taken(3, wanted[1].astype(int).tolist())


SHAPING: dict[str, Converter] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda node: node.inputs[0].expanded(node.get("shape", [])),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda node: node.inputs[0].transposed(node.get("perm", range(node.inputs[0].rank)[::-1])),
    "Unsqueeze": lambda node: node.inputs[0].unsqueezed(node.get("axes")),
    "Upsample": _resize,
}

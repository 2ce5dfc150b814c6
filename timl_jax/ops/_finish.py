"""The steps that follow a convolution, as one operation: `pool(act((x - mean) · gain + offset + residual))`.

Arrays have the channels last, and go by the names that `kernels.finish.Finish` gives them.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from timl_jax import _checks
from timl_jax.kernels import Finish, Kernel, Pool, Target
from timl_jax.ops import _native, _reductions
from timl_jax.ops._activations import FUSIBLE
from timl_jax.ops._affine import affine
from timl_jax.ops._fusion import stored
from timl_jax.ops._layout import Axes, along
from timl_jax.ops._moments import Population, moments
from timl_jax.ops._native import run_operation

Named = dict[str, jax.Array]


class WithStatistics(NamedTuple):
    """An output, and the statistics of the batch that it was normalised by."""

    output: jax.Array
    mean: jax.Array
    variance: jax.Array


def finish(
    x: jax.Array,
    *,
    activation: str | None = None,
    pool: Pool | None = None,
    in_place: bool = False,
    **terms: jax.Array | None,
) -> jax.Array:
    """Apply the steps. `terms` may be `mean` with `gain`, `offset` and `residual`.

    `in_place` says that nothing else reads `x`. It changes no result, only which memory is used.
    """
    steps, arrays = Finish(x.shape, activation, pool, in_place), _given(x=x, **terms)
    return _fixed(steps, arrays) if _native.takes(*arrays.values()) else _forward(steps, arrays)["y"]


def finish_by_batch(
    x: jax.Array,
    scale: jax.Array,
    offset: jax.Array,
    *,
    eps: float,
    mask: jax.Array | None,
    axis_name: Hashable | None,
    residual: jax.Array | None = None,
    activation: str | None = None,
    pool: Pool | None = None,
    width: int = 1,
) -> WithStatistics:
    """Apply the steps with the batch's own mean, and a gain of `scale / sqrt(variance + eps)`.

    Each run of `width` channels shares its statistics.
    """
    population, arrays = Population(x.ndim - 1, axis_name, width), _given(x=x, offset=offset, residual=residual)
    if _native.takes(scale, mask, *arrays.values()):
        return _by_batch(Finish(x.shape, activation, pool), population, eps, arrays, scale, mask)
    mean, variance = moments(_checks.widened(x := stored(x)), mask, population)
    terms = arrays | {"x": x, "mean": mean, "gain": stored(_gain(scale, variance, eps))}
    return WithStatistics(_forward(Finish(x.shape, activation, pool), terms)["y"], mean, variance)


def nhwc_winners(x: jax.Array, pool: Pool) -> jax.Array:
    """Give the tap of each window that holds its maximum."""
    return _run(Finish(x.shape, None, pool), {"x": x}, differentiated=True)["winner"]


def _given(**arrays: jax.Array | None) -> Named:
    return {name: x for name, x in arrays.items() if x is not None}


def _gain(scale: jax.Array, variance: jax.Array, eps: float) -> jax.Array:
    return scale * lax.rsqrt(variance + eps)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """The forward pass or, if it has a cotangent, the backward one."""

    steps: Finish
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def plain(self, *arrays: jax.Array) -> list[jax.Array]:
        named = dict(zip(self.inputs, arrays, strict=True))
        if "cotangent" in named:
            found = _backward(self.steps, named)
        else:
            found = _forward(self.steps, named, with_winner="winner" in self.outputs)
        return [found[name] for name in self.outputs]

    def kernel(self, target: Target) -> Kernel:
        build = self.steps.backward if "cotangent" in self.inputs else self.steps.forward
        return build(self.inputs, self.outputs, target)


def _run(steps: Finish, arrays: Named, differentiated: bool) -> Named:
    outputs = ("y", "winner") if differentiated and steps.pool and steps.pool.kind == "max" else ("y",)
    return dict(zip(outputs, run_operation(_Pass(steps, tuple(arrays), outputs), *arrays.values()), strict=True))


def _push(steps: Finish, saved: Named, tangents: Named, also: Sequence[str] = ()) -> Sequence[jax.Array]:
    """Give what some tangents add to that of `y`, and any of the sums named in `also`, by the backward pass."""
    backward = _Pass(steps, (*saved, "cotangent", *also), tuple(f"d_{name}" for name in tangents))
    return _native.adjoint(backward, list(saved.values()), list(tangents.values()))


def _saved(steps: Finish, arrays: Named, found: Named) -> Named:
    """Keep as little as the backward pass needs, and `y` where it can, since the next layer keeps that anyway."""
    scaled = {name: arrays[name] for name in ("x", "mean", "gain")} if "gain" in arrays else {}
    if "winner" in found:  # it also tells where the ReLU stops
        return scaled | {"winner": found["winner"]}
    if not steps.activation:
        return scaled
    return {"x": found["y"]} if _needs_only_y(steps, arrays) else arrays


def _needs_only_y(steps: Finish, arrays: Named) -> bool:
    return steps.activation in (None, "relu", "relu6") and "gain" not in arrays and not steps.pool


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed(steps: Finish, arrays: Named) -> jax.Array:
    return _run(steps, arrays, differentiated=False)["y"]


@_fixed.defjvp
def _fixed_jvp(steps: Finish, primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    arrays, moves = primals[0], dict(tangents[0])
    if "mean" in moves:
        moves["offset"] = moves.get("offset", 0) - moves.pop("mean") * arrays["gain"]
    in_place = steps.in_place and _needs_only_y(steps, arrays)
    found = _run(dataclasses.replace(steps, in_place=in_place), arrays, differentiated=True)
    passed = _passed_on(steps, moves, ["residual"] if "gain" in arrays else ["x", "residual"])
    pushed = _push(steps, _saved(steps, arrays, found), moves) if moves else []
    return found["y"], functools.reduce(jnp.add, [*pushed, *passed])


def _passed_on(steps: Finish, moves: Named, names: Sequence[str]) -> list[jax.Array]:
    """Take out those of some tangents that reach `y` unchanged, so that no kernel copies their gradients."""
    return [] if steps.activation or steps.pool else [moves.pop(name) for name in names if name in moves]


def _with_statistics(
    population: Population, eps: float, arrays: Named, scale: jax.Array, mask: jax.Array | None
) -> tuple[Named, jax.Array]:
    mean, variance = moments(arrays["x"], mask, population)
    return arrays | {"mean": mean, "gain": _gain(scale, variance, eps)}, variance


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _by_batch(
    steps: Finish, population: Population, eps: float, arrays: Named, scale: jax.Array, mask: jax.Array | None
) -> WithStatistics:
    arrays, variance = _with_statistics(population, eps, arrays, scale, mask)
    return WithStatistics(_run(steps, arrays, differentiated=False)["y"], arrays["mean"], variance)


@_by_batch.defjvp
def _by_batch_jvp(
    steps: Finish, population: Population, eps: float, primals: PyTree, tangents: PyTree
) -> tuple[PyTree, PyTree]:
    # Reverse mode runs this from the bottom up: one pass for the sums, their exchange, and one pass for x's gradient.
    mask, (moves, scale_move, _) = primals[2], tangents
    arrays, variance = _with_statistics(population, eps, *primals)
    found = _run(steps, arrays, differentiated=True)
    saved, size = _saved(steps, arrays, found), population.size(arrays["x"], mask)
    direct, total, spread = _push(steps, saved | _given(mask=mask), {"x": moves["x"]}, also=("level", "slope"))
    mean_move, variance_move = population.shared(total) / size, population.shared(spread) * (2 / size)
    rest = {
        "gain": _gain(scale_move, variance, eps) - variance_move * (arrays["gain"] / (2 * (variance + eps))),
        "offset": moves["offset"] - mean_move * arrays["gain"],
    }
    rest |= _given(residual=moves.get("residual"))
    passed = _passed_on(steps, rest, ["residual"])
    move = functools.reduce(jnp.add, [direct, *_push(steps, saved, rest), *passed])
    return WithStatistics(found["y"], arrays["mean"], variance), WithStatistics(move, mean_move, variance_move)


def _each(values: jax.Array, x: jax.Array) -> jax.Array:
    return along(values, x.ndim - 1, x.ndim)


def _preactivation(x: jax.Array, arrays: Named) -> jax.Array:
    if "gain" in arrays:
        terms = arrays["mean"], arrays["gain"], arrays.get("offset", jnp.zeros_like(arrays["gain"]))
        x = affine(_checks.widened(x), *(_each(_checks.widened(each), x) for each in terms)).astype(x.dtype)
    elif "offset" in arrays:
        x = x + _each(arrays["offset"].astype(x.dtype), x)
    return x + arrays["residual"] if "residual" in arrays else x


def _forward(steps: Finish, arrays: Named, with_winner: bool = False) -> Named:
    x, pool = arrays["x"], steps.pool
    activated = FUSIBLE[steps.activation] if steps.activation else lambda x: x
    if pool is None:
        return {"y": activated(_preactivation(x, arrays))}
    axes = Axes.of(x, "NHWC")
    if pool.kind == "mean":
        return {"y": _reductions.means(activated(_preactivation(x, arrays)), pool.windows, axes, pool.count_padding)}
    # What commutes with the maximum comes after it, where there are fewer values.
    before, after = (arrays, {}) if {"gain", "residual"} & set(arrays) else ({}, arrays)
    maxima = _reductions.maxima(x := _preactivation(x, before), pool.windows, axes)
    found = {"y": activated(_preactivation(maxima, after))}
    if with_winner:
        winner = _reductions.winners(stored(x), stored(maxima), pool.windows, axes)
        found["winner"] = jnp.where(found["y"] > 0, winner, -1) if steps.activation else winner
    return found


def _backward(steps: Finish, arrays: Named) -> Named:
    g = summed = arrays["cotangent"]
    if (pool := steps.pool) and pool.kind == "max":
        summed = jnp.where(arrays["winner"] >= 0, g, 0)
        g = _reductions.undo_maxima(g, arrays["winner"], pool.windows, Axes.of(g, "NHWC"))
    else:
        g = _reductions.undo_means(g, pool.windows, Axes.of(g, "NHWC"), pool.count_padding) if pool else g
        if steps.activation:
            (g,) = jax.vjp(FUSIBLE[steps.activation], _preactivation(arrays["x"], arrays))[1](g)
        summed = g
    found = {"d_x": g, "d_residual": g, "d_offset": summed.sum(range(g.ndim - 1))}
    if "gain" in arrays:
        centred = arrays["x"] - _each(arrays["mean"], g)
        found |= {"d_x": g * _each(arrays["gain"], g), "d_gain": (g * centred).sum(range(g.ndim - 1))}
    if "level" in arrays:
        terms = _each(arrays["level"], g) + _each(arrays["slope"], g) * centred
        found["d_x"] += jnp.where(along(arrays["mask"], 0, g.ndim), terms, 0) if "mask" in arrays else terms
    return found

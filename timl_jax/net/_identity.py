"""Telling a user's layer classes apart by what they compute, since a name may be defined twice."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from timl_jax import _checks, _probes
from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers import Context, Layer
from timl_jax.layers.internal import Arrays
from timl_jax.net import _serialize
from timl_jax.net._graph import Graph, blaming

# Wide enough for a layer that computes in bfloat16 on another device.
_TOLERANCE = 3e-3


def layer_probes(net: Graph) -> dict[str, Any]:
    """Record, by name, each of the user's layers' input shapes and what it gives at test for seeded input."""
    found = {}
    for layer in filter(_serialize.is_users, net.layers):
        with blaming(layer):
            shapes = tuple(net.input_shapes(layer))
            found[layer.name] = {"shapes": shapes, "outputs": _fingerprint(layer, shapes)}
    return found


def same_probes(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Tell whether the layers that both records name compute the same."""
    return all(
        _probes.agree(first[name]["outputs"], second[name]["outputs"], _TOLERANCE) for name in {*first} & {*second}
    )


def class_chooser(saved: dict[str, Any], stated: Collection[type[Layer]]) -> _serialize.Chooser:
    """Choose a class that was `stated`, or else the best one that gives what the `saved` probes record."""

    def choose(candidates: Sequence[Layer], entry: dict[str, Any]) -> Layer:
        own = [layer for layer in candidates if type(layer) in stated]
        if len(own) == 1:
            return own[0]
        if (probe := saved.get(entry["name"])) is None:
            return _serialize.by_origin(own or candidates, entry)
        for layer in own or candidates:
            if _gives(layer, probe):
                return layer
        name = type(candidates[0]).__name__
        raise ArgumentError(
            f"layer {entry['name']!r} was saved from {entry.get('class')}, and no class called {name} computes the "
            f"same now; define that one first or, if the change is meant, pass layers=[{name}] to timl.load"
        )

    return choose


def _gives(layer: Layer, probe: dict[str, Any]) -> bool:
    try:
        return _probes.agree(_fingerprint(layer, tuple(map(tuple, probe["shapes"]))), probe["outputs"], _TOLERANCE)
    except Exception:  # another class of the name may fail in any way on these shapes
        return False


@functools.lru_cache(maxsize=1024)
def _fingerprint(layer: Layer, shapes: tuple[Shape, ...]) -> _probes.Fingerprint:
    def drawn(tree: PyTree, positive: bool) -> PyTree:
        def draw(seed: int, like: jax.ShapeDtypeStruct) -> np.ndarray:
            x = _probes.numbers(like.shape, seed) if like.size > 1 else np.full(like.shape, -0.7)
            return (1 + np.abs(x) / 2 if positive or not _checks.is_float(like) else x).astype(like.dtype)

        likes, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, [draw(seed, like) for seed, like in enumerate(likes, 100)])

    params, state = jax.eval_shape(lambda: layer.init(jax.random.key(0), *shapes))
    examples = -(-256 // max(map(math.prod, shapes)))
    inputs = [_probes.numbers((examples, *shape), seed) for seed, shape in enumerate(shapes, 2)]

    @jax.jit
    def run(params: Arrays, state: Arrays, inputs: Sequence[jax.Array]) -> jax.Array:
        return layer.apply(params, state, Context(seed=jax.random.key(0), conv_method="lax"), *inputs)[0]

    # Small and large values, and only positive ones for a layer that takes a root. A state may be a variance.
    cases = [(drawn(params, False), [factor * x for x in inputs]) for factor in (1, 8, 300)]
    cases.append((drawn(params, True), [np.abs(x) for x in inputs]))
    with jax.default_matmul_precision("highest"):
        return _probes.fingerprint(*(run(own, drawn(state, True), given) for own, given in cases))

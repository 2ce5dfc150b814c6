"""Flax NNX's objects change in place, which a trace may do only to its own copies. This carries the changes back."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from timl_jax._errors import ArgumentError
from timl_jax.rewriting._jaxprs import run_rewritten


@dataclasses.dataclass(frozen=True)
class _Opaque:
    """An object, as a leaf that a trace does not look into."""

    node: object


def run_with_objects(nnx: types.ModuleType, fn: Callable[..., PyTree], *call: PyTree) -> PyTree:
    """Run the faster form of `fn(*args, **kwargs)`, for a `call` that is (args, kwargs). `nnx` is Flax's module."""

    def is_node(value: object) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((_as_tree(fn), *call), is_node)
    nodes = {place: leaf for place, leaf in enumerate(leaves) if is_node(leaf)}
    if not nodes:
        return run_rewritten(lambda: fn(*call[0], **call[1]))

    def on_copies() -> PyTree:
        copies = nnx.clone(nodes)
        fn, args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | copies).values())
        originals = {id(copies[place]): _Opaque(node) for place, node in nodes.items()}
        old_graph, old_leaves = nnx.graphdef(copies), jax.tree.leaves(nnx.state(copies))
        result = jax.tree.map(lambda each: originals.get(id(each), each), fn(*args, **kwargs), is_leaf=is_node)
        if (graph := nnx.graphdef(copies)) != old_graph:
            return result, [_Opaque(graph)], nnx.state(copies)
        state = nnx.state(copies)
        return result, [], None if all(map(operator.is_, jax.tree.leaves(state), old_leaves, strict=True)) else state

    result, graphs, state = run_rewritten(on_copies)
    for graph in graphs:
        _reshape(nnx, nodes, nnx.merge(graph.node, state))
    if state is not None:
        nnx.update(nodes, state)
    return jax.tree.map(lambda each: each.node if isinstance(each, _Opaque) else each, result, is_leaf=is_node)


def _as_tree(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Show the objects that a bound method or a partial holds."""
    if isinstance(fn, types.MethodType):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if type(fn) is functools.partial:
        return jax.tree_util.Partial(_call, _as_tree(fn.func), *fn.args, **fn.keywords)
    return fn


def _call(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    return fn(*args, **kwargs)


def _reshape(nnx: types.ModuleType, nodes: PyTree, changed: PyTree) -> None:
    """Give objects the attributes that their copies have gained or changed, as by `sow` or `eval`."""
    own = dict(nnx.iter_graph(nodes))
    for path, copy in nnx.iter_graph(changed):
        if isinstance(copy, nnx.Pytree) and type(node := own.get(path)) is type(copy):
            for name, value in vars(copy).items():
                new = type(value) is not type(vars(node).get(name, copy))
                if not name.startswith("_pytree__") and (new or isinstance(value, int | float | str)):
                    setattr(node, name, value)
    if nnx.graphdef(nodes) != nnx.graphdef(changed):
        raise ArgumentError("accelerate cannot carry back this change to the parts of an NNX object; make it outside")

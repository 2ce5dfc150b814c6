"""What a net costs: parameters, multiply-adds and memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from timl_jax import _checks
from timl_jax import layers as L
from timl_jax._display import Table, dimensions
from timl_jax.layers.internal import Pointwise
from timl_jax.net import _graph
from timl_jax.net._call import CallOptions, call_net
from timl_jax.ops import channels_last

# The layers whose output takes the place of their input, as in Caffe's nets.
_IN_PLACE = (Pointwise, L.PRelu, L.NoisyRelu, L.Dropout, L.BatchNorm, L.Scale)


class Memory(NamedTuple):
    """The bytes of TIML's three allocator levels, weights and input included."""

    training: int
    testing: int
    testing_pooled: int


def count_values(tree: PyTree) -> int:
    """Count the numbers in a tree of arrays or shapes."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def summary_table(net: _graph.Graph) -> Table:
    """Do the work of `Net.summary`."""
    params = net.weight_shapes[0]
    rows = [
        (
            layer.name,
            type(layer).__name__,
            ", ".join(layer.inputs),
            dimensions(net.shapes[layer.name]),
            count_values(params.get(layer.name)),
            layer.multiply_adds(*net.input_shapes(layer)),
        )
        for layer in net.layers
    ]
    title = (
        f"input {dimensions(net.input_shape)}, {count_values(params):,} parameters, "
        f"{sum(row[-1] for row in rows):,} multiply-adds"
    )
    return Table(title, ["layer", "type", "inputs", "output", "parameters", "multiply-adds"], rows)


def measure_memory(net: _graph.Graph, batch_size: int) -> Memory:
    """Do the work of `Net.memory`."""
    x = jax.ShapeDtypeStruct((_checks.integer("batch_size", batch_size), *net.input_shape), jnp.float32)

    def loss(*arguments: PyTree) -> jax.Array | int:
        outputs, _ = call_net(net, CallOptions(train=True), None, *arguments, jax.random.key(0), None, {})
        return sum(jnp.square(output).sum() for output in jax.tree.leaves(outputs))

    def keeping(*arguments: PyTree) -> PyTree:
        readers = _graph.readers(net.layers)
        overwritten = {name for name, each in readers.items() if len(each) == 1 and isinstance(each[0], _IN_PLACE)}
        kept = tuple(layer.name for layer in net.layers if layer.name not in overwritten)
        outputs = call_net(net, CallOptions(train=False), kept, *arguments, None, None, {})[0]
        # Moving the channels back to the end cancels the transposes, and so the copies, at the net's edge.
        return [*map(channels_last, outputs.values())]

    def testing(*arguments: PyTree) -> PyTree:
        return call_net(net, CallOptions(train=False), None, *arguments, None, None, {})[0]

    def measure(fn: Callable[..., PyTree]) -> int:
        used: Any = jax.jit(fn, keep_unused=True).lower(*net.weight_shapes, x).compile().memory_analysis()
        return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

    return Memory(*map(measure, (jax.grad(loss), keeping, testing)))

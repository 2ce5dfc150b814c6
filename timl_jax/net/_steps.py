"""Running a graph of layers."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from timl_jax._errors import ArgumentError
from timl_jax.layers import Context, Layer
from timl_jax.layers.internal import Arrays, example_shape, layout_of
from timl_jax.net._graph import INPUT, Graph, blaming
from timl_jax.net._lowering import NetStep
from timl_jax.ops import channels_first, channels_last


def run_layers(
    net: Graph,
    steps: Sequence[NetStep],
    state: Arrays,
    x: jax.Array,
    context: Context,
    at_test: Collection[str],
    perturb: Arrays,
    wanted: Collection[str],
) -> tuple[Arrays, Arrays]:
    """Take a lowered net's steps. Return the `wanted` layers' outputs with the channels first, and the new state."""
    places = {layer.name: place for place, layer in enumerate(net.layers)}
    values, state = {INPUT: channels_last(x)}, dict(state)
    for layer, weights, owner in steps:
        seed = None if context.seed is None else jax.random.fold_in(context.seed, places[owner])
        own = dataclasses.replace(context, seed=seed, train=context.train and owner not in at_test)
        with blaming(layer):
            y, new_state = _apply(layer, weights, state.get(owner, {}), own, [values[name] for name in layer.inputs])
            values[layer.name] = y + _delta(perturb[layer.name], y) if layer.name in perturb else y
        if owner in state:
            state[owner] = new_state
    return {name: channels_first(values[name]) for name in wanted}, state


def _apply(
    layer: Layer, params: Arrays, state: Arrays, context: Context, inputs: Sequence[jax.Array]
) -> tuple[jax.Array, Arrays]:
    """Apply a layer to arrays that have the channels last, and hold it to its contract."""
    layout, shape = layout_of(layer), tuple(layer.shape(*map(example_shape, inputs)))
    given = inputs if layout == "NHWC" else map(channels_first, inputs)
    result = layer.apply(params, state, dataclasses.replace(context, layout=layout), *given)
    if not isinstance(result, tuple) or len(result) != 2:
        raise ArgumentError("its apply must return (output, state)")
    y, state = result
    if y.shape != (len(inputs[0]), *((*shape[1:], *shape[:1]) if layout == "NHWC" else shape)):
        raise ArgumentError(f"its apply gave {y.shape} as {layout}, but its shape method promises {shape} an example")
    return (y if layout == "NHWC" else channels_last(y)).astype(context.dtype), state


def _delta(delta: jax.Array, y: jax.Array) -> jax.Array:
    shape = channels_first(y).shape
    if jnp.shape(delta) not in (shape, shape[1:], ()):
        raise ArgumentError(f"perturb must have the shape of its output, {shape}; got {jnp.shape(delta)}")
    return channels_last(jnp.broadcast_to(delta, shape)).astype(y.dtype)

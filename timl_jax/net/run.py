"""Running a graph of layers."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp

from timl_jax._checks import Shape
from timl_jax._errors import ArgumentError
from timl_jax.layers import Context, Conv, Layer, MaxPool, Relu
from timl_jax.layers._contract import Arrays, BuiltIn, per_channel
from timl_jax.net.graph import INPUT, blaming, readers
from timl_jax.ops.fusion import stored
from timl_jax.ops.layout import channels_first, channels_last


def run(
    layers: Sequence[Layer],
    shapes: Mapping[str, Shape],
    params: Arrays,
    state: Arrays,
    x: jax.Array,
    context: Context,
    frozen: Collection[str],
    perturb: Arrays,
    reorder: bool,
) -> tuple[Arrays, Arrays]:
    """Return each layer's output with the channels first, and the new state.

    If `reorder`, only the heads' outputs are sure to be those of the layers as listed.
    """
    places = {layer.name: place for place, layer in enumerate(layers)}
    values, state = {INPUT: stored(channels_last(stored(x)))}, dict(state)
    for owner, layer in _pool_first(layers) if reorder else [(layer.name, layer) for layer in layers]:
        seed = None if context.seed is None else jax.random.fold_in(context.seed, places[owner])
        own = dataclasses.replace(context, seed=seed, train=context.train and owner not in frozen)
        weights = jax.lax.stop_gradient(params.get(owner, {})) if owner in frozen else params.get(owner, {})
        with blaming(layer):
            inputs = [values[source] for source in layer.inputs]
            y, new_state = _forward(layer, weights, state.get(owner, {}), own, inputs, shapes[layer.name])
            if owner in perturb:
                y = y + _delta(perturb[owner], y)
        values[layer.name] = y
        if owner in state:
            state[owner] = new_state
    return {layer.name: channels_first(values[layer.name]) for layer in layers}, state


def _forward(
    layer: Layer, params: Arrays, state: Arrays, context: Context, inputs: Sequence[jax.Array], shape: Shape
) -> tuple[jax.Array, Arrays]:
    if isinstance(layer, BuiltIn) and type(layer).apply is BuiltIn.apply:
        return layer.forward(params, state, context, *inputs)
    result = layer.apply(params, state, context, *map(channels_first, inputs))
    if not isinstance(result, tuple) or len(result) != 2:
        raise ArgumentError("its apply must return (output, state)")
    y, state = result
    if y.shape != (len(inputs[0]), *shape):
        raise ArgumentError(f"its apply gave {y.shape}, but its shape method promises {shape} an example")
    return channels_last(y).astype(context.dtype), state


def _delta(delta: jax.Array, y: jax.Array) -> jax.Array:
    shape = channels_first(y).shape
    if jnp.shape(delta) not in (shape, shape[1:], ()):
        raise ArgumentError(f"perturb must have the shape of its output, {shape}; got {jnp.shape(delta)}")
    return channels_last(jnp.broadcast_to(delta, shape)).astype(y.dtype)


@dataclasses.dataclass(frozen=True)
class _Bias(BuiltIn):
    def compute(self, params: Arrays, context: Context, *inputs: jax.Array) -> jax.Array:
        return inputs[0] + per_channel(params["bias"], inputs[0])


def _pool_first(layers: Sequence[Layer]) -> list[tuple[str, Layer]]:
    """Move a bias and a ReLU behind the max pooling that they commute with, where there are fewer values.

    Returns each step with the name of the layer whose parameters it uses.
    """
    read_by, by_name = readers(layers), {layer.name: layer for layer in layers}
    steps = {layer.name: [layer] for layer in layers}
    owners: dict[Layer, str] = {}

    def sole_source(layer: Layer, kind: type) -> Layer | None:
        source = by_name.get(layer.inputs[0])
        return source if type(source) is kind and len(read_by[layer.inputs[0]]) == 1 else None

    for pool in (layer for layer in layers if type(layer) is MaxPool):
        relu = sole_source(pool, Relu)
        conv = sole_source(relu or pool, Conv)
        moved: list[Layer] = [dataclasses.replace(pool, inputs=(relu or pool).inputs)]
        if isinstance(conv, Conv) and conv.bias:
            steps[conv.name] = [dataclasses.replace(conv, bias=False)]
            moved.append(_Bias(name=pool.name, inputs=(pool.name,)))
            owners[moved[-1]] = conv.name
        steps[pool.name] = [*moved, Relu(name=pool.name, inputs=(pool.name,))] if relu else moved
    return [(owners.get(step, name), step) for name in steps for step in steps[name]]

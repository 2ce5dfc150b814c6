"""The compiled call of a net: its checks, and its edges."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, cure
from timl_jax.layers import Context
from timl_jax.layers.internal import Arrays
from timl_jax.net import _graph
from timl_jax.net._lowering import lower_net
from timl_jax.net._steps import run_layers

# The output of a net with one head, or those of several by name.
Outputs = jax.Array | dict[str, jax.Array]


class CallOptions(NamedTuple):
    """The static options of a call."""

    train: bool
    axis_name: Hashable | None = None
    compute_dtype: DTypeLike | None = None
    frozen: frozenset[str] = frozenset()
    as_at_test: frozenset[str] = frozenset()


def check_images(shape: Shape, expected: Sequence[int], what: str) -> None:
    """Refuse a batch whose examples do not have the shape `expected`, with the cure."""
    if shape[1:] == tuple(expected):
        return
    advice = cure("read them at that size, or build the net with their input_shape", "give data of that shape")
    if len(shape) == 4 and shape[3] == expected[0] != shape[1]:
        advice = "they look channels-last (NHWC), so transpose them with (0, 3, 1, 2)"
    elif len(shape) == 4 and (shape[1], expected[0]) == (1, 3):
        advice = cure("they are grey, so give them three channels with images.repeat(3, axis=1)", advice)
    elif (1, *shape[1:]) == tuple(expected):
        advice = "add their channel axis with images[:, None]"
    elif len(shape) == len(expected) == 3 and shape[2] == expected[0] != shape[0]:
        advice = "it looks like one channels-last (HWC) image, so transpose it with (2, 0, 1)"
    elif (1, *shape) == tuple(expected):
        advice = "it looks like one grey image, so add its channel axis with image[None]"
    raise ArgumentError(f"{what} takes images of shape {tuple(expected)} (NCHW), got {shape}; {advice}")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def call_net(
    net: _graph.Graph,
    options: CallOptions,
    names: tuple[str, ...] | None,
    params: Arrays,
    state: Arrays,
    x: jax.Array,
    key: jax.Array | None,
    mask: jax.Array | None,
    perturb: Arrays,
) -> tuple[Any, Arrays]:
    """Give the net's output, or a dict of the outputs of the layers in `names`, and the new state."""
    x = _checks.widened(x)
    single = x.shape == net.input_shape
    x = x[None] if single else x
    check_images(x.shape, net.input_shape, "the net")
    net.check_weights(params, state)
    if unknown := [name for name in perturb if name == _graph.INPUT or name not in net.shapes]:
        raise ArgumentError(f"perturb names {listing(unknown)}, but the layers are {listing(list(net.shapes)[1:])}")
    if mask is not None and jnp.shape(mask) != x.shape[:1]:
        raise ArgumentError(f"mask must have shape {x.shape[:1]}, one flag an example; got {jnp.shape(mask)}")
    dtype = x.dtype if options.compute_dtype is None else jnp.dtype(options.compute_dtype)
    _checks.choice("compute_dtype", dtype.name, ("bfloat16", "float16", "float32", "float64"))
    context = Context(options.train, key, mask, options.axis_name, dtype, net.conv_method)
    params = {name: jax.lax.stop_gradient(own) if name in options.frozen else own for name, own in params.items()}
    at_test, wanted = options.frozen | options.as_at_test, names or net.heads
    steps = lower_net(net.layers, net.shapes, params, {*wanted, *perturb})
    outputs, state = run_layers(net, steps, state, x.astype(dtype), context, at_test, perturb, wanted)
    outputs = {name: y.astype(x.dtype) for name, y in outputs.items()}
    outputs = {name: y[0] for name, y in outputs.items()} if single else outputs
    return outputs if names or len(net.heads) > 1 else outputs[net.heads[0]], state

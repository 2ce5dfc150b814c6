"""TIML's seven activations and its three derivatives. Each derivative takes the pre-activation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from timl_jax import _checks
from timl_jax._errors import ArgumentError
from timl_jax.ops._layout import Layout, class_axis
from timl_jax.ops._operator import operator

relu = jax.nn.relu
softplus = jax.nn.softplus
tanh = jnp.tanh

# The activations that `finish` can apply in the same pass as its other steps.
FUSIBLE: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "relu6": jax.nn.relu6,
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


@operator()
def sigmoid(x: Real[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Compute `1 / (1 + exp(-x))`. Unlike `jax.nn.sigmoid`, it also takes integers.

    >>> timl.sigmoid(0).item()
    0.5
    """
    return jax.nn.sigmoid(_checks.widened(x)).astype(_checks.floating(x).dtype)


def linear(x: Real[ArrayLike, "*shape"]) -> Real[Array, "*shape"]:
    """Return `x` unchanged.

    >>> timl.linear(jnp.array([-1.0, 2.0]))
    Array([-1.,  2.], dtype=float32)
    """
    return jnp.asarray(x)


@operator(2)
def noisy_relu(key: PRNGKeyArray | None, x: Real[ArrayLike, "*shape"], *, train: bool = True) -> Float[Array, "*shape"]:
    """Compute `max(0, x + noise)`, with normal noise of variance `sigmoid(x)`. At test it is `relu`.

    TIML names this activation `Nrelu` without defining it; this is the usual reading.

    >>> bool((timl.noisy_relu(jax.random.key(0), jnp.zeros(100)) >= 0).all())
    True
    >>> timl.noisy_relu(None, jnp.array([-1.0, 2.0]), train=False)
    Array([0., 2.], dtype=float32)
    """
    x = _checks.floating(x)
    if not train:
        return relu(x)
    if key is None:
        raise ArgumentError("noisy_relu needs a key to train; pass one, or train=False")
    return relu(x + jnp.exp(jax.nn.log_sigmoid(x) / 2) * jax.random.normal(key, x.shape, x.dtype))


@operator()
def softmax(
    x: Real[ArrayLike, "*shape"], *, axis: int | None = None, layout: Layout = "NCHW"
) -> Float[Array, "*shape"]:
    """Compute `exp(x) / Σ exp(x)`: over the last axis of a vector or matrix, and over the channels of images.

    >>> timl.softmax(jnp.array([1e4, 1e4]))
    Array([0.5, 0.5], dtype=float32)
    """
    x = _checks.floating(x)
    axis = class_axis(x.ndim, layout) if axis is None else axis
    if not -x.ndim <= axis < x.ndim:
        raise ArgumentError(f"axis {axis} is not an axis of x {x.shape}")
    return jax.nn.softmax(_checks.widened(x), axis).astype(x.dtype)


@operator()
def sigmoid_derivative(x: Real[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Compute `sigmoid(x) · sigmoid(-x)`, which keeps its accuracy in both tails.

    >>> timl.sigmoid_derivative(0.0).item()
    0.25
    """
    wide = _checks.widened(x)
    return (jax.nn.sigmoid(wide) * jax.nn.sigmoid(-wide)).astype(_checks.floating(x).dtype)


@operator()
def tanh_derivative(x: Real[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Compute `1 - tanh(x)²`, accurately in both tails.

    >>> timl.tanh_derivative(0.0).item()
    1.0
    """
    return (4 * sigmoid_derivative(2 * _checks.widened(x))).astype(_checks.floating(x).dtype)


@operator()
def relu_derivative(x: Real[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Give 1 where `x` is positive, and 0 where it is zero or negative. NaN stays NaN.

    >>> timl.relu_derivative(jnp.array([-1.0, 0.0, 2.0]))
    Array([0., 0., 1.], dtype=float32)
    """
    x = _checks.floating(x)
    return jnp.where(jnp.isnan(x), jnp.nan, x > 0).astype(x.dtype)

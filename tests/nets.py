"""Nets that several test files use."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import timl_jax as timl
from timl_jax import layers as L


@dataclasses.dataclass(frozen=True)
class Gate(L.Layer):
    """A user's own layer, which depends on seeing NCHW."""

    start: float = 1.0

    def init(self, key, shape):
        return {"gain": jnp.full(shape[0], self.start)}, {"calls": jnp.zeros((), jnp.int32)}

    def apply(self, params, state, context, x):
        return x * jax.nn.sigmoid(params["gain"][None, :, None, None] * x), {"calls": state["calls"] + context.train}


def every_layer():
    """Give a net with two heads that holds every built-in layer but `Quantize`, whose steps have no slope."""
    layers = [
        *(L.Conv(4, (3, 2), padding=((1, 0), (1, 1)), dilation=(1, 2)), L.Relu(), L.MaxPool(3, stride=2, padding=1)),
        *(L.BatchNorm(), L.PRelu(), L.LRN(4, alpha=0.5), L.LRN(3, alpha=0.5, within_channel=True, name="trunk")),
        *(
            L.Conv(4, 3, padding=1, groups=4),
            L.Sigmoid(name="gate"),
            L.Multiply(inputs=["trunk", "gate"], name="gated"),
        ),
        *(L.Add(inputs=["trunk", "gated"], coefficients=[1, -0.5]), L.Scale(), L.LeakyRelu(0.1, name="leaky")),
        *(L.Maximum(inputs=["leaky", "trunk"], name="larger"), L.Concat(inputs=["larger", "gate"])),
        *(L.ConvTranspose(4, 3, stride=2, padding=1, output_padding=1, groups=2), L.Tanh(), L.Upsample((1, 2))),
        *(
            L.MeanPool(3, stride=2, padding=1),
            L.MeanPool(3, stride=2, padding=1, count_padding=False),
            L.NoisyRelu(name="features"),
        ),
        *(L.GlobalMeanPool(), L.Softplus(), L.Reshape((1, 2, 2)), L.Dense(3, axis=2), L.Linear(name="side")),
        *(L.GroupNorm(2, inputs="features"), L.Silu(), L.Resize(size=(5, 7), method="bilinear"), L.Gelu()),
        *(L.Pad(1, mode="reflect"), L.LayerNorm(), L.HardSwish(), L.Crop((4, 6)), L.ChannelShuffle(2), L.Elu()),
        *(L.Slice(1), L.Relu6(), L.Gather([2, 0, 1, 1]), L.Affine((4, 1, 6)), L.HardSigmoid(name="rows")),
        *(L.Transpose((0, 2, 1), name="columns"), L.MatMul(inputs=["rows", "columns"]), L.LogSoftmax(), L.Power(2)),
        *(L.Reduce("mean", [1]), L.Clip(0.5, 9), L.Function("log")),
        *(L.Flatten(), L.Dropout(0.2), L.Dense(5), L.Softmax(name="classes")),
    ]
    return timl.Net((3, 11, 9), layers)


def busy_weights(net, seed=0):
    """Give weights in which no bias is zero and no variance is one, drawn without compiling anything."""
    rng = np.random.default_rng(seed)

    def draw(path, like):
        if path[-1].key in ("variance", "scale"):
            return rng.uniform(0.5, 1.2, like.shape).astype(like.dtype)
        return (
            rng.standard_normal(like.shape, "f") / np.sqrt(np.prod(like.shape[1:]) if like.ndim > 1 else 20)
        ).astype(like.dtype)

    return jax.tree.map_with_path(draw, net.weight_shapes)


def pytorch_named(params, state):
    renamed = {"scale": "weight", "mean": "running_mean", "variance": "running_var"}
    return {
        f"{layer}.{renamed.get(part, part)}": array
        for tree in (params, state)
        for layer in tree
        for part, array in tree[layer].items()
    }

"""CNNs as the users of Flax and Equinox write them. Each gives its parameters, and `logits(params, images)`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
from flax import nnx


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        for filters in (32, 64, 128):
            x = nn.relu(nn.Conv(filters, (3, 3))(nn.relu(nn.Conv(filters, (3, 3))(x))))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Separable(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(32, (3, 3))(x))
        for filters, stride in [(64, 2), (64, 1), (128, 2), (128, 1)]:
            x = nn.relu(nn.Conv(x.shape[-1], (3, 3), stride, feature_group_count=x.shape[-1])(x))
            x = nn.relu(nn.Conv(filters, (1, 1))(x))
        return nn.Dense(10)(x.mean((1, 2)))


def linen(module, images):
    return jax.jit(module.init)(jax.random.key(0), images[:1]), module.apply


def flax_nnx(images):
    class Nnx(nnx.Module):
        def __init__(self, rngs):
            conv, norm = (functools.partial(kind, rngs=rngs) for kind in (nnx.Conv, nnx.BatchNorm))
            self.stem, self.stem_norm = conv(3, 32, (5, 5), use_bias=False), norm(32)
            self.down, self.down_norm = conv(32, 64, (3, 3), 2, use_bias=False), norm(64)
            self.first, self.second = conv(64, 64, (3, 3)), conv(64, 64, (3, 3))
            self.head = nnx.Linear(64, 10, rngs=rngs)

        def __call__(self, x):
            x = nnx.relu(self.down_norm(self.down(nnx.relu(self.stem_norm(self.stem(x))))))
            x = nnx.relu(x + self.second(nnx.relu(self.first(x))))
            return self.head(nnx.avg_pool(x, (2, 2), (2, 2)).mean((1, 2)))

    graph, params, rest = nnx.split(Nnx(nnx.Rngs(0)), nnx.Param, ...)
    return params, lambda params, images: nnx.merge(graph, params, rest, copy=True)(images)


def equinox(images):
    keys, layers, channels = iter(jax.random.split(jax.random.key(0), 4)), [], 3
    for filters in (32, 64, 128):
        layers += [eqx.nn.Conv2d(channels, filters, 3, padding=1, key=next(keys)), eqx.nn.Lambda(jax.nn.relu)]
        layers, channels = [*layers, eqx.nn.MaxPool2d(2, 2)], filters
    head = eqx.nn.Linear(channels * (images.shape[1] // 8) * (images.shape[2] // 8), 10, key=next(keys))
    params, rest = eqx.partition(eqx.nn.Sequential([*layers, eqx.nn.Lambda(jax.numpy.ravel), head]), eqx.is_array)
    return params, lambda params, images: jax.vmap(eqx.combine(params, rest))(images.transpose(0, 3, 1, 2))


NETS = {
    "Flax Linen": functools.partial(linen, Linen()),
    "Flax NNX": flax_nnx,
    "Equinox": equinox,
    "depthwise": functools.partial(linen, Separable()),
}

"""The nets that are timed, and the same nets in plain JAX and in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import timl_jax as timl
from timl_jax import layers as L

TRAINING_BATCH = {
    "lenet": 64,
    "cifar10_quick": 100,
    "cifar10_full": 100,
    "vgg": 64,
    "resnet9": 64,
    "separable": 64,
    "resnet18": 16,
    "alexnet": 32,
}
# Plain JAX takes many seconds a step on their depthwise layers, so they are timed without it.
MODERN_BATCH = {"mobilenet_v3_large": 16, "efficientnet_b0": 16, "convnext_tiny": 8, "unet": 8}


def chosen(options, batches=TRAINING_BATCH):
    """Yield (name, net, training batch) for the famous nets and five drawn from the seed."""
    nets = [(name, getattr(timl.models, name)(), batch) for name, batch in batches.items()]
    nets += [(f"drawn {options.seed}.{n}", *drawn(np.random.default_rng([options.seed, n]))) for n in range(5)]
    for entry in nets:
        if options.wants(entry[0]):
            yield entry
            jax.clear_caches()


def drawn(rng):
    shape = (int(rng.choice([1, 3, 4])), *rng.integers(19, 70, 2).tolist())
    layers, side = [], min(shape[1:])
    for stage in range(rng.integers(3, 6)):
        window, stride = int(rng.choice([1, 2, 3, 3, 4, 5, 7])), int(rng.choice([1, 1, 2]))
        layers += [L.Conv(int(rng.integers(9, 30)) * (stage + 1), window, stride=stride, padding=window // 2)]
        layers += [*[L.BatchNorm()] * int(rng.integers(2)), L.Relu()]
        if (side := side // stride) > 8 and rng.random() < 0.6:
            layers.append((L.MaxPool, L.MeanPool)[rng.integers(2)](int(rng.integers(2, 4)), stride=2))
            side //= 2
    return timl.Net(shape, [*layers, L.GlobalMeanPool(), L.Dense(10)]), int(rng.choice([24, 32, 50, 64]))


def pixels(net, count):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, min(net.output_shape[0], 10), (count, *net.output_shape[1:]))
    return rng.integers(0, 256, (count, *net.input_shape), np.uint8), labels


def new_model(net):
    with jax.default_device("cpu"):
        weights = jax.device_get(net.init(jax.random.key(0)))
    return timl.Model(net, *jax.device_put(weights), timl.data.Transform(mean=128, scale=1 / 64))


def check_same(expected, found):
    """Make sure that a peer runs the same net."""
    np.testing.assert_allclose(np.asarray(found), expected, atol=1e-3 * np.abs(expected).max())


def check_same_probabilities(expected, found):
    """Compare logarithms, so that a small probability counts as much as a large one."""
    check_same(*(np.log(np.asarray(each) + 1e-30) for each in (expected, found)))


def plain_weights(model):
    """Give the weights as Flax keeps them: HWIO kernels, and (in, out) matrices that read HWC order."""
    params = jax.tree.map(jnp.copy, model.params)
    for layer in model.net.layers:
        if isinstance(layer, L.Conv | L.Dense):
            weight, (shape,) = params[layer.name]["weight"], model.net.input_shapes(layer)
            weight = weight if isinstance(layer, L.Conv) else weight.reshape(-1, *(*shape, 1, 1)[:3])
            weight = weight.transpose(2, 3, 1, 0)
            params[layer.name]["weight"] = weight if isinstance(layer, L.Conv) else weight.reshape(-1, layer.features)
    return params, jax.tree.map(jnp.copy, model.state)


def plain_lrn(x, size, alpha, beta, axes):
    window = [size if axis in axes else 1 for axis in range(4)]
    return (
        x * (1 + alpha / size ** len(axes) * lax.reduce_window(x * x, 0.0, lax.add, window, (1,) * 4, "SAME")) ** -beta
    )


def plain_apply(net, params, state, images, key=None, dtype=jnp.float32):
    """Run NHWC pixels through `lax.conv_general_dilated` and `lax.reduce_window`. With a key, it trains."""
    values, state = {"input": (images.astype(dtype) - 128) / 64}, dict(state)
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
    for layer in net.layers:
        x, own, (shape, *_) = values[layer.inputs[0]], params.get(layer.name), net.input_shapes(layer)
        match layer:
            case L.Conv():
                windows = layer.problem(shape).windows
                geometry = [s.stride for s in windows], [(s.before, s.after) for s in windows]
                options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": layer.groups}
                y = lax.conv_general_dilated(x, own["weight"], *geometry, **options)
                y = y + own["bias"] if layer.bias else y
            case L.MaxPool() | L.MeanPool():
                rows, cols = layer.windows(shape)
                padding = [(0, 0), *((s.before, max(s.overhang, 0)) for s in (rows, cols)), (0, 0)]
                geometry = (1, rows.window, cols.window, 1), (1, rows.stride, cols.stride, 1), padding
                if isinstance(layer, L.MaxPool):
                    y = lax.reduce_window(x, -jnp.inf, lax.max, *geometry)
                else:
                    y = (
                        lax.reduce_window(x, 0.0, lax.add, *geometry)
                        / np.outer(rows.inside.sum(0), cols.inside.sum(0))[..., None]
                    )
            case L.BatchNorm():
                stats = state[layer.name]
                if key is not None:
                    x = x.astype(jnp.float32)
                    mean = x.mean((0, 1, 2))
                    stats = {"mean": mean, "variance": (x * x).mean((0, 1, 2)) - mean * mean}
                    state[layer.name] = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state[layer.name], stats)
                y = (x - stats["mean"]) * (lax.rsqrt(stats["variance"] + layer.eps) * own["scale"]) + own["bias"]
            case L.LRN():
                y = plain_lrn(x, layer.size, layer.alpha, layer.beta, (1, 2) if layer.within_channel else (3,))
            case L.Dropout():
                y = (
                    x
                    if key is None
                    else jnp.where(jax.random.bernoulli(key, 1 - layer.rate, x.shape), x / (1 - layer.rate), 0)
                )
            case L.Dense():
                y = x.reshape(len(x), -1) @ own["weight"] + own["bias"]
            case L.Add():
                y = x + values[layer.inputs[1]]
            case L.GlobalMeanPool():
                y = x.mean((1, 2))
            case L.Relu():
                y = jax.nn.relu(x)
        values[layer.name] = y.astype(dtype)
    return y.astype(jnp.float32), state

"""A training step with AdamW: through `fit`, through a user's own jitted step, and in the peers."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import timl_jax as timl
from benchmarks import nets, pytorch
from benchmarks.timing import Report, seconds

OPTIMIZER = optax.adamw(1e-4)


def stepper(step, state, images, labels, batch):
    """Give a function that runs an epoch as one donating, jitted call a step."""
    step, batches = (
        jax.jit(step, donate_argnums=0),
        jax.device_put([(images[i : i + batch], labels[i : i + batch]) for i in range(0, len(labels), batch)]),
    )

    def epoch():
        nonlocal state
        for each in batches:
            state = step(state, *each)
        return state

    return epoch


def plain_step(net, dtype, carry, images, labels):
    params, state, opt_state, key = carry

    def loss(params):
        logits, new_state = nets.plain_apply(net, params, state, images, key, dtype)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new_state

    grads, state = jax.grad(loss, has_aux=True)(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), state, opt_state, jax.random.fold_in(key, 1)


def measure(net, batch, options, plain):
    """Give each contender's seconds a step, and the seconds that `fit` spent compiling."""
    cost = batch * sum(row[-1] for row in net.summary().rows)
    steps = int(np.clip(2e12 / cost, 40, 400) if pytorch.GPU else np.clip(1.2e10 / cost, 3 if plain else 8, 50))
    dtype = jnp.bfloat16 if options.bfloat16 else jnp.float32
    model, (images, labels) = nets.new_model(net), nets.pixels(net, steps * batch)
    expected = np.asarray(timl.put(model, "cpu").apply(timl.put(model.transform(images[:2]), "cpu")))
    theirs = pytorch.predict(pytorch.Module(model).eval(), torch.tensor(images[:2]))
    nets.check_same_probabilities(jax.nn.softmax(expected, 1), theirs)
    own = timl.make_train_step(net, OPTIMIZER, transform=model.transform, compute_dtype=dtype)
    own_state = timl.put(timl.TrainState.create(*model.weights, OPTIMIZER, jax.random.key(0)))
    others = {"own step": stepper(lambda *arguments: own(*arguments)[0], own_state, images, labels, batch)}
    if plain:
        last, weights = images.transpose(0, 2, 3, 1), nets.plain_weights(model)
        nets.check_same(
            expected, jax.jit(functools.partial(nets.plain_apply, net))(*timl.put(weights, "cpu"), last[:2])[0]
        )
        state = *weights, OPTIMIZER.init(weights[0]), jax.random.key(0)
        others["plain JAX"] = stepper(functools.partial(plain_step, net, dtype), state, last, labels, batch)
    for name, module in pytorch.ways(model, options).items():
        others[name] = pytorch.trainer(module, images, labels, batch, options.bfloat16)
    times = collections.defaultdict(list)

    def between_epochs(model, history):
        for name, epoch in others.items():
            times[name].append(seconds(epoch) / steps)

    data, epochs = timl.data.Dataset(images, labels), 6 if cost < 1e10 or pytorch.GPU else 4
    settings = {"batch_size": batch, "epochs": epochs, "optimizer": OPTIMIZER, "compute_dtype": dtype}
    _, history = timl.fit(model, data, **settings, callback=between_epochs, progress=False)
    times["ours"] = [each / steps for each in history.seconds]
    return {name: each[1:] for name, each in times.items()}, history.seconds[0] - np.median(history.seconds[1:])


def main(options):
    report = Report("net, batch", ["PyTorch", "plain JAX"], ["compiling, s"])
    own_steps = {}
    for name, net, batch in nets.chosen(options, nets.TRAINING_BATCH | nets.MODERN_BATCH):
        times, compiling = measure(net, batch, options, plain=name not in nets.MODERN_BATCH)
        report.row(f"{name}, {batch}", times, f"{compiling:.1f}")
        own_steps[f"{name}, {batch}"] = times | {"ours": times["own step"]}
    report.close()
    report = Report("own step: net, batch", ["PyTorch", "plain JAX"])
    for name, times in own_steps.items():
        report.row(name, times)
    report.close()

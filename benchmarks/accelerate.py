"""Other people's CNNs through `accelerate`, beside the same function as it is."""

import functools

import jax
import numpy as np
import optax

import timl_jax as timl
from benchmarks.frameworks import NETS
from benchmarks.timing import Report, race

OPTIMIZER = optax.adamw(1e-3)


def loss(logits, params, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels).mean()


def step(loss, params, state, *batch):
    grads = jax.grad(loss)(params, *batch)
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state, grads


def error(found, expected):
    """Give the largest difference in a tree, over its largest value."""
    found, expected = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (found, expected))
    return f"{np.abs(found - expected).max() / np.abs(expected).max():.0e}"


def main(options):
    rng = np.random.default_rng(options.seed)
    shapes = [(64, 32, 32), tuple(rng.integers([9, 33, 33], [30, 70, 70]).tolist()), (1, 16, 16)]
    reports = [Report(kind, ["as it is"], ["error"], wait=True) for kind in ("training step", "forward")]
    for name, build in NETS.items():
        for shape in shapes if options.wants(name) else ():
            batch = jax.device_put((rng.standard_normal((*shape, 3), "f"), rng.integers(0, 10, shape[0])))
            params, logits = build(batch[0])
            plain = functools.partial(loss, logits)
            steps = [functools.partial(step, each) for each in (timl.accelerate(plain), plain)]
            work = (steps, (OPTIMIZER.init(params), *batch)), ([timl.accelerate(logits), logits], batch[:1])
            for report, (functions, arguments) in zip(reports, work, strict=True):
                ours, theirs = (functools.partial(jax.jit(each), params, *arguments) for each in functions)
                results = [each()[-1] if functions is steps else each() for each in (ours, theirs)]
                report.row(f"{name}, {shape}", race({"ours": ours, "as it is": theirs}, rounds=5), error(*results))
    for report in reports:
        report.close()

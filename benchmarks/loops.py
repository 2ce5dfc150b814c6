"""Gradients inside a user's `scan` and `vmap`, beside the same work as a loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import timl_jax as timl
from benchmarks import nets
from benchmarks.timing import Report, race

MEMBERS = 4


def measure(transform, method, layout):
    rng = np.random.default_rng(0)
    xs = jnp.asarray(np.moveaxis(rng.standard_normal((MEMBERS, 32, 16, 16, 16), "f"), 2, 1 + layout.index("C")))
    ws = jnp.asarray(rng.standard_normal((MEMBERS, 32, 16, 5, 5), "f"))
    gradient = jax.grad(lambda x, w: (timl.conv2d(x, w, padding=2, method=method, layout=layout) ** 2).sum(), (0, 1))

    def unrolled(xs, ws):
        return [gradient(x, w) for x, w in zip(xs, ws, strict=True)]

    def scanned(xs, ws):
        return jax.lax.scan(lambda _, pair: (None, gradient(*pair)), None, (xs, ws))[1]

    ours = scanned if transform == "scan" else jax.vmap(gradient)
    return against_loops(ours, gradient, unrolled, xs, ws)


def against_loops(ours, one, unrolled, *stacks):
    members = [jax.tree.map(lambda stack, n=n: stack[n], stacks) for n in range(MEMBERS)]
    one = jax.jit(one)
    jitted = {name: functools.partial(jax.jit(fn), *stacks) for name, fn in [("ours", ours), ("unrolled", unrolled)]}
    return race(jitted | {"Python loop": lambda: [one(*member) for member in members]}, 5)


def ensemble(name):
    net = getattr(timl.models, name)()
    stacks = jax.vmap(net.init)(jax.random.split(jax.random.key(0), MEMBERS))
    images, labels = jax.device_put(nets.pixels(net, 32))
    gradient = jax.grad(lambda *weights: timl.cross_entropy(net.apply(*weights, images / 255, train=True)[0], labels))

    def unrolled(*stacks):
        return [gradient(*jax.tree.map(lambda stack, n=n: stack[n], stacks)) for n in range(MEMBERS)]

    return against_loops(jax.vmap(gradient), gradient, unrolled, *stacks)


def main(options):
    report = Report(f"{MEMBERS} gradients", ["Python loop", "unrolled"])
    for transform, layout in [("scan", "NCHW"), ("scan", "NHWC"), ("vmap over weights", "NCHW")]:
        for method in ("lax", "auto"):
            if options.wants(name := f"{transform}, {method}, {layout}"):
                report.row(name, measure(transform, method, layout))
    for net in ("lenet", "cifar10_quick", "separable"):
        if options.wants(name := f"vmap over weights, {net}, batch 32"):
            report.row(name, ensemble(net))

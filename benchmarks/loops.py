"""Convolution gradients inside a user's `scan` and `vmap`, beside the same work written out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import timl_jax as timl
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
    return race(
        {name: functools.partial(jax.jit(fn), xs, ws) for name, fn in [("ours", ours), ("unrolled", unrolled)]}, 5
    )


def main(options):
    report = Report(f"{MEMBERS} gradients", ["unrolled"])
    for transform, layout in [("scan", "NCHW"), ("scan", "NHWC"), ("vmap over weights", "NCHW")]:
        for method in ("lax", "im2col", "winograd", "dft"):
            if options.wants(name := f"{transform}, {method}, {layout}"):
                report.row(name, measure(transform, method, layout))

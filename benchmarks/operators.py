"""Single operators, under `jit` and eagerly, beside PyTorch and the plain JAX one-liner."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn import functional

import timl_jax as timl
from benchmarks.nets import plain_lrn
from benchmarks.timing import Report, race

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "f")


def forward(ours, plain, theirs, x, *rest):
    """Time the three on one array. Further arguments are traced."""
    array, tensor = jnp.asarray(x), torch.tensor(x)
    jitted = {
        name: functools.partial(jax.jit(fn), array, *jax.device_put(rest))
        for name, fn in [("ours", ours), ("plain JAX", plain)]
    }
    return race(jitted | {"PyTorch": lambda: theirs(tensor, *rest)})


def both_ways(ours, plain, theirs, x, layout):
    """Time the output and the gradient of an image operator, with every contender's memory in `layout`."""
    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    tensor = torch.tensor(x).contiguous(memory_format=order).requires_grad_()
    gradient = torch.randn_like(theirs(tensor))
    arrays = [jnp.asarray(np.moveaxis(each, 1, layout.index("C"))) for each in (x, gradient.numpy())]

    def run(fn, x, cotangent):
        y, pull = jax.vjp(functools.partial(fn, layout=layout), x)
        return y, pull(cotangent)

    jitted = {
        name: functools.partial(jax.jit(functools.partial(run, fn)), *arrays)
        for name, fn in [("ours", ours), ("plain JAX", plain)]
    }
    return race(jitted | {"PyTorch": lambda: torch.autograd.grad(theirs(tensor), tensor, gradient)}, rounds=5)


def remainders():
    cases = {
        "float32 by 3.7": (1000 * normal(2**20), 3.7),
        "int32 by 7": (RNG.integers(-(2**31), 2**31, 2**20, np.int32), 7),
        "float32 near 1e12 by 3.7": (1e12 * normal(2**20), 3.7),
    }
    for name, arguments in cases.items():
        yield (
            f"remainder, 2^20 {name}",
            functools.partial(forward, timl.remainder, jnp.remainder, torch.remainder, *arguments),
        )


def statistics(seed):
    def plain(x):
        axes = (0, *range(2, x.ndim))
        return x.mean(axes), lax.rsqrt(x.var(axes) + 1e-5)

    def theirs(x):
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        return mean, (variance + 1e-5).rsqrt()

    drawn = tuple(np.random.default_rng(seed).integers(9, 60, 4).tolist())
    shapes = [
        (64, 64, 56, 56),
        (32, 3, 224, 224),
        (128, 256, 8, 8),
        drawn,
        (4096, 512),
        (32, 64, 1000),
        (8, 16, 8, 28, 28),
        (8, 16, 8, 8),
    ]
    for shape, offset in [*((shape, 1) for shape in shapes), (shapes[0], 1000)]:
        name = f"batch_norm_stats, {shape}{', mean 1000' * (offset > 1)}"
        yield (
            name,
            lambda shape=shape, offset=offset: forward(timl.batch_norm_stats, plain, theirs, offset + normal(*shape)),
        )


def plain_pool(start, combine, window, x, layout):
    sizes, strides = ([size if letter in "HW" else 1 for letter in layout] for size in (window, 2))
    y = lax.reduce_window(x, start, combine, sizes, strides, "VALID")
    return y if combine is lax.max else y / window**2


def windows():
    cases = {
        "lrn": (
            timl.lrn,
            lambda x, layout: plain_lrn(x, 5, 1e-4, 0.75, [layout.index("C")]),
            lambda x: functional.local_response_norm(x, 5),
        ),
    }
    for ours, plain, theirs, window in [
        (timl.max_pool, (-np.inf, lax.max), functional.max_pool2d, 2),
        (timl.max_pool, (-np.inf, lax.max), functional.max_pool2d, 3),
        (timl.mean_pool, (0.0, lax.add), functional.avg_pool2d, 3),
    ]:
        cases[f"{ours.__name__} {window}x{window}"] = (
            functools.partial(ours, window=window, stride=2, ceil_mode=False),
            functools.partial(plain_pool, *plain, window),
            functools.partial(theirs, kernel_size=window, stride=2),
        )
    for name, contenders in cases.items():
        for shape in [(32, 96, 55, 55), (16, 20, 24, 24)]:
            for layout in ("NCHW", "NHWC"):
                yield (
                    f"{name} and gradient, {shape} {layout}",
                    functools.partial(both_ways, *contenders, normal(*shape), layout),
                )


def eager_calls():
    x, w, labels, key = (
        jnp.asarray(normal(1, 2, 4, 4)),
        jnp.asarray(normal(2, 2, 3, 3)),
        jnp.zeros((1, 4, 4), int),
        jax.random.key(0),
    )
    matrix = x[0, 0]
    return {
        "remainder": lambda: timl.remainder(x, 3.5),
        "batch_norm_stats": lambda: timl.batch_norm_stats(x),
        "conv2d": lambda: timl.conv2d(x, w, padding=1),
        "max_pool": lambda: timl.max_pool(x, 2),
        "lrn": lambda: timl.lrn(x),
        "softmax": lambda: timl.softmax(x),
        "cross_entropy": lambda: timl.cross_entropy(x, labels),
        "dropout": lambda: timl.dropout(key, x, 0.5),
        "blas.gemm": lambda: timl.blas.gemm(matrix, matrix),
        "vector.sort": lambda: timl.vector.sort(x),
    }, lambda: jnp.remainder(x, 3.5)


def main(options):
    report = Report("under jit", ["PyTorch", "plain JAX"])
    for cases in (remainders(), statistics(options.seed), windows()):
        for name, measure in cases:
            if options.wants(name):
                report.row(name, measure())
    calls, overhead = eager_calls()
    report = Report("eager, 32 values", ["jnp.remainder"])
    for name, call in calls.items():
        if options.wants(f"eager {name}"):
            report.row(name, race({"ours": call, "jnp.remainder": overhead}))

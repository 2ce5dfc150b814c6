"""The operators that are timed, each beside the plain JAX one-liner and PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import lax
from torch.nn import functional

import timl_jax as timl
from benchmarks.nets import plain_lrn

RNG = np.random.default_rng(0)


class Case(NamedTuple):
    """`arguments` makes the input. Its arrays are NCHW, and the first is moved into `layout` for every contender."""

    name: str
    ours: Callable
    plain: Callable
    theirs: Callable
    arguments: Callable
    gradient: bool = True
    layout: str = "NCHW"


def normal(*shapes, mean=0, spread=1, then=()):
    return lambda: (*(mean + spread * RNG.standard_normal(shape, "f") for shape in shapes), *then)


def remainder(seed):
    odd = 2 * int(np.random.default_rng(seed).integers(2**18, 2**21)) + 1
    for name, arguments in {
        "700,001 float32 by 3.7": normal(700_001, spread=1000, then=[3.7]),
        f"{odd:,} float32 by an array": normal(odd, odd, mean=5),
        "1,000,003 int32 by 7": lambda: (RNG.integers(-(2**31), 2**31, 1_000_003, np.int32), 7),
        "2^20 float32 by 3.7": normal(2**20, spread=1000, then=[3.7]),
        "2^14 float32 by 3.7": normal(2**14, spread=1000, then=[3.7]),
        "2^20 int32 by 7": lambda: (RNG.integers(-(2**31), 2**31, 2**20, np.int32), 7),
        "2^20 float32 near 1e12 by 3.7": normal(2**20, spread=1e12, then=[3.7]),
    }.items():
        yield Case(name, timl.remainder, jnp.remainder, torch.remainder, arguments, gradient=False)


def batch_norm_stats(seed):
    def plain(x):
        axes = (0, *range(2, x.ndim))
        return x.mean(axes), lax.rsqrt(x.var(axes) + 1e-5)

    def theirs(x):
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        return mean, (variance + 1e-5).rsqrt()

    drawn = tuple(np.random.default_rng(seed).integers(9, 60, 4).tolist())
    shapes = [(64, 64, 56, 56), (32, 3, 224, 224), drawn, (4096, 512), (8, 16, 8, 28, 28), (8, 16, 8, 8)]
    shapes += [(7, 3, 100_003), (100_003, 7), (31, 37, 29, 23)]
    for shape, mean in [*((shape, 1) for shape in shapes), (shapes[0], 1000)]:
        yield Case(f"{shape}, mean {mean}", timl.batch_norm_stats, plain, theirs, normal(shape, mean=mean), False)


def on_images(name, ours, plain, theirs):
    for shape in [(32, 96, 55, 55), (16, 20, 24, 24)]:
        for layout in ("NCHW", "NHWC"):
            both = (partial(fn, layout=layout) for fn in (ours, plain))
            yield Case(f"{name}, {shape} {layout}", *both, theirs, normal(shape), layout=layout)


def lrn(seed):
    def plain(x, layout):
        return plain_lrn(x, 5, 1e-4, 0.75, [layout.index("C")])

    return on_images("size 5", timl.lrn, plain, partial(functional.local_response_norm, size=5))


def pooling(seed):
    def plain(start, combine, window, x, layout):
        sizes, strides = ([size if letter in "HW" else 1 for letter in layout] for size in (window, 2))
        y = lax.reduce_window(x, start, combine, sizes, strides, "VALID")
        return y if combine is lax.max else y / window**2

    for ours, reduction, theirs, window in [
        (timl.max_pool, (-np.inf, lax.max), functional.max_pool2d, 2),
        (timl.max_pool, (-np.inf, lax.max), functional.max_pool2d, 3),
        (timl.mean_pool, (0.0, lax.add), functional.avg_pool2d, 3),
    ]:
        yield from on_images(
            f"{ours.__name__} {window}x{window}",
            partial(ours, window=window, stride=2, ceil_mode=False),
            partial(plain, *reduction, window),
            partial(theirs, kernel_size=window, stride=2),
        )


def unpooling(seed):
    def plain(x, layout):
        window = [2 if letter in "HW" else 1 for letter in layout]
        y, pull = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"), x)
        return pull(y)[0]

    def ours(x, layout):
        size = [x.shape[layout.index(letter)] for letter in "HW"]
        return timl.max_unpool(*timl.max_pool_with_indices(x, 2, ceil_mode=False, layout=layout), size, layout=layout)

    def theirs(x):
        return functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)

    return (case._replace(gradient=False) for case in on_images("with indices, and back", ours, plain, theirs))


def patches(x):
    return lax.collapse(lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "VALID"), 2)


def convolution(seed):
    batch, channels, height, width = np.random.default_rng(seed).integers(9, 60, 4).tolist()
    drawn = (batch, channels, height, width), (channels, channels, 3, 3)
    for x, w in [((32, 64, 28, 28), (64, 64, 3, 3)), ((4, 12, 15, 15), (12, 12, 5, 5)), drawn]:
        for method, layout in [("auto", "NCHW"), ("auto", "NHWC")]:
            numbers = {"dimension_numbers": (layout, "OIHW", layout)}
            yield Case(
                f"conv2d {method}, {x} {layout}, {w[2]}x{w[3]}",
                partial(timl.conv2d, padding="same", method=method, layout=layout),
                partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", **numbers),
                partial(functional.conv2d, padding="same"),
                normal(x, w),
                layout=layout,
            )
        numbers = {"dimension_numbers": ("NCHW", "OIHW", "NCHW"), "transpose_kernel": True}
        yield Case(
            f"conv2d_transpose, {x}, stride 2",
            partial(timl.conv2d_transpose, stride=2, method="auto"),
            partial(lax.conv_transpose, strides=(2, 2), padding="VALID", **numbers),
            partial(functional.conv_transpose2d, stride=2),
            normal(x, w),
        )
        yield Case(
            f"im2col, {x}, 3x3",
            partial(timl.im2col, window=3),
            patches,
            partial(functional.unfold, kernel_size=3),
            normal(x),
        )
        yield Case(
            f"col2im, {x}, 3x3",
            partial(timl.col2im, size=x[2:], window=3),
            lambda columns, x=x: jax.vjp(patches, jnp.zeros(x))[1](columns)[0],
            partial(functional.fold, output_size=x[2:], kernel_size=3),
            normal((x[0], 9 * x[1], (x[2] - 2) * (x[3] - 2))),
        )
    yield Case(
        f"correlate2d, {(size := (9 * height, 9 * width))}, 5x5",
        partial(timl.correlate2d, mode="same"),
        partial(jax.scipy.signal.correlate2d, mode="same"),
        lambda a, k: functional.conv2d(a[None], k[None, None], padding="same")[0],
        normal(size, (5, 5)),
    )


def others(seed):
    key = jax.random.key(seed)
    for shape in [(2048, 1000), tuple(np.random.default_rng(seed).integers(100, 900, 2).tolist()), (64, 10)]:
        x, two = normal(shape), normal(shape, shape)
        labelled = normal(shape, then=[RNG.integers(0, shape[1], shape[0])])
        for name, *contenders in [
            ("relu", timl.relu, jax.nn.relu, torch.relu, x),
            ("sigmoid", timl.sigmoid, jax.nn.sigmoid, torch.sigmoid, x),
            ("tanh", timl.tanh, jnp.tanh, torch.tanh, x),
            ("softplus", timl.softplus, jax.nn.softplus, functional.softplus, x),
            ("softmax", timl.softmax, jax.nn.softmax, partial(torch.softmax, dim=1), x),
            (
                "dropout",
                lambda x: timl.dropout(key, x, 0.5).output,
                lambda x: jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0),
                functional.dropout,
                x,
            ),
            (
                "batch_norm",
                lambda x: timl.batch_norm(x, *timl.batch_norm_stats(x)),
                lambda x: (x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-5),
                lambda x: functional.batch_norm(x, None, None, training=True),
                x,
            ),
            (
                "cross_entropy",
                timl.cross_entropy,
                lambda x, labels: optax.softmax_cross_entropy_with_integer_labels(x, labels).mean(),
                functional.cross_entropy,
                labelled,
            ),
            (
                "mean_square_error",
                timl.mean_square_error,
                lambda x, t: jnp.square(x - t).sum() / (2 * len(x)),
                lambda x, t: functional.mse_loss(x, t, reduction="sum") / (2 * len(x)),
                two,
            ),
            ("blas.gemm", partial(timl.blas.gemm, transpose_a=True), lambda a, b: a.T @ b, lambda a, b: a.T @ b, two),
            ("top_n", partial(timl.top_n, n=5), partial(lax.top_k, k=5), partial(torch.topk, k=5), x, False),
        ]:
            yield Case(f"{name}, {shape}", *contenders)


FAMILIES = [remainder, batch_norm_stats, lrn, pooling, unpooling, convolution, others]

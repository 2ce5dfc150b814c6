"""The convolution methods by name, and the cost model behind `"auto"` where XLA runs it."""

import functools
import math
from typing import Literal, get_args

import jax
import numpy as np
from jax import lax

from timl_jax.ops._conv import _depthwise, _xla
from timl_jax.ops._conv._depthwise import is_small_depthwise
from timl_jax.ops._conv._dft import by_dft
from timl_jax.ops._conv._im2col import by_im2col
from timl_jax.ops._conv._problem import Passes, Problem
from timl_jax.ops._conv._winograd import by_winograd

ConvMethod = Literal["lax", "im2col", "winograd", "dft", "auto", "precise"]
CONV_METHODS = get_args(ConvMethod)

FACTORED = {"im2col": by_im2col, "winograd": by_winograd, "dft": by_dft}

# Nanoseconds for each item of `work`. `python -m benchmarks.methods` fits them, and checks the choices.
_NANOSECONDS = np.array([0.011, 0.05, 0.7, 0.03, 0.17, 0.135, 2000, 0.2])
_VECTOR, _CACHE = 16, 2**22
# Past this many values in its products, a method would take more memory than its speed is worth.
_LARGEST = 2**29


def in_xla(method: str, problem: Problem, batch: int, platform: str, dtype: np.dtype) -> str:
    """Name the method that XLA runs where no generated kernel does."""
    if method == "precise":
        return "depthwise" if platform == "cpu" and is_small_depthwise(problem) else "lax"
    if method != "auto":
        return "im2col" if method == "dense" else method
    # cuDNN wins on tensor cores, which full precision cannot use.
    full = dtype.itemsize >= 4 and problem.precision == lax.Precision.HIGHEST
    return fastest_method(problem, batch) if platform == "cpu" or (platform == "cuda" and full) else "lax"


def xla_passes(method: str, problem: Problem, batch: int, on_cpu: bool = True) -> Passes:
    """Give the XLA kernels of a method that `in_xla` has named."""
    if method == "lax":
        return _xla.ChannelsLast(problem) if on_cpu else _xla.Plain(problem)
    return _depthwise.Depthwise(problem) if method == "depthwise" else FACTORED[method](problem, batch)


def likely_methods(problem: Problem) -> list[str]:
    """List the matrix-product methods that could win, and are accurate and small enough to consider."""
    names = ["im2col"]
    if all(slide.stride == slide.dilation == 1 and slide.window <= 5 for slide in problem.windows):
        names += ["winograd"] * (problem.windows.window != (1, 1))
    return names + ["dft"] * (math.prod(problem.windows.window) >= 9 and max(problem.windows.size) <= 128)


@functools.lru_cache(maxsize=1024)
def fastest_method(problem: Problem, batch: int) -> str:
    """Choose a method from the shapes alone, so that a run is repeatable."""
    if is_small_depthwise(problem):
        return "depthwise"
    if math.prod(problem.array_shape("y", batch)) > _LARGEST:  # so are the products, and tracing them takes gigabytes
        return "lax"
    counts = {name: method_work(name, problem, batch) for name in likely_methods(problem)}
    costs = {name: each @ _NANOSECONDS for name, each in counts.items() if max(each[1:4]) <= _LARGEST}
    return min(costs, key=costs.__getitem__, default="lax")


def method_work(method: str, problem: Problem, batch: int) -> np.ndarray:
    """Trace a method's forward pass and count what it does.

    Returns its multiply-adds, in whole vectors; the values in the left, right and result matrices of its products;
    the values that it copies; the terms of its sparse products; its dense products; and the values of
    their matrices that overflow the cache.
    """
    factored = FACTORED[method](problem, batch)
    x, w = (jax.ShapeDtypeStruct(problem.array_shape(name, batch), "float32") for name in "xw")
    counts = np.zeros(len(_NANOSECONDS))
    for step in jax.make_jaxpr(factored.y)(x, w).eqns:
        shapes = [getattr(each.aval, "shape", ()) for each in (*step.invars, *step.outvars)]
        sizes = [*map(math.prod, shapes)]
        if step.primitive.name == "dot_general":
            rows = math.prod(shapes[0][:-1])
            columns = -(-sizes[2] // rows // _VECTOR) * _VECTOR
            counts += [sizes[0] * columns, *sizes, 0, 0, 1, sum(max(size - _CACHE, 0) for size in sizes)]
        elif step.primitive.name in ("gather", "transpose"):
            counts += [0, 0, 0, 0, sizes[-1], 0, 0, 0]
        elif step.primitive.name == "mul":
            counts += [0, 0, 0, 0, 0, sizes[-1], 0, 0]
    return counts

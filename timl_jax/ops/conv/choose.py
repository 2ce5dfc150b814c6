"""The convolution methods by name, and the cost model behind `"auto"` on a CPU."""

import dataclasses
import functools
import math
from typing import Literal, get_args

import jax
import numpy as np

from timl_jax.ops.conv import depthwise, dft, im2col, winograd, xla
from timl_jax.ops.conv.problem import Kernels, Problem

Method = Literal["lax", "im2col", "winograd", "dft", "auto"]
METHODS = get_args(Method)

_FACTORED = {"im2col": im2col.kernels, "winograd": winograd.kernels, "dft": dft.kernels}

# Nanoseconds for each item of `work`. `python -m benchmarks.methods` fits them, and checks the choices.
_NANOSECONDS = np.array([0.011, 0.5, 0.2, 0.15, 0.12, 2000])


def kernels(method: str, problem: Problem, partitioned: bool = False, on_cpu: bool = True) -> Kernels:
    """Give the kernels of a method other than "auto"."""
    if method == "lax":
        return xla.ChannelsLast(problem) if on_cpu else xla.Plain(problem)
    if method == "depthwise":
        return depthwise.Depthwise(problem, kernels("im2col", problem, partitioned))
    return dataclasses.replace(_FACTORED[method](problem), partitioned=partitioned)


def candidates(problem: Problem) -> list[str]:
    """List the matrix-product methods that could win, and are accurate and small enough to consider."""
    names = ["im2col"]
    if all(slide.stride == slide.dilation == 1 and slide.window <= 5 for slide in problem.windows):
        names += ["winograd"] * (problem.windows.window != (1, 1))
    return names + ["dft"] * (math.prod(problem.windows.window) >= 9 and max(problem.windows.size) <= 128)


@functools.lru_cache(maxsize=1024)
def fastest(problem: Problem, batch: int) -> str:
    """Choose a method from the shapes alone, so that a run is repeatable."""
    if depthwise.applies(problem):
        return "depthwise"
    names = candidates(problem)
    return min(names, key=lambda name: work(name, problem, batch) @ _NANOSECONDS) if len(names) > 1 else names[0]


def work(method: str, problem: Problem, batch: int) -> np.ndarray:
    """Trace a method's forward pass and count what it does.

    Returns its multiply-adds; the values in the left, right and result matrices of its products; the values
    that it copies; and its steps.
    """
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((*problem.shapes["x"], batch), problem.shapes["w"]))
    counts = np.zeros(6)
    for step in jax.make_jaxpr(kernels(method, problem).y)(x, w).eqns:
        sizes = [math.prod(each.aval.shape) for each in (*step.invars, *step.outvars)]
        if step.primitive.name == "dot_general":
            counts += [sizes[2] * step.invars[0].aval.shape[-1], *sizes, 0, 1]
        elif step.primitive.name == "timl_stored":
            counts += [0, 0, 0, 0, sizes[0], 1]
    return counts

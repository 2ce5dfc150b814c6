"""The convolution methods by name, and the rule behind `"auto"`."""

import dataclasses
from typing import Literal, get_args

from timl_jax.ops.conv import dft, im2col, winograd
from timl_jax.ops.conv.problem import Kernels, Problem
from timl_jax.ops.conv.xla import Xla

Method = Literal["lax", "im2col", "winograd", "dft", "auto"]
METHODS = get_args(Method)

_FACTORED = {"im2col": im2col.kernels, "winograd": winograd.kernels, "dft": dft.kernels}


def fastest(problem: Problem, batch: int) -> str:
    if problem.channels <= 4:
        return "im2col"
    return (
        "dft"
        if problem.windows.rows.window >= 5
        else "winograd"
        if problem.windows.rows.window == 3 and problem.windows.rows.stride == 1
        else "im2col"
    )


def kernels(method: str, problem: Problem, partitioned: bool) -> Kernels:
    if method == "lax":
        return Xla(problem)
    return dataclasses.replace(_FACTORED[method](problem), partitioned=partitioned)

"""The generated CPU kernel that a method runs in float32, if it has one."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from timl_jax._checks import Shape
from timl_jax.kernels import (
    LARGEST_TILE,
    OIHW,
    PRECISE_TILE,
    Convolution,
    depthwise_fits,
    depthwise_kernel,
    launcher,
    on_the_diagonal,
)
from timl_jax.ops._conv._problem import Problem
from timl_jax.ops._native import lowering_target


def lower_to_kernel(
    context: mlir.LoweringRuleContext,
    operands: Sequence[ir.Value],
    method: str,
    result: str,
    problem: Problem,
    stack: Shape,
    batch: int,
) -> Sequence[ir.Value] | None:
    """Lower a `stack` of convolutions, or give None if XLA must run them. The method "dense" is `Dense`'s own."""
    target = lowering_target(context) if method in ("auto", "precise", "winograd", "dense") else None
    if target is None:
        return None
    convolution = Convolution(result, batch, problem.windows, problem.channels, problem.filters, problem.groups)
    merged, order = 1, OIHW
    if method == "winograd":
        built = convolution.winograd(target)
    elif depthwise_fits(convolution):
        built = depthwise_kernel(convolution, target)
    else:
        merged = convolution.narrow_groups(target.lanes)
        largest = PRECISE_TILE if method == "precise" else LARGEST_TILE
        order = problem.order if merged == 1 and not stack else OIHW
        built = dataclasses.replace(convolution, groups=problem.groups // merged, order=order).fastest(target, largest)
    if (launch := launcher(built := built.stacked(stack))) is None:
        return None
    weights = jax.ShapeDtypeStruct((math.prod(stack) * problem.filters, math.prod(problem.shapes["w"][1:])), "float32")

    def spread(w: jax.Array) -> jax.Array:
        return on_the_diagonal(w.reshape(weights.shape), math.prod(stack) * problem.groups, merged).ravel()

    def run(*operands: jax.Array) -> jax.Array:
        arrays = dict(zip("xwy".replace(result, ""), operands, strict=True))
        if merged > 1 and result != "w":
            arrays["w"] = spread(arrays["w"])
        elif order != OIHW and result != "w":
            arrays["w"] = arrays["w"].transpose(order)  # which XLA cancels against the caller's
        (found,) = launch(*(x.reshape(buffer.shape) for x, buffer in zip(arrays.values(), built.inputs, strict=True)))
        if merged > 1 and result == "w":
            (found,) = jax.linear_transpose(spread, weights)(found.ravel())
        elif order != OIHW and result == "w":
            found = found.transpose(np.argsort(order))
        return found.reshape(context.avals_out[0].shape)

    return mlir.lower_fun(run, multiple_results=False)(context, *operands)

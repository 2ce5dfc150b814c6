"""The generated CPU kernel that a method runs in float32, if it has one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from timl_jax.kernels import bridge, depthwise
from timl_jax.kernels.conv.convolution import Convolution
from timl_jax.ops import native
from timl_jax.ops.conv.problem import Problem

Binary = Callable[[jax.Array, jax.Array], jax.Array]


def kernel(context: Any, method: str, result: str, problem: Problem, batch: int) -> Binary | None:
    """Give the function from the other two arrays to `result`, or None if XLA must run this method.

    The method "dense" is a fully connected layer's.
    """
    target = native.target(context) if method in ("auto", "winograd", "dense") else None
    if target is None:
        return None
    convolution = Convolution(result, batch, problem.windows, problem.channels, problem.filters, problem.groups)
    merged = 1
    if method == "winograd":
        built = convolution.winograd(target)
    elif problem.channels == problem.filters == problem.groups:
        built = depthwise.kernel(convolution, target)
    else:
        merged = _groups_in_a_vector(problem, result, target.lanes)
        built = dataclasses.replace(convolution, groups=problem.groups // merged).fastest(target)
    launch = bridge.launcher(built)
    return None if launch is None else functools.partial(_on_merged_groups, launch, result, problem, merged)


def _groups_in_a_vector(problem: Problem, result: str, lanes: int) -> int:
    """Count the narrow groups that should run as one, since the lanes that they fill would otherwise be idle."""
    width = (problem.channels if result == "x" else problem.filters) // problem.groups
    return max(n for n in range(1, max(lanes // width, 1) + 1) if problem.groups % n == 0)


def _on_merged_groups(
    launch: bridge.Launch, result: str, problem: Problem, merged: int, *arrays: jax.Array
) -> jax.Array:
    """Run a kernel that takes each `merged` groups for one, whose weights are zero off the diagonal."""
    if merged == 1:
        return launch(*arrays)[0]
    filters, channels, *window = problem.shapes["w"]
    blocks = problem.groups // merged, merged, filters // problem.groups, -1, channels, *window
    diagonal = jnp.eye(merged, dtype=bool).reshape(1, merged, 1, merged, 1, 1, 1)
    if result == "w":
        return jnp.where(diagonal, launch(*arrays)[0].reshape(blocks), 0).sum(3).reshape(filters, channels, *window)
    images, w = arrays if result == "y" else reversed(arrays)
    w = jnp.where(diagonal, w.reshape(blocks), 0).reshape(filters, merged * channels, *window)
    return (launch(images, w) if result == "y" else launch(w, images))[0]

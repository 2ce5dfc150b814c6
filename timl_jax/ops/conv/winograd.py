"""The `"winograd"` method: Toom-Cook on tiles of 6x6 pixels.

A 3x3 kernel gives 4x4 outputs a tile from 36 multiplications, in place of 144.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from timl_jax.ops.conv.factored import Factored, Linear, matrix, patches, permute, reshape, taps_first
from timl_jax.ops.conv.problem import Problem
from timl_jax.ops.windows import Slide, Windows

# With these points the rounding error is a few times smaller than with the usual 0, ±1, ±2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)


class Tiling(NamedTuple):
    """Tiles along one axis. A tile's outputs are `y.T @ ((w @ kernel) * (x @ tile))`."""

    inputs: Slide
    outputs: Slide
    x: np.ndarray
    w: np.ndarray
    y: np.ndarray


def tiling(slide: Slide) -> Tiling:
    """Tile an axis with the fewest multiplications. A strided, dilated or long kernel gets plain windows."""
    longest = len(_POINTS) + 2 - slide.window if slide.stride == slide.dilation == 1 < slide.window else 1
    step = min(range(1, max(longest, 1) + 1), key=lambda n: -(-slide.count // n) * (n + slide.window - 1))
    tiles, points = -(-slide.count // step), step + slide.window - 1
    outputs = Slide(slide.count, step, step, 1, 0, 0, tiles)
    if step == 1:
        return Tiling(slide, outputs, np.eye(points), np.eye(points), np.ones((points, 1)))

    def evaluation(terms: int) -> np.ndarray:
        """The values of a polynomial at the points and at infinity."""
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])

    inputs = dataclasses.replace(slide, window=points, stride=step, count=tiles)
    return Tiling(inputs, outputs, np.linalg.inv(evaluation(points)).T, evaluation(slide.window), evaluation(step))


def kernels(problem: Problem) -> Factored:
    """Factor the convolution as `[filters, channels] @ [channels, tiles]` for each point and group."""
    rows, cols = map(tiling, problem.windows)
    groups, points = problem.groups, len(rows.x) * len(cols.x)

    def transform(tiles: Windows, m: np.ndarray, channels: int) -> Linear:
        """Map (channel, row, col) to (product, channel, tile row, tile col)."""
        return (
            patches(tiles)
            >> permute(1, 3, 0, 2, 4)
            >> reshape(tiles.window, (m.shape[1],))
            >> matrix(m)
            >> reshape((points, channels), (points * groups, channels // groups))
        )

    weights = matrix(np.kron(rows.w, cols.w)) >> reshape((points, groups), (points * groups,))
    return Factored(
        problem,
        encode_x=transform(Windows(rows.inputs, cols.inputs), np.kron(rows.x, cols.x), problem.channels),
        encode_w=taps_first(problem, transposed=False) >> weights,
        encode_w_transposed=taps_first(problem, transposed=True) >> weights,
        decode_y=transform(Windows(rows.outputs, cols.outputs), np.kron(rows.y, cols.y), problem.filters).T,
    )

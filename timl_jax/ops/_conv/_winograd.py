"""The `"winograd"` method: Toom-Cook on tiles of 6x6 pixels.

A 3x3 kernel gives 4x4 outputs a tile from 36 multiplications, in place of 144.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from timl_jax._windows import Slide
from timl_jax.ops._conv._factored import Factored, over_taps
from timl_jax.ops._conv._linear_maps import STORED, LinearMap, permute, reshape, sparse
from timl_jax.ops._conv._problem import Problem

# With these points the rounding error is a few times smaller than with the usual 0, ±1, ±2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)


class _AxisTiles(NamedTuple):
    """Tiles along one axis. A tile's outputs are `y.T @ ((w @ kernel) * (x @ tile))`."""

    inputs: Slide
    outputs: Slide
    x: np.ndarray
    w: np.ndarray
    y: np.ndarray


def _axis_tiles(slide: Slide) -> _AxisTiles:
    """Tile an axis with the fewest multiplications. A strided, dilated or long kernel gets plain windows."""
    longest = len(_POINTS) + 2 - slide.window if slide.stride == slide.dilation == 1 < slide.window else 1
    step = min(range(1, max(longest, 1) + 1), key=lambda n: -(-slide.count // n) * (n + slide.window - 1))
    tiles, points = -(-slide.count // step), step + slide.window - 1
    outputs = Slide(slide.count, step, step, 1, 0, 0, tiles)
    if step == 1:
        return _AxisTiles(slide, outputs, np.eye(points), np.eye(points), np.ones((points, 1)))

    def evaluation(terms: int) -> np.ndarray:
        """The values of a polynomial at the points and at infinity."""
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])

    inputs = dataclasses.replace(slide, window=points, stride=step, count=tiles)
    return _AxisTiles(inputs, outputs, np.linalg.inv(evaluation(points)).T, evaluation(slide.window), evaluation(step))


def by_winograd(problem: Problem, batch: int) -> Factored:
    """Factor the convolution as `[tiles, channels] @ [channels, filters]` for each point and group."""
    rows, cols = map(_axis_tiles, problem.windows)
    groups, points, tiles = problem.groups, (len(rows.x), len(cols.x)), (rows.inputs.count, cols.inputs.count)

    def transform(down: LinearMap, across: LinearMap, channels: int) -> LinearMap:
        """Map NHWC images to (product, tile, channel)."""
        width = channels // groups
        return (
            STORED
            >> down
            >> (STORED >> STORED.T)
            >> across
            >> reshape(
                (batch, points[0] * tiles[0], points[1] * tiles[1], channels),
                (batch, points[0], tiles[0], points[1], tiles[1], groups, width),
            )
            >> permute(1, 3, 5, 0, 2, 4)
            >> STORED
            >> reshape((*points, groups, batch, *tiles), (-1, batch * tiles[0] * tiles[1]))
        )

    return Factored(
        problem,
        encode_x=transform(_each_tile(rows.inputs, rows.x, 1), _each_tile(cols.inputs, cols.x, 2), problem.channels),
        encode_w=over_taps(problem, np.kron(rows.w, cols.w)),
        encode_y=transform(_each_tile(rows.outputs, rows.y, 1), _each_tile(cols.outputs, cols.y, 2), problem.filters),
    )


def _each_tile(tiles: Slide, m: np.ndarray, axis: int) -> LinearMap:
    """Multiply each tile by `m`, from an axis of pixels to one of (point, tile)."""
    point, tap, tile = np.nonzero((abs(m) > 1e-9)[..., None] & tiles.inside)
    shape = len(m) * tiles.count, tiles.size
    return sparse(point * tiles.count + tile, tiles.positions[tap, tile], m[point, tap], shape, axis)

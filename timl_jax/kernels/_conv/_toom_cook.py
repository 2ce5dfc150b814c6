"""Winograd's minimal filtering: its matrices, and code that multiplies by them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from timl_jax.kernels._language import Code, Index, Type, Value

# The points by the size of a tile; infinity is one more. They are near those that amplify rounding errors least.
_POINTS = {
    3: (3 / 4, -3 / 4),
    4: (0, 1, -1),
    5: (3 / 8, -3 / 8, 5 / 4, -5 / 4),
    6: (0, 11 / 16, -11 / 16, 3 / 2, -3 / 2),
    7: (5 / 16, -5 / 16, 7 / 8, -7 / 8, 27 / 16, -27 / 16),
    8: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
}
# The error grows with the outputs a side, to 4e-5 of the largest at seven, which is too near the promised 1e-4.
LARGEST_TILE, LONGEST_STEP = max(_POINTS), 6
# Tiles up to this size round about as a plain sum does. Those of 8 round nine times as much.
PRECISE_TILE = 5


class Matrices(NamedTuple):
    """A tile's outputs are `y.T @ ((w @ taps) * (x @ pixels))`."""

    x: np.ndarray
    w: np.ndarray
    y: np.ndarray


@functools.cache
def matrices(step: int, window: int) -> Matrices:
    """Give the matrices for `step` outputs of a filter of `window` taps, from `step + window - 1` products."""
    if step == window == 1:
        return Matrices(*np.ones((3, 1, 1)))
    points = _POINTS[step + window - 1]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    x = np.linalg.inv(evaluation(len(points) + 1)).T
    # A coefficient of one in each row saves a multiplication a pixel, and the weights can bear the factor.
    scale = np.take_along_axis(x, (abs(x) > 1e-9).argmax(1)[:, None], 1)
    return Matrices((x / scale).round(12), evaluation(window) * scale, evaluation(step))


def multiply_by(
    code: Code,
    down: np.ndarray,
    across: np.ndarray,
    read: Callable[[Index, int], Value],
    write: Callable[[int, Index, Value], None],
) -> None:
    """Write `down @ tile @ across.T`, for a tile whose elements are vectors."""
    if down.size == across.size == 1:
        return write(0, 0, read(0, 0))
    half = code.local(Type("float", code.lanes), down.shape[1] * len(across))
    for i in code.range(down.shape[1]):
        for q, value in enumerate(_multiply(across, [read(i, j) for j in range(across.shape[1])])):
            (half + i * (len(across) * code.lanes) + q * code.lanes).store(value)
    for col in code.range(len(across)):
        column = [(half + col * code.lanes + i * len(across) * code.lanes).load() for i in range(down.shape[1])]
        for p, value in enumerate(_multiply(down, column)):
            write(p, col, value)


def _multiply(m: np.ndarray, vectors: Sequence[Value]) -> list[Value]:
    """Multiply by a small matrix. The points p and -p share the terms of their even and their odd powers."""
    if len(m) < m.shape[1]:
        m, vectors = m.copy(), list(vectors)
        for j in _mirrored(m.T):
            vectors[j : j + 2] = vectors[j] + vectors[j + 1], vectors[j] - vectors[j + 1]
            m[:, j], m[:, j + 1] = (m[:, j] + m[:, j + 1]) / 2, (m[:, j] - m[:, j + 1]) / 2
        return [_dot(row, vectors) for row in m]
    shared: dict[int, Value] = {}
    for i in _mirrored(m):
        even, odd = _dot((m[i] + m[i + 1]) / 2, vectors), _dot((m[i] - m[i + 1]) / 2, vectors)
        shared |= {i: even + odd, i + 1: even - odd}
    return [shared[i] if i in shared else _dot(row, vectors) for i, row in enumerate(m)]


def _mirrored(m: np.ndarray) -> range:
    """Give the first of each pair of rows that belong to points p and -p."""
    return range(1 - len(m) % 2, len(m) - 2, 2)


def _dot(row: np.ndarray, vectors: Sequence[Value]) -> Value:
    terms = [(float(factor), vector) for factor, vector in zip(row, vectors, strict=True) if abs(factor) > 1e-9]
    terms.sort(key=lambda term: term[0] != 1)
    return functools.reduce(lambda total, term: total + term[1] * term[0], terms[1:], terms[0][1] * terms[0][0])

"""Seeded inputs, and short records of what a function gives for them, which are compared to rounding."""

import math

import numpy as np
import numpy.typing as npt

from timl_jax._checks import Shape

# Rows of (a projection of some values, their length).
Fingerprint = list[list[float]]

_PERIOD = 8191


def numbers(shape: Shape, seed: int = 0) -> np.ndarray:
    """Give standard normal numbers that are the same under every version of NumPy and JAX."""
    return np.resize(np.random.RandomState(seed).standard_normal(_PERIOD).astype(np.float32), shape)


def fingerprint(*arrays: npt.ArrayLike) -> Fingerprint:
    """Give one row an array. A value that is not finite counts as 1."""
    flat = (np.nan_to_num(np.asarray(array, np.float64).ravel(), nan=1, posinf=1, neginf=1) for array in arrays)
    return [[float(values @ numbers(values.shape, seed=1)), math.sqrt(values @ values)] for values in flat]


def agree(first: Fingerprint | None, second: Fingerprint | None, tolerance: float) -> bool:
    """Tell whether the values behind two fingerprints differ by about `tolerance` of their length at most."""
    if first is None or second is None or len(first) != len(second):
        return first == second
    rows = zip(first, second, strict=True)
    return all(math.dist(one, other) <= tolerance * max(one[1], other[1]) for one, other in rows)

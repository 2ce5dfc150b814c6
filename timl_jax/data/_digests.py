"""Digests by which an image is known again, wherever its file has moved."""

import hashlib
import math

import numpy as np

from timl_jax._checks import ArraySource


def image_digests(images: ArraySource, *, of_files_only: bool = False) -> np.ndarray:
    """Give 64 bits for each image. An 8-bit picture has the same ones as floats, in 0..1, or widened to 16 bits.

    `of_files_only` skips images of floats that no 8-bit file gives, such as standardised ones.
    """
    size = math.prod(images.shape[1:])
    step, digests = max(2**18 // max(size, 1), 1), []
    for start in range(0, len(images), step):
        rows = np.ascontiguousarray(images[start : start + step])
        for row in _as_levels(rows.reshape(len(rows), size)):
            if row.dtype.kind == "u" or not of_files_only:
                digests.append(hashlib.sha256(row.view(np.uint8).data).digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8")


def _as_levels(rows: np.ndarray) -> list[np.ndarray]:
    """Turn each row that holds only 8-bit levels into those levels."""
    found = list(rows)
    if rows.dtype == np.uint8:
        return found
    for factor in [1 / 257] if rows.dtype == np.uint16 else [1, 256, 255]:
        likely = np.flatnonzero(_levels(rows[:, :: max(rows.shape[1] // 16, 1)], factor)[1])
        levels, exact = _levels(rows[likely], factor)
        for place, own in zip(likely[exact], levels[exact].astype(np.uint8), strict=True):
            found[place] = own
    return found


def _levels(rows: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Give the nearest levels to some scaled rows, and whether each row is on them."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = rows.astype(np.float32) * np.float32(factor)
        levels = np.rint(scaled).clip(0, 255)
        # The bound is relative, so that tiny values are not taken for black.
        near = np.abs(scaled - levels) <= 1e-6 * levels
        if rows.dtype.itemsize == 2 and rows.dtype.kind not in "iu":  # half precision has its own nearest values
            near = (levels / np.float32(factor)).astype(rows.dtype) == rows
        return levels, near.all(1)

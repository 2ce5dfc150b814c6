"""The `"dft"` method: a product for each frequency, with the Fourier transforms as matrix products too.

Its cost does not depend on the kernel's size, so it wins for large kernels on small images.
"""

import numpy as np

from timl_jax._windows import Slide
from timl_jax.ops._conv._factored import Factored, over_taps
from timl_jax.ops._conv._linear_maps import STORED, LinearMap, matrix, permute, reshape
from timl_jax.ops._conv._problem import Problem

# Gauss's three real products for a complex one: `Re(x·w·conj(y)) = Σ Re(x·X) · Re(w·W) · Re(y·Y)`.
_X, _W, _Y = np.array([[1 - 1j, 1, -1j], [1, -1 - 1j, 1 - 1j], [1 - 1j, -1j, -1]])[..., None, None]


def by_dft(problem: Problem, batch: int) -> Factored:
    """Factor the convolution as three of `[batch, channels] @ [channels, filters]` for each frequency and group."""
    (rows, cols), groups = problem.windows, problem.groups
    down, across = _period(rows) // 2 + 1, _period(cols)  # real rows need only half of their frequencies

    def transform(
        row_pixels: np.ndarray, col_pixels: np.ndarray, channels: int, parts: np.ndarray, gain: np.ndarray
    ) -> LinearMap:
        """Map NHWC images to (product, image, channel)."""
        row_waves = gain[:, None] * _waves(rows, down, row_pixels)
        col_waves = (parts * _waves(cols, across, col_pixels)).reshape(3 * across, -1)
        size = batch, len(row_pixels), len(col_pixels)
        return (
            (STORED >> STORED.T)
            >> reshape((*size, channels), (*size, groups, channels // groups))
            >> permute(1, 2, 3, 0)
            >> STORED
            >> matrix(np.stack([row_waves.real, row_waves.imag], 1).reshape(2 * down, -1))
            >> reshape((2 * down, len(col_pixels)), (down, 2 * len(col_pixels)))
            >> matrix(np.stack([np.hstack([col_waves.real, -col_waves.imag])] * down))
            >> reshape((down, 3 * across, groups), (down * 3 * across * groups,))
        )

    # Correlating multiplies by the conjugate of the weights' transform.
    taps = np.kron(_waves(rows, down, rows.positions[:, 0]), _waves(cols, across, cols.positions[:, 0])).conj()
    taps = (_W * taps.reshape(down, 1, across, -1)).real.reshape(down * 3 * across, -1)
    # The inverse transform is the adjoint of the forward one, counting twice each frequency whose mirror is left out.
    mirrored = 2 * np.arange(down) % _period(rows) != 0
    inverse_gain = (1 + mirrored) / (_period(rows) * _period(cols))
    return Factored(
        problem,
        encode_x=transform(np.arange(rows.size), np.arange(cols.size), problem.channels, _X, np.ones(down)),
        encode_w=over_taps(problem, taps),
        encode_y=transform(rows.starts + rows.before, cols.starts + cols.before, problem.filters, _Y, inverse_gain),
    )


def _period(slide: Slide) -> int:
    """Return the shortest circle on which no tap in the padding wraps around onto the image."""
    return slide.size + max(slide.before, slide.overhang)


def _waves(slide: Slide, count: int, pixels: np.ndarray) -> np.ndarray:
    return np.exp(-2j * np.pi * np.outer(np.arange(count), pixels) / _period(slide))

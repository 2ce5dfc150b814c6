"""The `"dft"` method: a product for each frequency, with the Fourier transforms as matrix products too.

Its cost does not depend on the kernel's size, so it wins for large kernels on small images.
"""

import numpy as np

from timl_jax.ops.conv.factored import Factored, Linear, matrix, permute, reshape, taps_first
from timl_jax.ops.conv.problem import Problem
from timl_jax.ops.windows import Slide


def frequencies(rows: Slide, cols: Slide) -> tuple[int, int]:
    """Count the frequencies along each axis. Real rows need only half of theirs."""
    return _period(rows) // 2 + 1, _period(cols)


def kernels(problem: Problem) -> Factored:
    """Factor the convolution as `[2 filters, 2 channels] @ [2 channels, batch]` for each frequency and group."""
    rows, cols = problem.windows
    groups, (down, across) = problem.groups, frequencies(rows, cols)
    outer, inner = problem.filters // groups, problem.channels // groups
    products = down * across * groups

    def transform(row_pixels: np.ndarray, col_pixels: np.ndarray, width: int, gain: np.ndarray) -> Linear:
        """Map (channel, row, col) to (product, real and imaginary channel)."""
        row_waves = gain[:, None] * _waves(rows, down, row_pixels)
        real_dft = np.stack([row_waves.real, row_waves.imag], 1).reshape(2 * down, -1)
        complex_dft = _as_real(_waves(cols, across, col_pixels)).reshape(2 * across, -1)
        return (
            permute(1, 2, 0)
            >> matrix(real_dft)
            >> reshape((2 * down, len(col_pixels)), (down, 2 * len(col_pixels)))
            >> matrix(np.broadcast_to(complex_dft, (down, *complex_dft.shape)))
            >> reshape((down, 2 * across, groups * width), (down * across, 2, groups, width))
            >> permute(0, 2, 1, 3)
            >> reshape((down * across, groups, 2, width), (products, 2 * width))
        )

    def weights(transposed: bool) -> Linear:
        """Map the weights to one real matrix a product. Its transpose multiplies by the conjugate."""
        waves = np.kron(_waves(rows, down, rows.positions[:, 0]), _waves(cols, across, cols.positions[:, 0]))
        height, width = (inner, outer) if transposed else (outer, inner)
        return (
            taps_first(problem, transposed)
            >> matrix(_as_real(waves if transposed else waves.conj()).reshape(4 * down * across, -1))
            >> reshape((4 * down * across,), (down * across, 2, 2))
            >> permute(0, 3, 1, 4, 2)
            >> reshape((down * across, groups, 2, height, 2, width), (products, 2 * height, 2 * width))
        )

    # The inverse transform is the adjoint of the forward one, counting twice each frequency whose mirror is left out.
    mirrored = 2 * np.arange(down) % _period(rows) != 0
    inverse_gain = (1 + mirrored) / (_period(rows) * _period(cols))
    return Factored(
        problem,
        encode_x=transform(np.arange(rows.size), np.arange(cols.size), inner, np.ones(down)),
        encode_w=weights(transposed=False),
        encode_w_transposed=weights(transposed=True),
        decode_y=transform(rows.starts + rows.before, cols.starts + cols.before, outer, inverse_gain).T,
    )


def _period(slide: Slide) -> int:
    """Return the shortest circle on which no tap in the padding wraps around onto the image."""
    return slide.size + max(slide.before, slide.overhang)


def _waves(slide: Slide, count: int, pixels: np.ndarray) -> np.ndarray:
    return np.exp(-2j * np.pi * np.outer(np.arange(count), pixels) / _period(slide))


def _as_real(z: np.ndarray) -> np.ndarray:
    """Write each complex number as the 2x2 real matrix that multiplies by it, in new second and third axes."""
    return np.stack([np.stack([z.real, -z.imag], 1), np.stack([z.imag, z.real], 1)], 1)

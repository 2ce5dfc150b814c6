"""Timing of asynchronous work."""

import time
from typing import Self

import jax
import numpy as np

from timl_jax._devices import devices


class Timer:
    """Time a `with` block in microseconds, waiting for the devices at both of its ends.

    JAX returns from a call before the work is done, so a plain clock times only the dispatch.

    >>> with timl.Timer() as timer:
    ...     y = jax.numpy.ones(3) + 1
    >>> timer.microseconds > 0
    True
    """

    microseconds: float = 0.0

    def __enter__(self) -> Self:
        _wait_for_devices()
        self._start = time.perf_counter_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        _wait_for_devices()
        self.microseconds = (time.perf_counter_ns() - self._start) / 1000

    def __repr__(self) -> str:
        return f"Timer({self.microseconds:,.0f} µs)"


def _wait_for_devices() -> None:
    # A device runs its programs in order, so this also waits for those whose results were dropped.
    jax.block_until_ready([-jax.device_put(np.float32(0), each) for each in devices()])

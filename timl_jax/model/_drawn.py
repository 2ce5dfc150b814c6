"""The record of the heads that `with_classes` drew, which `fit` may replace because they hold only noise."""

import dataclasses
import zlib

import numpy as np

from timl_jax import _checks
from timl_jax.layers.internal import Arrays


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Checksums of layers' parameters as they were drawn, so that any later change to them shows.

    All records compare equal, so that they play no part in a model's structure as a pytree.
    """

    checksums: frozenset[int] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, *layers: Arrays) -> Drawn:
        """Record some layers' parameters."""
        return cls(frozenset(_checksum(params) for params in layers if not _checks.is_traced(*params.values())))

    def holds(self, params: Arrays) -> bool:
        """Tell whether a layer's parameters are still as they were drawn."""
        return bool(self.checksums) and _checksum(params) in self.checksums


def _checksum(params: Arrays) -> int:
    return zlib.crc32(b"".join(np.asarray(params[name]).tobytes() for name in sorted(params)))

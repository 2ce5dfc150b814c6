"""Headerless binary arrays: TIML's Fread, Fwrite and ReverseEndian32."""

import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from timl_jax import _checks
from timl_jax._errors import DTypeError
from timl_jax._files import PathLike, reading, replacing
from timl_jax.data._dataset import as_array
from timl_jax.data._streams import MAX_BYTES, read_exactly


def read_array(source: PathLike | BinaryIO, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Read an array from the start of a file, or from an open file's position. A short read is an error.

    A dtype such as `">i4"` gives the file's byte order; the result is in the machine's.

    >>> count = timl.data.write_array("values.bin", np.array([1, 2], ">i4"))
    >>> timl.data.read_array("values.bin", count, ">i4")
    array([1, 2], dtype=int32)
    """
    sizes = [_checks.integer("shape", size, 0) for size in (shape if isinstance(shape, Sequence) else [shape])]
    dtype = as_array("dtype", np.empty(0, dtype)).dtype
    if isinstance(source, str | os.PathLike):
        with reading(source, "an array") as path, path.open("rb") as file:
            array = read_exactly(file, sizes, dtype, path.stat().st_size, source)
    else:
        array = read_exactly(source, sizes, dtype, MAX_BYTES, getattr(source, "name", "the stream"))
    return array.astype(dtype.newbyteorder("="), copy=False)


def write_array(target: PathLike | BinaryIO, array: ArrayLike) -> int:
    """Write an array's bytes in row-major order, and return its number of elements. A path is replaced whole.

    >>> timl.data.write_array("values.bin", np.zeros((2, 3), np.float32))
    6
    """
    values = np.ascontiguousarray(as_array("array", array)).reshape(-1)
    if isinstance(target, str | os.PathLike):
        with replacing(target) as temporary:
            temporary.write_bytes(values.view(np.uint8).data)
    else:
        target.write(values.view(np.uint8).data)
    return values.size


def swap_bytes(x: Any) -> Any:
    """Reverse the bytes of each element. A Python integer counts as uint32. JAX arrays work under `jit`.

    >>> hex(timl.data.swap_bytes(0x01020304))
    '0x4030201'
    """
    if isinstance(x, jax.Array):
        return x.byteswap()
    if isinstance(x, int):
        _checks.indices("x", x, 0, 2**32)
        return int(np.uint32(x).byteswap())
    if not isinstance(x, np.ndarray | np.generic):
        raise DTypeError(f"swap_bytes needs an array, whose dtype gives the width; got {type(x).__name__}")
    return x.byteswap()

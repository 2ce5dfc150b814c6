"""Decoded images on the disk, for sets larger than memory."""

import contextlib
import hashlib
import math
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from timl_jax._checks import Shape
from timl_jax._errors import FileError
from timl_jax._files import PathLike, as_path, reading, replacing

_DAY = 24 * 3600

Allocate = Callable[[Shape, np.dtype], np.ndarray]


def cached(
    cache: PathLike, request: object, paths: Sequence[Path], decode: Callable[[Allocate], np.ndarray]
) -> np.ndarray:
    """Map the array kept for `request`. If any of `paths` has changed, `decode` them into a new one first."""
    folder, prefix = as_path(cache), f"timl-{_digest(request)}"
    with reading(cache, "a cache folder"):
        folder.mkdir(parents=True, exist_ok=True)
        # What a killed process left. A newer one may be another process's, at work.
        for leftover in folder.glob(f".{prefix}-*.partial"):
            if time.time() - leftover.stat().st_mtime > _DAY:
                shutil.rmtree(leftover, ignore_errors=True)
    file = folder / f"{prefix}-{_digest([_version(path) for path in paths])}.npy"
    with contextlib.suppress(FileNotFoundError, ValueError, EOFError):  # absent or cut short: make it again
        return np.load(file, mmap_mode="r")
    for stale in folder.glob(f"{prefix}-*.npy"):
        stale.unlink(missing_ok=True)
    with replacing(file) as temporary:

        def allocate(shape: Shape, dtype: np.dtype) -> np.ndarray:
            # Writing to a mapped file on a full disk kills the process, with no error to catch.
            if (needed := math.prod(shape) * dtype.itemsize) > shutil.disk_usage(folder).free:
                raise FileError(f"the cache needs {needed / 2**30:.1f} GiB, more than is free in {folder}")
            return np.lib.format.open_memmap(temporary, "w+", dtype, shape)

        cast(np.memmap, decode(allocate)).flush()
    return np.load(file, mmap_mode="r")


def _version(path: Path) -> tuple[str, int, int, int] | None:
    try:
        status = path.stat()
    except OSError:  # decoding names it, with any others
        return None
    return "/".join(path.parts[-2:]), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()

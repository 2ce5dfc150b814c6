"""What the binary readers share: gzip, and reads that are checked before they allocate."""

import contextlib
import gzip
import io
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timl_jax._errors import FormatError
from timl_jax._files import PathLike, reading

MAX_BYTES = 2**35
_DEFLATE_RATIO = 1032  # no gzip stream expands more


@contextlib.contextmanager
def unzipped(path: PathLike, what: str, *corruption: type[BaseException]) -> Iterator[tuple[io.BufferedIOBase, int]]:
    """Open a file that may be gzipped, whatever its name. Gives the stream and the most bytes it can hold."""
    with reading(path, what, EOFError, zlib.error, *corruption) as resolved, resolved.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if file.peek(2)[:2] == b"\x1f\x8b":
            with gzip.open(file) as stream:
                yield stream, size * _DEFLATE_RATIO
        else:
            yield file, size


def read_exactly(stream: Any, shape: Sequence[int], dtype: np.dtype, available: int, name: object) -> np.ndarray:
    """Read a whole array from a stream that holds at most `available` bytes."""
    wanted = math.prod(shape) * dtype.itemsize
    if wanted > available:
        raise FormatError(f"{name} is truncated or corrupt: it is too short for {dtype.name} {tuple(shape)}")
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MAX_BYTES:
        raise FormatError(f"{name} claims {dtype.name} {tuple(shape)}, past the limit of {MAX_BYTES >> 30} GiB")
    # Pages of an empty array take no memory until they are filled.
    raw, filled = np.empty(wanted, np.uint8), 0
    while filled < wanted and (count := stream.readinto(raw[filled : filled + 2**20])):
        filled += count
    if filled < wanted:
        raise FormatError(f"{name} is truncated: it holds {filled:,} of {wanted:,} bytes of data")
    return raw.view(dtype).reshape(shape)


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or one that an operating system leaves behind."""
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"))


def folders_in(folder: Path) -> list[Path]:
    """List the folders in one, sorted and without litter."""
    with reading(folder, "a folder"), os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name))


def files_under(folder: Path, depth: int) -> list[Path]:
    """List the files at most `depth` folders below `folder`, sorted and without litter."""
    files = []
    with reading(folder, "a folder"), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if is_litter(entry.name):
                continue
            if not entry.is_dir():
                files.append(folder / entry.name)
            elif depth and not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
                files += files_under(folder / entry.name, depth - 1)
    return files

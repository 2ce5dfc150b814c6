"""Many image files as one array, in memory or in a cache."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair, Shape
from timl_jax._display import progress_bar
from timl_jax._errors import ArgumentError, FileError, FormatError, cure
from timl_jax._files import PathLike
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._framing import Framing
from timl_jax.data._image_cache import Allocate, cached
from timl_jax.data._images import Depth, check_channels, describe_image, read_image, refuse_unreadable
from timl_jax.data._streams import MAX_BYTES

_LARGEST_KEPT, _LARGEST_CHOSEN = 1024, 224


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The options of `read_image_folder` that say how files become arrays, for the data set at `source`."""

    source: Path
    size: IntOrPair | Framing | None
    channels: int | None
    depth: Depth
    cache: PathLike | None
    progress: bool

    def __post_init__(self) -> None:
        check_channels(self.channels)
        _checks.choice("depth", self.depth, (None, 8, 16))

    def images(self, paths: Sequence[Path]) -> np.ndarray:
        """Decode files to NCHW."""
        framing = None if self.size is None else Framing.of(self.size)
        decode = functools.partial(_decode, paths, framing, self.channels, self.depth, self.progress)
        return self.kept((framing, self.channels, self.depth), paths, decode)

    def kept(
        self, request: tuple[Hashable, ...], paths: Sequence[Path], decode: Callable[[Allocate], np.ndarray]
    ) -> np.ndarray:
        """Give what `decode` makes of some files, from the cache if there is one."""
        if self.cache is None:
            return decode(functools.partial(_allocate, self.source))
        return cached(self.cache, (self.source.resolve(), *request), paths, decode)


def in_splits(
    sizes: dict[str, int], images: np.ndarray, labels: np.ndarray, paths: Sequence[Path], **fields: Any
) -> Splits:
    """Cut the examples, in order, into splits of these sizes."""
    datasets, start = {}, 0
    for split, size in sizes.items():
        rows = slice(start, start := start + size)
        datasets[split] = Dataset(images[rows], labels[rows], paths=paths[rows], **fields)
    return Splits(**datasets)


class _OtherDepthError(Exception):
    """A file's values do not have the dtype that was made ready."""


def _decode(
    paths: Sequence[Path],
    framing: Framing | None,
    channels: int | None,
    depth: Depth,
    progress: bool,
    allocate: Allocate,
) -> np.ndarray:
    shape = (len(paths), *_image_shape(paths, framing.size if framing else None, channels))
    framing = framing or Framing.of(shape[2:])
    if depth is None:
        # Most folders have one depth, and reading every header first would slow them all.
        _, (_, dtype) = next(_headers(paths))
        with contextlib.suppress(_OtherDepthError):
            return _read_into(allocate(shape, dtype), paths, framing, None, progress)
        examples = {dtype.kind: path for path, (_, dtype) in _headers(paths)}
        if len(examples) > 1:
            raise FormatError(f"{examples['f']} has floats and {examples['u']} has pixels, which share no range")
    return _read_into(allocate(shape, np.dtype(f"uint{depth or 16}")), paths, framing, depth or 16, progress)


def _headers(paths: Sequence[Path]) -> Iterator[tuple[Path, tuple[Shape, np.dtype]]]:
    """Describe the files that can be read. Decoding names the others, unless there are no more."""
    failures = {}
    for path in paths:
        try:
            yield path, describe_image(path)
        except FileError as error:
            failures[path] = error
    if len(failures) == len(paths):
        refuse_unreadable(failures)


def _image_shape(paths: Sequence[Path], size: Pair | None, channels: int | None) -> Shape:
    shapes = (shape for _, (shape, _) in _headers(paths))
    if size is not None:
        return (channels or (3 if any(shape[0] == 3 for shape in shapes) else 1), *size)
    found = np.array(list(shapes))
    channels, sizes = channels or int(found[:, 0].max()), found[:, 1:]
    if (sizes == sizes[0]).all() and sizes.max() <= _LARGEST_KEPT:
        return (channels, *sizes[0].tolist())
    side = min(int(np.median(sizes.min(1))), _LARGEST_CHOSEN)
    return channels, side, side


def _read_into(images: np.ndarray, paths: Sequence[Path], framing: Framing, depth: Depth, progress: bool) -> np.ndarray:
    """Fill an NCHW array from files."""

    def read(row: int) -> None:
        image = read_image(paths[row], size=framing, channels=images.shape[1], depth=depth)
        if image.dtype != images.dtype:
            raise _OtherDepthError
        images[row] = image

    on_every_core(read, len(paths), progress)
    return images


def on_every_core(read: Callable[[int], None], total: int, progress: bool) -> None:
    """Read each row, and then name all the files that failed. Pillow lets go of the interpreter while it decodes."""
    failures = {}

    def read_some(rows: range) -> int:
        for row in rows:
            try:
                read(row)
            except FileError as error:
                failures[row] = error.with_traceback(None)
        return len(rows)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32))
    try:
        with progress_bar(progress, total=total, desc="reading", unit="image", delay=1) as bar:
            for count in pool.map(read_some, (range(total)[start : start + 8] for start in range(0, total, 8))):
                bar.update(count)
    finally:
        pool.shutdown(cancel_futures=True)
    refuse_unreadable(dict(sorted(failures.items())))


def _allocate(root: Path, shape: Shape, dtype: np.dtype) -> np.ndarray:
    needed = math.prod(shape) * dtype.itemsize
    if needed <= MAX_BYTES:
        with contextlib.suppress(MemoryError):
            return np.empty(shape, dtype)
    advice = cure("a smaller size=, or a cache= folder", "a smaller --size, or a --cache folder")
    raise ArgumentError(f"{root} decodes to {needed / 2**30:,.0f} GiB; give {advice}")

"""Reading trees of class folders."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair, Shape
from timl_jax._display import progress_bar
from timl_jax._errors import ArgumentError, FileError, FormatError, cure
from timl_jax._files import PathLike, as_path
from timl_jax.data import _tree
from timl_jax.data._cache import Allocate, cached
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._framing import Framing
from timl_jax.data._images import Depth, check_channels, describe_image, read_image, refuse_unreadable
from timl_jax.data._streams import MAX_BYTES

_LARGEST_KEPT, _LARGEST_CHOSEN = 1024, 224


def read_image_folder(
    folder: PathLike,
    *,
    size: IntOrPair | Framing | None = None,
    channels: int | None = None,
    depth: Depth = None,
    classes: _tree.Level | None = None,
    cache: PathLike | None = None,
    progress: bool = True,
) -> Splits:
    """Read `folder/class/image`, or such a tree under each of `train`, `val` and `test`.

    The classes are those of the training split. A line on stderr names each folder that is left out.

    Args:
        size: as for `read_image`. By default the size that all images share, up to 1024 a side; otherwise a
            square of their median shorter side, up to 224.
        channels: 1 or 3. By default 1 only if every image is grey.
        depth: as for `read_image`. By default 16 bits if any image has them.
        classes: for `folder/a/b/image`, whether the class is the "outer" folder `a`, the "inner" one `b`, or "both",
            `a/b`. It is needed where a folder holds several others.
        cache: a folder in which to keep the decoded images. They are then memory-mapped, and decoded again
            only when a file changes.
        progress: whether to show a bar if reading takes over a second.
    """
    check_channels(channels)
    _checks.choice("depth", depth, (None, 8, 16))
    _checks.choice("classes", classes, (None, "outer", "inner", "both"))
    root, framing = as_path(folder), None if size is None else Framing.of(size)
    class_names, splits = _tree.find(root, classes)
    paths = [path for entries in splits.values() for _, path in entries]
    decode = functools.partial(_decode, paths, framing, channels, depth, progress)
    if cache is None:
        images = decode(functools.partial(_allocate, root))
    else:
        images = cached(cache, (root.resolve(), framing, channels, depth), paths, decode)
    numbers, datasets, start = {name: number for number, name in enumerate(class_names)}, {}, 0
    for split, entries in splits.items():
        labels = np.array([numbers[name] for name, _ in entries], np.int32)
        datasets[split] = Dataset(images[start : start + len(labels)], labels, class_names)
        start += len(labels)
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
    """Fill an NCHW array from files, on every core. Pillow lets go of the interpreter while it decodes."""
    failures = {}

    def read(rows: range) -> int:
        for row in rows:
            try:
                image = read_image(paths[row], size=framing, channels=images.shape[1], depth=depth)
            except FileError as error:
                failures[row] = error.with_traceback(None)
                continue
            if image.dtype != images.dtype:
                raise _OtherDepthError
            images[row] = image
        return len(rows)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32))
    try:
        with progress_bar(progress, total=len(paths), desc="reading", unit="image", delay=1) as bar:
            for count in pool.map(read, (range(len(paths))[start : start + 8] for start in range(0, len(paths), 8))):
                bar.update(count)
    finally:
        pool.shutdown(cancel_futures=True)
    refuse_unreadable(dict(sorted(failures.items())))
    return images


def _allocate(root: Path, shape: Shape, dtype: np.dtype) -> np.ndarray:
    needed = math.prod(shape) * dtype.itemsize
    if needed <= MAX_BYTES:
        with contextlib.suppress(MemoryError):
            return np.empty(shape, dtype)
    advice = cure("a smaller size=, or a cache= folder", "a smaller --size, or a --cache folder")
    raise ArgumentError(f"{root} decodes to {needed / 2**30:,.0f} GiB; give {advice}")

"""Trees of class folders."""

import contextlib
import unicodedata
from pathlib import Path

import numpy as np

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Shape
from timl_jax._errors import ArgumentError, FormatError, MissingFileError
from timl_jax._files import PathLike, as_path
from timl_jax.data._cache import cached
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._images import describe_image, list_images, read_into
from timl_jax.data._streams import MAX_BYTES

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_LARGEST_KEPT, _LARGEST_CHOSEN = 1024, 224


def read_image_folder(
    folder: PathLike,
    *,
    size: IntOrPair | None = None,
    channels: int | None = None,
    cache: PathLike | None = None,
    progress: bool = True,
) -> Splits:
    """Read `folder/class/image`, or such a tree under each of `train`, `val` and `test`.

    Args:
        size: as for `read_image`. By default the size that all images share, up to 1024 a side; otherwise a
            square of their median shorter side, up to 224.
        channels: 1 or 3. By default 1 only if every image is grey.
        cache: a folder in which to keep the decoded images. They are then memory-mapped, and decoded again
            only when a file changes.
        progress: whether to show a bar if reading takes over a second.
    """
    _checks.choice("channels", channels, (None, 1, 3))
    root, size = as_path(folder), None if size is None else _checks.pair("size", size)
    splits = _find(root)
    class_names = sorted({name for entries in splits.values() for name, _ in entries})
    paths = [path for entries in splits.values() for _, path in entries]

    def shape() -> Shape:
        return (len(paths), *_image_shape(paths, size, channels))

    if cache is None:
        images = read_into(_allocate(root, shape()), paths, progress)
    else:
        images = cached(
            cache, (root.resolve(), size, channels), paths, shape, lambda out: read_into(out, paths, progress)
        )
    numbers, datasets, start = {name: number for number, name in enumerate(class_names)}, {}, 0
    for split, entries in splits.items():
        labels = np.array([numbers[name] for name, _ in entries], np.int32)
        datasets[split] = Dataset(images[start : start + len(labels)], labels, class_names)
        start += len(labels)
    return Splits(**datasets)


def _find(root: Path) -> dict[str, list[tuple[str, Path]]]:
    """List (class, file) for each split."""
    depth = len(root.parts)
    # macOS stores accents decomposed, and other systems composed.
    files = sorted(
        (tuple(unicodedata.normalize("NFC", part) for part in path.parts[depth:]), path)
        for path in list_images(root, recursive=True)
    )
    if not files:
        raise MissingFileError(f"{root} holds no data set: no class folders of images, no IDX and no CIFAR files")
    files = [(parts, path) for parts, path in files if len(parts) > 1]
    if not files:
        raise FormatError(f"{root} has images but no class folders; put each class in a folder of its own")
    # Unpacking an archive often leaves one folder around everything.
    while len({parts[0] for parts, _ in files}) == 1 and min(len(parts) for parts, _ in files) > 2:
        if files[0][0][0].lower() in _SPLITS:
            break
        files = [(parts[1:], path) for parts, path in files]
    split_files = [(parts, path) for parts, path in files if parts[0].lower() in _SPLITS and len(parts) > 2]
    if not split_files:
        if len(tops := {parts[0].lower() for parts, _ in files}) > 1 and tops <= set(_SPLITS):
            raise FormatError(f"the splits in {root} have no class folders; put each class in a folder of its own")
        return {"train": [(parts[0], path) for parts, path in files]}
    splits: dict[str, list[tuple[str, Path]]] = {}
    folders: dict[str, str] = {}
    for parts, path in split_files:
        split = _SPLITS[parts[0].lower()]
        if folders.setdefault(split, parts[0]) != parts[0]:
            raise FormatError(f"{root} has both {folders[split]} and {parts[0]}; keep one")
        splits.setdefault(split, []).append((parts[1], path))
    return splits


def _image_shape(paths: list[Path], size: _checks.Pair | None, channels: int | None) -> Shape:
    if size is not None:
        return (channels or (3 if any(describe_image(path)[0] == 3 for path in paths) else 1), *size)
    found_channels, sizes = zip(*map(describe_image, paths), strict=True)
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
        return (channels or max(found_channels), *sizes[0])
    side = min(int(np.median(np.min(sizes, 1))), _LARGEST_CHOSEN)
    return channels or max(found_channels), side, side


def _allocate(root: Path, shape: Shape) -> np.ndarray:
    needed = np.prod(shape, dtype=float)
    if needed <= MAX_BYTES:
        with contextlib.suppress(MemoryError):
            return np.empty(shape, np.uint8)
    raise ArgumentError(f"{root} decodes to {needed / 2**30:.0f} GiB; give a smaller size, or a cache folder")

"""Trees of class folders."""

import contextlib
import itertools
import re
import unicodedata
from pathlib import Path

import numpy as np

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Shape
from timl_jax._display import listing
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
    files = _unwrapped([(parts, path) for parts, path in files if len(parts) > 1])
    if not files:
        raise FormatError(f"{root} has images but no class folders; put each class in a folder of its own")
    tops = {top: list(group) for top, group in itertools.groupby(files, lambda file: file[0][0])}
    nested = {top: [(parts[1:], path) for parts, path in tops[top] if len(parts) > 2] for top in tops if _split(top)}
    nested = {top: _unwrapped(group) for top, group in nested.items() if group}
    only_splits = all(map(_split, tops))
    if only_splits and not nested and len(tops) > 1:
        raise FormatError(f"the splits in {root} have no class folders; put each class in a folder of its own")
    # One folder called "train" among others that hold images is a class, like "bus".
    among_classes = any(len(parts) == 2 for top in tops if not _split(top) for parts, _ in tops[top])
    if not nested or (len(nested) == 1 and among_classes):
        return {"train": [(parts[0], path) for parts, path in files]}
    if (len(nested) == 1 and not only_splits) or len(set(map(_split, nested))) < len(nested):
        raise FormatError(f"cannot tell the splits of {root} from {listing(list(tops))}; name them train, val and test")
    return {_split(top): [(parts[0], path) for parts, path in group] for top, group in nested.items()}


def _split(folder: str) -> str:
    """Name the split that a folder such as "Train", "seg_test" or "val2017" holds, or give ""."""
    return next((_SPLITS[word] for word in re.findall("[a-z]+", folder.lower()) if word in _SPLITS), "")


def _unwrapped(files: list[tuple[tuple[str, ...], Path]]) -> list[tuple[tuple[str, ...], Path]]:
    """Step into the one folder that unpacking an archive leaves around everything."""
    while len({parts[0] for parts, _ in files}) == 1 and min(len(parts) for parts, _ in files) > 2:
        if files[0][0][0].lower() in _SPLITS:
            break
        files = [(parts[1:], path) for parts, path in files]
    return files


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

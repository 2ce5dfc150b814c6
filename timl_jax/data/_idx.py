"""IDX files, and folders of them such as MNIST."""

import re
import string
from pathlib import Path

import numpy as np

from timl_jax._display import listing
from timl_jax._errors import FormatError, MissingFileError
from timl_jax._files import PathLike, as_path
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._streams import files_under, read_exactly, unzipped

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r".*[-._](idx\d?(-\w+)?|ubyte)(\.gz)?", re.IGNORECASE)
_SPLITS = {"train": "train", "valid": "validation", "t10k": "test", "test": "test"}
MAX_CLASSES = 2**20

_MERGED = string.digits + string.ascii_uppercase + "abdefghnqrt"  # the small letters that look unlike their capitals
_EMNIST = {
    "balanced": _MERGED,
    "bymerge": _MERGED,
    "byclass": string.digits + string.ascii_uppercase + string.ascii_lowercase,
    "letters": string.ascii_lowercase,
    "digits": string.digits,
    "mnist": string.digits,
}


def read_idx(path: PathLike) -> np.ndarray:
    """Read an IDX file of any element type and rank, gzipped or not.

    >>> timl.data.read_idx("mnist/t10k-images-idx3-ubyte").shape[1:]
    (28, 28)
    """
    with unzipped(path, "an IDX file") as (stream, available):
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] > 32:
            raise FormatError(f"{path} is not an IDX file: it starts with {magic!r}")
        shape = read_exactly(stream, [magic[3]], np.dtype(">u4"), available, path).tolist()
        array = read_exactly(stream, shape, np.dtype(_DTYPES[magic[2]]), available, path)
        if stream.read(1):  # reading to the end also verifies gzip's checksum
            raise FormatError(f"{path} is corrupt: it holds more than the {tuple(shape)} values that it claims")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def idx_files(folder: Path) -> list[Path]:
    """List the IDX files in a folder, or just below it as torchvision and Kaggle leave them."""
    return [path for path in files_under(folder, 2) if _NAME.fullmatch(path.name)]


def read_mnist(folder: PathLike) -> Splits:
    """Read a folder of IDX image and label files: MNIST, Fashion-MNIST and their like.

    Label files have "label" in their names, and "train", "valid", "test" or "t10k" gives the split.
    EMNIST and QMNIST are known by their files' names, and come out upright with classes that count from 0.

    >>> timl.data.read_mnist("mnist").test.image_shape
    (1, 28, 28)
    """
    root = as_path(folder)
    # A file is often there twice: zipped and unzipped, or under both spellings.
    copies: dict[tuple[str, str], Path] = {}
    for path in idx_files(root):
        name = path.name.lower().removesuffix(".gz").replace(".", "-")
        copies.setdefault((str(path.parent.parent if path.parent.name == path.name else path.parent), name), path)
    files = list(copies.values())
    if not files:
        raise MissingFileError(f"{folder} holds no IDX files, such as train-images-idx3-ubyte.gz")
    splits: dict[str, list[Path]] = {}
    for path in files:
        splits.setdefault(next((_SPLITS[word] for word in _SPLITS if word in path.name.lower()), ""), []).append(path)
    if "" in splits:
        splits = {"train": files}
    return Splits(**{split: _read_pair(root, paths) for split, paths in splits.items()})


def _read_pair(folder: Path, paths: list[Path]) -> Dataset:
    label_paths = [path for path in paths if re.search("label|idx1", path.name.lower())]
    image_paths = [path for path in paths if path not in label_paths]
    names = listing([str(path.relative_to(folder)) for path in paths])
    if not label_paths or not image_paths:
        raise MissingFileError(f"{folder} has {names}, but no {'images' if label_paths else 'labels'} file to match")
    if len(paths) > 2:
        raise FormatError(f"{folder} holds more than one data set ({names}); keep each in a folder of its own")
    images, labels = read_idx(image_paths[0]), read_idx(label_paths[0])
    if images.ndim not in (3, 4) or images.size == 0:
        raise FormatError(f"{image_paths[0]} holds an array {images.shape}, not images")
    if labels.shape[:1] != images.shape[:1]:
        raise FormatError(f"{image_paths[0]} has {len(images)} images, but {label_paths[0]} has labels {labels.shape}")
    if images.ndim == 4 and images.shape[3] <= 4 < images.shape[1]:
        images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    if re.search("qmnist|xnist", label_paths[0].name.lower()) and labels.shape[1:] == (8,):
        labels = labels[:, 0]  # the other columns tell who wrote the digit
    if labels.ndim == 1 and labels.dtype.kind in "iu":
        if labels.min() < 0 or labels.max() >= MAX_CLASSES:
            raise FormatError(f"{label_paths[0]} has labels from {labels.min()} to {labels.max()}, out of range")
        labels = labels.astype(np.int32)
    if re.search("(?<![a-z])emnist", image_paths[0].name.lower()):
        return _emnist(image_paths[0], images, labels)
    return Dataset(images, labels)


def _emnist(path: Path, images: np.ndarray, labels: np.ndarray) -> Dataset:
    """EMNIST stores each image column by column, and counts its letters from 1."""
    part = next((word for word in re.findall("[a-z]+", path.name.lower()) if word in _EMNIST), None)
    if part is None:
        raise FormatError(f"{path} does not name its part of EMNIST ({', '.join(_EMNIST)}); keep the published name")
    first, names = int(part == "letters"), list(_EMNIST[part])
    if labels.min() < first or labels.max() >= first + len(names):
        raise FormatError(
            f"the labels of {path} run from {labels.min()} to {labels.max()}, but those of EMNIST {part} run from "
            f"{first} to {first + len(names) - 1}; if the files were converted, take 'emnist' out of their names"
        )
    return Dataset(np.ascontiguousarray(images.swapaxes(-1, -2)), labels - first, names)

"""CIFAR-10 and CIFAR-100: the binary and the Python release, unpacked or archived."""

import pickle
import struct
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import numpy as np

from timl_jax import _checks
from timl_jax._errors import FormatError, MissingFileError
from timl_jax._files import PathLike, as_path, reading
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._pickles import load_dict
from timl_jax.data._streams import files_under, unzipped

LabelSet = Literal["fine", "coarse"]

_PIXELS = 3 * 32 * 32
MAX_CIFAR_BYTES = 2**30
_CORRUPTION = (
    pickle.PickleError,
    struct.error,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    SyntaxError,
)


class _Release(NamedTuple):
    """The file names of one data set, without `.bin`, and where its labels are."""

    train: tuple[str, ...]
    test: str
    classes: int
    label_bytes: int
    label_byte: int
    label_key: str
    names_text: str
    names_pickle: str


_CIFAR10 = _Release(
    tuple(f"data_batch_{n}" for n in range(1, 6)), "test_batch", 10, 1, 0, "label", "batches.meta.txt", "batches.meta"
)
_CIFAR100 = {
    "fine": _Release(("train",), "test", 100, 2, 1, "fine_label", "fine_label_names.txt", "meta"),
    "coarse": _Release(("train",), "test", 20, 2, 0, "coarse_label", "coarse_label_names.txt", "meta"),
}
_BATCHES = {*_CIFAR10.train, _CIFAR10.test, "train", "test"}
_NAMES = {name for each in (_CIFAR10, *_CIFAR100.values()) for name in (each.names_text, each.names_pickle)}


def read_cifar10(path: PathLike) -> Splits:
    """Read CIFAR-10 from the folder or the archive of either release. Pickles cannot run code here.

    >>> timl.data.read_cifar10("cifar-10-batches-bin").test.image_shape
    (3, 32, 32)
    """
    return _read(path, dict(_members(path)), _CIFAR10)


def read_cifar100(path: PathLike, *, labels: LabelSet = "fine") -> Splits:
    """Read CIFAR-100 like `read_cifar10`, with its 100 fine classes or its 20 coarse ones.

    >>> timl.data.read_cifar100("cifar-100-binary", labels="coarse").test.image_shape
    (3, 32, 32)
    """
    _checks.choice("labels", labels, _CIFAR100)
    return _read(path, dict(_members(path)), _CIFAR100[labels])


def read_either(path: PathLike) -> Splits:
    """Read whichever of the two data sets is at `path`."""
    members = dict(_members(path))
    return _read(path, members, _CIFAR10 if any("batch" in name for name in members) else _CIFAR100["fine"])


def cifar_files(folder: Path) -> list[Path]:
    """List the batch files in a folder or just below it."""
    return [path for path in files_under(folder, 1) if path.name.removesuffix(".bin") in _BATCHES]


def _members(source: PathLike) -> Iterator[tuple[str, bytes]]:
    """Read the batches and the class lists of a folder or an archive."""

    def wanted(name: str, size: int) -> bool:
        known = name.removesuffix(".bin") in _BATCHES or name in _NAMES
        if known and size > MAX_CIFAR_BYTES:
            raise FormatError(f"{name} in {source} has {size:,} bytes, past the limit of 1 GiB for a CIFAR file")
        return known

    if as_path(source).is_dir():
        folders = {path.parent for path in cifar_files(as_path(source))}
        if len(folders) > 1:
            raise FormatError(f"{source} holds several CIFAR folders; name one of {sorted(map(str, folders))}")
        for path in files_under(folders.pop(), 0) if folders else []:
            with reading(path, "a CIFAR file"):
                if wanted(path.name, path.stat().st_size):
                    yield path.name, path.read_bytes()
        return
    with unzipped(source, "a CIFAR archive", tarfile.TarError, ValueError) as (stream, available):
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if member.size > available:
                    raise FormatError(f"{source} is truncated or corrupt: it is too short for {name}")
                if member.isfile() and wanted(name, member.size) and (file := archive.extractfile(member)):
                    yield name, file.read()
        while stream.read(2**20):  # gzip's checksum is at the very end
            pass


def _read(source: PathLike, members: dict[str, bytes], release: _Release) -> Splits:
    suffix = ".bin" if any(name.endswith(".bin") for name in members) else ""
    names = _class_names(source, members, release)

    def read(stems: tuple[str, ...]) -> Dataset | None:
        files = [stem + suffix for stem in stems]
        missing = [name for name in files if name not in members]
        if missing == files:
            return None
        if missing:
            raise MissingFileError(f"{source} lacks {', '.join(missing)}")
        images, labels = zip(
            *(_batch(f"{name} in {source}", members.pop(name), suffix, release) for name in files), strict=True
        )
        counts = [len(each) for each in labels]
        if min(counts) < max(counts):
            raise FormatError(
                f"{files[np.argmin(counts)]} in {source} is truncated: {min(counts)} images, not {max(counts)}"
            )
        return Dataset(np.concatenate(images).reshape(-1, 3, 32, 32), np.concatenate(labels).astype(np.int32), names)

    splits = Splits(read(release.train), None, read((release.test,)))
    if splits.train is None and splits.test is None:
        raise MissingFileError(f"{source} holds no CIFAR files such as {release.train[0]}.bin or {release.train[0]}")
    return splits


def _batch(name: str, data: bytes, suffix: str, release: _Release) -> tuple[np.ndarray, np.ndarray]:
    if suffix:
        record = release.label_bytes + _PIXELS
        if not data or len(data) % record:
            raise FormatError(f"{name} is truncated: its {len(data):,} bytes are not whole records of {record}")
        records = np.frombuffer(data, np.uint8).reshape(-1, record)
        images, labels = records[:, release.label_bytes :], records[:, release.label_byte]
    else:
        with reading(name, "a CIFAR pickle", *_CORRUPTION):
            entries = load_dict(data)
            images, labels = entries["data"], np.fromiter(entries[f"{release.label_key}s"], np.int64)
            if images.dtype != np.uint8 or images.shape != (len(labels), _PIXELS) or not len(labels):
                raise FormatError(f"{name} has {len(labels)} labels, but {images.dtype} images {images.shape}")
    if labels.min() < 0 or labels.max() >= release.classes:
        raise FormatError(f"{name} has labels from {labels.min()} to {labels.max()}, for {release.classes} classes")
    return images, labels


def _class_names(source: PathLike, members: dict[str, bytes], release: _Release) -> list[str] | None:
    file = release.names_text if release.names_text in members else release.names_pickle
    if file not in members:
        return None
    with reading(f"{file} in {source}", "a list of classes", *_CORRUPTION):
        if file == release.names_text:
            names = members[file].decode("utf-8-sig").split()
        else:
            names = load_dict(members[file])[f"{release.label_key}_names"]
            names = [name if isinstance(name, str) else name.decode() for name in names]
    if not len(names) == len(set(names)) == release.classes:
        raise FormatError(f"{file} in {source} names {len(set(names))} classes, not {release.classes}")
    return names

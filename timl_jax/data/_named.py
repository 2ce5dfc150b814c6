"""Data sets by name: one that scikit-learn bundles, and four that are downloaded once."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from timl_jax._errors import FileError
from timl_jax._extras import require
from timl_jax._files import as_path
from timl_jax.data._cifar import read_either
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._idx import read_mnist

_DIGITS = tuple("0123456789")


@dataclasses.dataclass(frozen=True)
class Download:
    """Where a data set's files are, and their MD5 sums as torchvision lists them."""

    url: str
    files: Mapping[str, str]
    class_names: Sequence[str] | None = None


def _idx(*sums: str) -> dict[str, str]:
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return dict(zip(names, sums, strict=True))


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        _DIGITS,
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}
    ),
}
DATASET_NAMES = ("digits", *DOWNLOADS)


def load_named(name: str, progress: bool) -> Splits:
    """Load one of `DATASET_NAMES`."""
    if name == "digits":
        digits = require("sklearn.datasets", "demo").load_digits()
        pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
        train, test = Dataset(pixels, digits.target.astype(np.int32), _DIGITS).split()
        return Splits(train, None, test)
    paths, class_names = _fetch(name, progress), DOWNLOADS[name].class_names
    if class_names is None:
        return read_either(paths[0])
    splits = read_mnist(paths[0].parent)
    return Splits(*(split and dataclasses.replace(split, class_names=class_names) for split in splits))


def _fetch(name: str, progress: bool) -> list[Path]:
    import pooch  # slow to import, and needed only here

    download = DOWNLOADS[name]
    folder = as_path(os.environ.get("TIML_DATA_DIR") or pooch.os_cache("timl-jax")) / name
    store = pooch.create(folder, download.url, registry={file: f"md5:{md5}" for file, md5 in download.files.items()})
    try:
        return [Path(store.fetch(file, progressbar=progress)) for file in download.files]
    except (OSError, ValueError) as error:
        cause = "a checksum did not match" if "hash" in str(error) else type(error).__name__
        raise FileError(
            f"cannot download {name} ({cause}); get {', '.join(download.files)} from {download.url} "
            f"and put them in {folder}"
        ) from None

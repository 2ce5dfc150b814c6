"""Recognising a data set from its name or its path."""

from typing import Any

from timl_jax._checks import IntOrPair
from timl_jax._errors import FormatError, MissingFileError
from timl_jax._files import PathLike, as_path
from timl_jax.data._cifar import cifar_files, read_either
from timl_jax.data._dataset import Splits
from timl_jax.data._decoding import Decoder
from timl_jax.data._folders import read_image_folder
from timl_jax.data._framing import Framing
from timl_jax.data._idx import idx_files, read_mnist
from timl_jax.data._images import Depth, list_images
from timl_jax.data._masks import read_masks
from timl_jax.data._named import DATASET_NAMES, load_named
from timl_jax.data._pairs import paired_folders
from timl_jax.data._streams import files_under
from timl_jax.data._tables import read_table, table_at, tables_in
from timl_jax.data._tree import ClassLevel

_ARCHIVES = (".tar.gz", ".tgz", ".tar")


def load(
    name_or_path: PathLike,
    *,
    size: IntOrPair | Framing | None = None,
    channels: int | None = None,
    depth: Depth = None,
    classes: ClassLevel | None = None,
    cache: PathLike | None = None,
    progress: bool = True,
) -> Splits:
    """Load a data set by its name or its path.

    A path is a folder of classes, a folder of `images/` and `masks/`, a .csv or .tsv table or the folder that holds it
    beside its images, a folder of IDX or CIFAR files, or a CIFAR archive.

    The names are "digits", "mnist", "fashion-mnist", "cifar10" and "cifar100". They mean the public data even
    where a folder has the same name, so write that folder as "./mnist". The options are those of
    `read_image_folder`; IDX and CIFAR files stay as they are. `read_table` has more.

    >>> timl.data.load("digits").test
    Dataset(359 images of 1x8x8 uint8, 10 classes: '0', '1', '2', '3', '4', '5', '6', '7', '8', '9')
    """
    if isinstance(name_or_path, str) and name_or_path in DATASET_NAMES:
        return load_named(name_or_path, progress)
    path = as_path(name_or_path)
    if not path.exists():
        raise MissingFileError(f"{name_or_path} does not exist, and is not one of the names {', '.join(DATASET_NAMES)}")
    options: dict[str, Any] = {"size": size, "channels": channels, "depth": depth, "cache": cache, "progress": progress}
    if classes is None and (table := table_at(path)):
        return read_table(table, **options)
    if not path.is_dir():
        if not path.name.lower().endswith(_ARCHIVES):
            raise FormatError(
                f"{path} is one file; give the folder that holds the data set, a .csv or .tsv table, or a CIFAR archive"
            )
        return read_either(path)
    # MXNet keeps an index called train.idx beside its image folders.
    if (found := idx_files(path)) and (
        any(file.suffix != ".idx" for file in found) or not list_images(path, recursive=True)
    ):
        return read_mnist(path)
    if cifar_files(path):
        return read_either(path)
    archives = [file for file in files_under(path, 0) if file.match("cifar-10*") and file.name.endswith(_ARCHIVES)]
    if len(archives) == 1:
        return read_either(archives[0])
    if classes is None and (folders := paired_folders(path)):
        return read_masks(folders, Decoder(path, **options))
    try:
        return read_image_folder(path, classes=classes, **options)
    except FormatError as error:
        if tables := tables_in(path, 1):
            raise FormatError(f"{error}; or name a table that labels them, such as {tables[0]}") from None
        raise

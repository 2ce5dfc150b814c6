"""Finding the image files that a table's cells name."""

import collections
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from timl_jax.data._images import is_image
from timl_jax.data._streams import files_under
from timl_jax.data._tree import composed

_DEPTH = 6

Key = tuple[str, ...]


class Lookup:
    """The images in and below a folder. Where names fit several, those in one of the `usual` folders are taken."""

    def __init__(self, folder: Path, usual: Sequence[str]) -> None:
        self.folder, self.usual = folder, usual

    def find_all(self, cells: Sequence[str]) -> list[list[Path]]:
        """Give the files that fit each cell: one, if all is well. A folder that settles some rows holds for all."""
        found, depth = list(map(self.find, cells)), len(self.folder.parts)
        in_doubt = [files for files in found if len(files) > 1]
        for name in self.usual if in_doubt else ():
            if any(file.parts[depth] == name for files in in_doubt for file in files):
                return [[file for file in files if file.parts[depth : depth + 1] == (name,)] for files in found]
        return found

    def find(self, cell: str) -> list[Path]:
        """Give the files that fit a name best, or the first few of many."""
        name = cell.replace("\\", "/")
        if not name or len(name) > 4096 or "\0" in name:
            return []
        if is_image(path := self.folder / name) and os.path.isfile(path):
            return [path]
        *folders, last = composed(name).split("/")
        wanted = tuple(part.casefold() for part in folders if part not in ("", ".", ".."))
        found = self._index.get((*wanted, _key(last)), [])
        # The path may start above the folder.
        for start in range(1, len(wanted)):
            ending = self._index.get((*wanted[start:], _key(last)), [])
            found = found or [file for file in ending[:16] if len(file.parts) == len(wanted) - start + 1]
        # One from another machine may have none of these folders.
        elsewhere = re.match(r"/|\.\./|[A-Za-z]:/", name) or wanted[-1:] == (self._own_name,)
        if not found and elsewhere and not self._folders.intersection(wanted[-1:]):
            found = self._index.get((_key(last),), [])
        found = found[:16]
        found = [file for file in found if last in (composed(file.name), composed(file.stem))] or found
        found = [file for file in found if len(file.parts) == len(wanted) + 1] or found
        return [self.folder / file for file in found]

    @functools.cached_property
    def _own_name(self) -> str:
        return composed(self.folder.resolve().name).casefold()

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {part for key in self._index for part in key[:-1]}

    @functools.cached_property
    def _index(self) -> dict[Key, list[Path]]:
        """Each file under every ending of its path, with and without its suffix."""
        index = collections.defaultdict(list)
        for file in filter(is_image, files_under(self.folder, _DEPTH)):
            file = Path(*file.parts[len(self.folder.parts) :])
            folders = [composed(part).casefold() for part in file.parts[:-1]]
            for start in range(len(folders) + 1):
                for name in (file.name, file.stem):
                    index[*folders[start:], _key(name)].append(file)
        return index


def _key(name: str) -> str:
    """A spreadsheet takes a name of digits for a number, and drops its leading zeros."""
    return re.sub(r"^0*(\d+?)(\.0)?$", r"\1", composed(name).casefold())

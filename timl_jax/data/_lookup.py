"""Finding the image file that a table's cell names."""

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


class Lookup:
    """The images in a folder. Of several that fit a name, one directly in it wins, and then one in a `usual` folder."""

    def __init__(self, folder: Path, usual: Sequence[str]) -> None:
        self.folder, self.usual = folder, usual

    def find(self, cell: str) -> list[Path]:
        """Give the files that fit best: one, if all is well."""
        name = cell.replace("\\", "/")
        if not name or len(name) > 4096 or "\0" in name:
            return []
        if is_image(path := self.folder / name) and os.path.isfile(path):
            return [path]
        *folders, last = (part for part in ("", *composed(name).split("/")) if part not in (".", ".."))
        wanted = [part.casefold() for part in folders if part]
        # A whole path may be from another machine, so only its end need fit.
        foreign = bool(re.match(r"/|[A-Za-z]:/", name))

        def fits(file: Path) -> bool:
            own = [composed(part).casefold() for part in (self.folder.resolve() / file).parts[:-1]]
            shared = len(file.parts) - 1 if foreign else len(wanted)
            return not shared or own[-shared:] == wanted[-shared:]

        found = [file for file in self._index.get(_key(last), ()) if not (wanted or foreign) or fits(file)]
        for better in (
            lambda file: last in (composed(file.name), composed(file.stem)),
            lambda file: len(file.parts) == len(wanted) + 1,
            *(lambda file, name=name: file.parts[0] == name for name in self.usual),
        ):
            found = list(filter(better, found)) or found
        return [self.folder / file for file in found]

    @functools.cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = collections.defaultdict(list)
        for file in filter(is_image, files_under(self.folder, _DEPTH)):
            for key in {_key(file.name), _key(file.stem)}:
                index[key].append(file.relative_to(self.folder))
        return index


def _key(name: str) -> str:
    """A spreadsheet takes a name of digits for a number, and drops its leading zeros."""
    return re.sub(r"^0*(\d+?)(\.0)?$", r"\1", composed(name).casefold())

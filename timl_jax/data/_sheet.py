"""The rows and columns of a table as a spreadsheet saves it. The cells that name image files show where it is."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from timl_jax._csv import unescaped
from timl_jax._display import listing
from timl_jax._errors import ArgumentError, FormatError, MissingFileError, cure
from timl_jax._files import reading
from timl_jax.data._classes import loosely
from timl_jax.data._images import is_image
from timl_jax.data._lookup import Lookup
from timl_jax.data._tree import composed

MAX_TABLE_BYTES = 2**30
_DELIMITERS, _FIRST_ROWS = ",\t;|", 200
_FILES = re.compile(r"(?!(class|label|category) )(.* )?(file|image|img|photo|picture|path|name|id)+s?")

# A row's number as a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]


class Column(NamedTuple):
    """A heading, which is "column 2" or the like if the table has none, and a cell for each row."""

    heading: str
    cells: list[str]

    @property
    def key(self) -> str:
        """The heading without its case and its kind of separators."""
        return loosely(self.heading)

    def only(self, rows: Sequence[int]) -> Column:
        """Keep some rows."""
        return Column(self.heading, [self.cells[row] for row in rows])


class Sheet(NamedTuple):
    """The column of file names, the others, and the number of each row."""

    path: Path
    delimiter: str
    files: Column
    others: list[Column]
    numbers: list[int]

    def column(self, heading: str) -> Column:
        """Find one of the other columns."""
        found = [column for column in self.others if column.heading == heading]
        found = found or [column for column in self.others if column.key == loosely(str(heading))]
        if len(found) != 1:
            headings = listing([column.heading for column in self.others])
            raise ArgumentError(f"{self.path} has {len(found) or 'no'} columns called {heading!r}, among {headings}")
        return found[0]

    def only(self, rows: Sequence[int]) -> Sheet:
        """Keep some rows."""
        others, numbers = [column.only(rows) for column in self.others], [self.numbers[row] for row in rows]
        return self._replace(files=self.files.only(rows), others=others, numbers=numbers)

    def place(self, row: int | None) -> str:
        """Name the file, and the row of an example."""
        return str(self.path) if row is None else f"{self.path}, row {self.numbers[row]}"

    def error(self, row: int | None, cause: str) -> FormatError:
        """Make an error that says where it is."""
        return FormatError(f"{self.place(row)}: {cause}")


def read_sheet(path: Path, lookup: Lookup, file: str | None, encoding: str | None) -> Sheet:
    """Read a table, whatever its delimiter, with or without a header, and past any title or empty rows."""
    text = _text(path, encoding)
    with reading(path, "a table", csv.Error):
        delimiter, place = _layout(path, text, lookup, file)
        rows = list(_rows(text, delimiter))
    for number, cells in rows:
        lines = (
            line.split(delimiter) for cell in cells if "\n" in cell or "\r" in cell for line in cell.splitlines()[1:]
        )
        if any(len(line) > max(place, 1) and lookup.find(line[place].strip()) for line in lines):
            raise FormatError(f"{path}, row {number}: a quotation mark is not closed, and takes in the rows below it")
    rows = [(number, cells + [""] * (place + 1 - len(cells))) for number, cells in rows]
    header, rows = _header(rows, place, lookup, file)
    width = max(len(cells) for _, cells in rows)
    for number, cells in rows:
        if header and len(cells) > len(header):
            advice = f"put quotes around a cell that has {delimiter!r} in it, or give its column a heading"
            raise FormatError(
                f"{path}, row {number}: it has {len(cells)} cells, and the header {len(header)}; {advice}"
            )
    headings = header or [f"column {column + 1}" for column in range(width)]
    columns = [
        Column(heading, [cells[column] if column < len(cells) else "" for _, cells in rows])
        for column, heading in enumerate(headings)
    ]
    others = [each for each in columns if each is not columns[place] and (any(each.cells) or (header and each.heading))]
    return Sheet(path, delimiter, columns[place], others, [number for number, _ in rows])


def _text(path: Path, encoding: str | None) -> str:
    with reading(path, "a table"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise FormatError(f"{path} is past the limit of {MAX_TABLE_BYTES >> 30} GiB for a table")
        content = path.read_bytes()
    try:
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except LookupError:
        raise ArgumentError(f"there is no encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        line, advice = (
            content[: error.start].count(b"\n") + 1,
            cure('read_table(encoding="cp1252")', "--encoding cp1252"),
        )
        raise FormatError(
            f'{path}, line {line}: it is not {error.encoding} text; save it as "CSV UTF-8", or pass its own, '
            f"such as {advice}"
        ) from None


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Give the rows that are not empty, without the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for number, raw in enumerate(reader, 1):
        cells = [unescaped(composed(cell).strip("\0\u200b").strip()) for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _layout(path: Path, text: str, lookup: Lookup, file: str | None) -> tuple[str, int]:
    """Find the delimiter, and the column, with which the first rows name the most files."""
    scores, first = {}, ""
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in itertools.islice(_rows(text, delimiter), _FIRST_ROWS)]
        for place, cells in enumerate(itertools.zip_longest(*rows, fillvalue="")):
            headings = set(map(loosely, cells[:20]))
            if file is None or loosely(file) in headings:
                names = {cell for cell in set(cells) if lookup.find(cell)}
                # Row numbers, and the numbers of classes, may be the names of files as well.
                whole = any(is_image(Path(name)) for name in names)
                headed = bool(names) and any(map(_FILES.fullmatch, headings))
                exact = sum(lookup.find(name)[0].stem == name for name in names)
                scores[delimiter, place] = whole, headed, len(names) / (2 if _counts_up(cells) else 1), exact
                first = first or next((cell for cell in cells if is_image(Path(cell))), "")
    if not text.strip():
        raise FormatError(f"{path} is empty")
    if not scores and file is not None:
        raise ArgumentError(f"{path} has no column called {file!r}")
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or not scores[best][2]:
        example = f", such as {first!r:.80}," if first else ""
        advice = f"name their folder with {cure('read_table(images=...)', '--images')}"
        advice = advice if set(text) & set(_DELIMITERS) else "put a comma or a tab between a file and its label"
        raise MissingFileError(f"no cell of {path}{example} names an image in {lookup.folder}; {advice}")
    if any(own == scores[best] and other != best and other[0] == best[0] for other, own in scores.items()):
        raise FormatError(f"two columns of {path} name files; choose one with {cure('read_table(file=...)', '--file')}")
    return best


def _counts_up(cells: Sequence[str]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10]
    return len(numbers) > 1 and all(after == before + 1 for before, after in itertools.pairwise(numbers))


def _header(rows: Sequence[Row], place: int, lookup: Lookup, file: str | None) -> tuple[list[str], list[Row]]:
    """Give the headings, if there are any, and the rows of examples. One whose file is missing is still an example."""
    first = next(row for row, (_, cells) in enumerate(rows) if lookup.find(cells[place]))
    labels = {cell for _, cells in rows[first:] for cell in cells[:place] + cells[place + 1 :]} - {""}

    def is_example(cells: list[str]) -> bool:
        rest = cells[:place] + cells[place + 1 :]
        like_others = any(rest) and all(cell in labels or re.fullmatch(r"[-+.,\d]*", cell) for cell in rest)
        return is_image(Path(cells[place])) or like_others

    keys = [loosely(cells[place]) if len(cells) > 1 else "" for _, cells in rows[:first]]
    if headed := [row for row, key in enumerate(keys) if (key == loosely(file) if file else _FILES.fullmatch(key))]:
        first = headed[-1] + 1
    while first and not headed and is_example(rows[first - 1][1]):
        first -= 1
    header = rows[first - 1][1] if first and len(rows[first - 1][1]) > 1 else []
    return header, [row for row in rows[first:] if row[1] != header]  # joined files repeat it

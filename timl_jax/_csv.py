"""The CSV files that the package writes, in which a spreadsheet takes no text for a formula."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Sequence

from timl_jax._display import printable
from timl_jax._files import PathLike, as_path, replacing

_FORMULA = r"'*\s*[=+\-@]"
_REPORT = re.compile(rb'epoch[,\t]loss|(path|index)\b.*[,\t]"?(probability|prediction|share|output)\b|path$')


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]], delimiter: str = ",") -> str:
    """Give a table as CSV. Text that starts like a formula gets an apostrophe in front.

    >>> print(csv_text(["name", "size"], [["=1+1", -2]]), end="")
    name,size
    '=1+1,-2
    """
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(map(_cell, row) for row in (header, *rows))
    return stream.getvalue()


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table in UTF-8, with tabs if the file is a .tsv."""
    text = csv_text(header, rows, "\t" if as_path(path).suffix.lower() == ".tsv" else ",")
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())


def is_report(path: PathLike) -> bool:
    """Tell by its header whether a file holds predictions or a history, and so no one's labels."""
    with contextlib.suppress(OSError):
        if as_path(path).is_file():
            with as_path(path).open("rb") as file:
                return bool(_REPORT.match(file.readline(2**16)))
    return False


def unescaped(cell: str) -> str:
    """Take off the apostrophe that keeps a cell from being a formula."""
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if re.match(_FORMULA, text) else text

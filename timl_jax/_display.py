"""Tables for terminals and notebooks, and the progress bar."""

import dataclasses
import html
import sys
import warnings
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """A titled table that prints as text, and shows as HTML in a notebook."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def __repr__(self) -> str:
        lines = [list(self.header), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        numeric = [not isinstance(value, str) for value in (self.rows[0] if self.rows else self.header)]
        aligned = [
            "  ".join(
                cell.rjust(width) if right else cell.ljust(width)
                for cell, width, right in zip(line, widths, numeric, strict=True)
            ).rstrip()
            for line in lines
        ]
        return "\n".join([self.title, *aligned])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        return f"<p>{html.escape(self.title)}</p><table><thead>{row('th', self.header)}</thead>{body}</table>"

    def _cells(self) -> list[list[str]]:
        cells = [[_format(value) for value in row] for row in self.rows]
        return cells if len(cells) <= 500 else [*cells[:500], ["..."] * len(self.header)]


def _format(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if isinstance(value, float) else str(value)


def dimensions(shape: Sequence[int]) -> str:
    """Write a shape as `3x32x32`."""
    return "x".join(map(str, shape))


def listing(names: Sequence[str], most: int = 12) -> str:
    """Write the first few names on one line."""
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def progress_bar(show: bool, **options: Any) -> Any:
    """Open a tqdm bar: a widget in a notebook that has ipywidgets, and text on stderr elsewhere."""
    with warnings.catch_warnings(action="ignore"):  # tqdm warns before it falls back to text
        from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(disable=not show, mininterval=0.2 if watched else 10, **options)

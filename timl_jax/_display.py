"""What terminals and notebooks show: tables, notes, the colours of classes and the progress bar."""

import colorsys
import contextlib
import dataclasses
import html
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tqdm import tqdm

# Controls, line breaks, overrides of the text's direction, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
        return "\n".join([printable(self.title), *aligned])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        return (
            f"<p>{html.escape(printable(self.title))}</p><table><thead>{row('th', self.header)}</thead>{body}</table>"
        )

    def _cells(self) -> list[list[str]]:
        cells = [[_format(value) for value in row] for row in self.rows]
        return cells if len(cells) <= 500 else [*cells[:500], ["..."] * len(self.header)]


def _format(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def printable(text: str) -> str:
    r"""Spell out what a terminal would act on, so that a name stays text on one line.

    >>> print(printable("caf\xe9\x1b[2J"))
    café\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def palette(count: int) -> np.ndarray:
    """Give a colour for each class, as uint8 RGB: black, and then hues that are a golden angle apart."""
    hues = (colorsys.hsv_to_rgb(place * 0.381966 % 1, 0.8, 1 - 0.2 * (place // 8 % 3)) for place in range(count - 1))
    return np.rint(255 * np.array([(0, 0, 0), *hues])).astype(np.uint8)


def dimensions(shape: Sequence[int]) -> str:
    """Write a shape as `3x32x32`."""
    return "x".join(map(str, shape))


def listing(names: Sequence[object], most: int = 12) -> str:
    """Write the first few names on one line."""
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


class _Stderr:
    """Whatever `sys.stderr` is now. A stream that is closed or broken loses the text, and never the work."""

    @property
    def encoding(self) -> str | None:
        return getattr(sys.stderr, "encoding", None)

    def isatty(self) -> bool:
        return bool(self._try("isatty"))

    def fileno(self) -> int:
        return sys.stderr.fileno()

    def write(self, text: str) -> None:
        self._try("write", text)

    def flush(self) -> None:
        self._try("flush")

    def _try(self, method: str, *arguments: str) -> object:
        with contextlib.suppress(OSError, ValueError):
            return sys.stderr and getattr(sys.stderr, method)(*arguments)
        return None


def note(text: str) -> None:
    """Tell the user something, as one line on stderr."""
    print(printable(text), file=_Stderr(), flush=True)


def progress_bar(show: bool, **options: object) -> tqdm:
    """Open a tqdm bar: a widget in a notebook that has ipywidgets, and text on stderr elsewhere."""
    with warnings.catch_warnings(action="ignore"):  # tqdm warns before it falls back to text
        from tqdm.auto import tqdm

    terminal = _Stderr().isatty()
    interval = 0.2 if terminal or "ipykernel" in sys.modules else 10
    return tqdm(disable=not show, file=_Stderr(), dynamic_ncols=terminal, mininterval=interval, **options)


@contextlib.contextmanager
def untimed(bar: tqdm) -> Iterator[None]:
    """Keep a block that happens only once out of a bar's rate, and so out of its estimate."""
    started = time.time()
    yield
    if not bar.disable:
        bar.start_t += (spent := time.time() - started)
        bar.last_print_t += spent

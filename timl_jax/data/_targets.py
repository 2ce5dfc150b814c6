"""What the labels of a table mean: a class, several classes, or numbers."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from timl_jax._display import listing, note
from timl_jax._errors import FormatError, cure
from timl_jax._tasks import TaskName
from timl_jax.data._classes import loosely
from timl_jax.data._sheet import Column, Sheet

_MAX_FLAGS, _FEW = 2**32, 20
_NOTHING = re.compile(r"|NA|#?[Nn]/[Aa]|[Nn]a[Nn]|NULL|null|<NA>|#[A-Z/0]+[!?]")
FLAGS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "0,0": 0, "1,0": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_CLASS_WORDS, _LABEL_WORDS = (
    re.compile(r".*\b(class|category|species|id)\b.*"),
    re.compile(r"(label|target|digit)s?|y|column \d+"),
)
_LIST = re.compile(r"""\[.*\]|[({]['"].*[)}]""")
_NUMBER = {
    point: re.compile(rf"[-+]?(([1-9]\d{{0,2}}([{group}' ]\d{{3}})+|\d+)([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?")
    for point, group in (".,", ",.")
}


class Targets(NamedTuple):
    """A task, a row of targets for each row of the table, and the names of the classes or the numbers."""

    task: TaskName
    values: np.ndarray
    names: Sequence[str] | None


def read_targets(sheet: Sheet, columns: Sequence[Column], task: TaskName | None) -> Targets:
    """Read some columns as `task`, or as the one task that they fit."""
    for column in columns:
        empty = [row for row, cell in enumerate(column.cells) if _NOTHING.fullmatch(cell)]
        # Where the task is stated, an empty list is an image with none of the classes.
        if empty := [row for row in empty if column.cells[row] or task != "multi_label" or len(columns) > 1]:
            cell, more = column.cells[empty[0]], listing([sheet.numbers[row] for row in empty[1:]])
            cause = f"its {column.heading or 'label'} is {repr(cell) if cell else 'empty'}"
            cause += f", as in the rows {more}" if more else ""
            advice = f"; if it has none of several classes, pass {task_option('multi_label')}"
            lists = len(columns) == 1 and any(len(_parts(each, ";|")) > 1 for each in column.cells)
            raise sheet.error(empty[0], f"{cause}; fill it in, or delete the row{advice if lists else ''}")
    names = [column.heading for column in columns]
    if len(set(names)) < len(names):
        raise sheet.error(None, f"its headings repeat: {listing(names)}")
    if len(columns) > 1 or (task == "multi_label" and _holds_flags(columns[0])):
        if task != "regression" and (task or all(map(_mostly_flags, columns))):
            return _flags(sheet, columns, task)
        task = "regression"
    task = task or _task_of(sheet, columns[0])
    if task == "regression":
        values = np.stack([_numbers(sheet, column) for column in columns], 1).astype(np.float32)
        return Targets(task, values, names)
    return _classes(sheet, columns[0], task)


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-")


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(_plain(cell)) for pattern in _NUMBER.values())


def holds_numbers(column: Column) -> bool:
    """Tell whether most of a column's cells are numbers or flags."""
    return 2 * sum(_is_number(cell) or cell.casefold() in FLAGS for cell in column.cells) > len(column.cells)


def _holds_flags(column: Column) -> bool:
    return all(cell.casefold() in FLAGS for cell in column.cells)


def _mostly_flags(column: Column) -> bool:
    return all(cell.casefold() in FLAGS or not _is_number(cell) for cell in column.cells)


def task_option(task: str) -> str:
    """Say how to state a table's task."""
    return cure(f'task="{task}" to read_table', f"--task {task}")


def _unsure(sheet: Sheet, column: Column, readings: str, *tasks: str) -> FormatError:
    advice = " or ".join(map(task_option, tasks))
    examples = listing(sorted(dict.fromkeys(column.cells), key=len, reverse=True)[:3])
    return sheet.error(None, f"cannot tell whether labels such as {examples} are {readings}; pass {advice}")


def _task_of(sheet: Sheet, column: Column) -> TaskName:
    cells = set(column.cells)
    numbers = {cell for cell in cells if _is_number(cell)}
    repeat = len(column.cells) >= 2 * len(cells)
    if numbers == cells:
        return _task_of_numbers(sheet, column)
    measured = sum(bool(re.fullmatch(r"\W{0,3}\d[\d.,]*\s?\D{0,4}", cell)) for cell in cells)
    if measured > 0.8 * len(cells) and (not repeat or (len(numbers) > _FEW and len(numbers) > 0.8 * len(cells))):
        row = next(row for row, cell in enumerate(column.cells) if cell not in numbers)
        advice = task_option("classification")
        cause = f"{column.cells[row]!r} is not a plain number, though the labels look like measurements"
        raise sheet.error(row, f"{cause}; write it as one or, if they are classes, pass {advice}")
    if listed := [parts for cell in sorted(cells) if len(parts := _parts(cell, ";|")) > 1 or _LIST.fullmatch(cell)]:
        if any(_is_number(part) and not part.isdecimal() for parts in listed for part in parts):
            raise sheet.error(None, f"its labels are lists of numbers, such as {listed[0]}; give each number a column")
        return "multi_label"
    lists = [parts for cell in cells if len(parts := _parts(cell, _separator(cells))) > 1]
    if any(cells.issuperset(parts) for parts in lists):
        return "multi_label"
    if len({part for parts in lists for part in parts}) <= len(lists) > 0:  # the words come in many combinations
        raise _unsure(sheet, column, "one class each, or several", "classification", "multi_label")
    return "classification"


def _task_of_numbers(sheet: Sheet, column: Column) -> TaskName:
    cells = set(column.cells)
    if any("," in cell and cells.issuperset(cell.split(",")) for cell in cells):
        raise _unsure(sheet, column, "numbers, or lists of classes", "regression", "multi_label")
    values, counts = np.unique(_numbers(sheet, column), return_counts=True)
    if (values != np.rint(values)).any():
        return "regression"
    numbered = values[0] in (0, 1) and len(values) > values[-1] / 2
    few = len(values) <= min(_FEW, len(column.cells) / 2)
    if _CLASS_WORDS.fullmatch(column.key) or set(values) <= {0, 1}:
        return "classification"
    if not numbered and not few and (counts > 1).mean() < 0.98:  # measurements have rare values
        return "regression"
    if _LABEL_WORDS.fullmatch(column.key):
        return "classification"
    raise _unsure(sheet, column, "classes, or amounts", "classification", "regression")


def _numbers(sheet: Sheet, column: Column) -> np.ndarray:
    """Read numbers with a decimal point or a decimal comma, whichever fits all of them."""
    cells, readings = list(map(_plain, column.cells)), {}
    for point, pattern in _NUMBER.items():
        if all(map(pattern.fullmatch, cells)):
            digits = (re.sub(rf"[^-+\deE{point}]", "", cell).replace(point, ".") for cell in cells)
            readings[point] = np.array(list(map(float, digits)))
    if not readings:
        fitting = max(_NUMBER.values(), key=lambda pattern: sum(bool(pattern.fullmatch(cell)) for cell in cells))
        row = next(row for row, cell in enumerate(cells) if not fitting.fullmatch(cell))
        raise sheet.error(row, f"its {column.heading} is {column.cells[row]!r}, which is not a number like the others")
    values = readings.get(".", next(iter(readings.values())))
    differ = np.flatnonzero(values != readings.get(",", values))
    # A point is a decimal one, unless the table is from where commas are.
    if len(differ) and (sheet.delimiter == ";" or "," in cells[differ[0]]):
        cause = f"cannot tell whether the mark in {cells[differ[0]]!r} is for decimals or for thousands"
        raise sheet.error(int(differ[0]), f"{cause}; write the numbers without thousands marks, or with four decimals")
    if len(huge := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)):
        raise sheet.error(int(huge[0]), f"{cells[huge[0]]} is too large for float32")
    return values


def _flags(sheet: Sheet, columns: Sequence[Column], task: TaskName | None) -> Targets:
    """Read a column for each class. If every row has just one, they are classes to choose among."""
    for column in columns:
        for row, cell in enumerate(column.cells):
            if cell.casefold() not in FLAGS:
                raise sheet.error(row, f"its {column.heading} is {cell!r}, and not 0 or 1")
    flags = np.array([[FLAGS[cell.casefold()] for cell in column.cells] for column in columns], np.uint8).T
    names, others = [column.heading for column in columns], np.flatnonzero(flags.sum(1) != 1)
    if task == "classification" and len(others):
        raise sheet.error(int(others[0]), f"it has {flags[others[0]].sum()} classes, and classification takes one")
    if task == "multi_label" or len(others):
        return Targets("multi_label", flags, names)
    return Targets("classification", flags.argmax(1).astype(np.int32), names)


def _separator(cells: set[str]) -> str:
    return next((mark for mark in ";|," if any(mark in cell for cell in cells)), r"\s")


def _parts(cell: str, separator: str) -> list[str]:
    """Split a list of classes, which may be written as Python prints one."""
    if _LIST.fullmatch(cell):
        return ["".join(groups) for groups in re.findall(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""", cell[1:-1])]
    return [part.strip() for part in re.split(f"[{separator}]", cell) if part.strip()]


def _classes(sheet: Sheet, column: Column, task: TaskName) -> Targets:
    separator = _separator(set(column.cells))
    rows = [_parts(cell, separator) if task == "multi_label" else [cell] for cell in column.cells]
    spelling = _spellings(collections.Counter(name for row in rows for name in row))
    whole = all(re.fullmatch(r"-?\d{1,18}", name) for name in spelling.values())
    names = sorted(set(spelling.values()), key=int if whole else str)
    places = {name: place for place, name in enumerate(names)}
    if task != "multi_label":
        return Targets(task, np.array([places[spelling[name]] for (name,) in rows], np.int32), names)
    if not 0 < len(rows) * len(names) <= _MAX_FLAGS:
        raise sheet.error(
            None, f"it has {len(names):,} classes in {len(rows):,} rows; the limit is {_MAX_FLAGS:,} pairs"
        )
    flags = np.zeros((len(rows), len(names)), np.uint8)
    for row, own in enumerate(rows):
        flags[row, [places[spelling[name]] for name in own]] = 1
    return Targets(task, flags, names)


def _spellings(counts: collections.Counter[str]) -> dict[str, str]:
    """Give each name's most common form: "Cat" and "cat" are one class, as are "3" and "3.0", but not "A" and "a"."""
    forms, spelling = dict[str, str](), {}
    for written in sorted(counts, key=lambda name: (-counts[name], name)):
        name = re.sub(r"^(-?\d+)[.,]0+$", r"\1", written)
        key = _plain(name).rstrip(".,;")
        spelling[written] = forms.setdefault(loosely(key) if len(key) > 2 else key, name)
        if spelling[written] != name:
            note(f"the label {written!r} is read as {spelling[written]!r}")
    return spelling

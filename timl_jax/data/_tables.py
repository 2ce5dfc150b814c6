"""Reading a table of file names and labels."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._csv import is_report
from timl_jax._display import listing, note
from timl_jax._errors import ArgumentError, FormatError, MissingFileError, cure
from timl_jax._files import PathLike, as_path
from timl_jax._tasks import TaskName
from timl_jax.data import _targets
from timl_jax.data._dataset import Splits
from timl_jax.data._decoding import Decoder, in_splits
from timl_jax.data._framing import Framing
from timl_jax.data._images import Depth
from timl_jax.data._lookup import Lookup
from timl_jax.data._pairs import paired_folders
from timl_jax.data._sheet import Column, Sheet, read_sheet
from timl_jax.data._streams import files_under, folders_in
from timl_jax.data._targets import read_targets
from timl_jax.data._tree import SPLITS

TABLE_TASKS = ("classification", "multi_label", "regression")
_SUFFIXES = (".csv", ".tsv")
_LABELS = re.compile(r"(label|class|target|tag)(s|es)?|categor(y|ies)|(class|label|category) (name|id)")
_BOOKKEEPING = re.compile(r"(|unnamed: \d+|#|no\.?|index|row|k?fold|(.* )?id)")


def tables_in(folder: Path, depth: int = 0) -> list[Path]:
    """List a folder's tables, but for those that the commands wrote."""
    return [file for file in files_under(folder, depth) if file.suffix.lower() in _SUFFIXES and not is_report(file)]


def table_at(path: Path) -> Path | None:
    """Give the table that a path is, or the one that labels a folder's own images, its `images/` or its `train/`."""
    if not path.is_dir():
        return path if path.suffix.lower() in _SUFFIXES else None
    if not (tables := tables_in(path)):
        return None
    below = folders_in(path)
    flat = {folder.name.lower() for folder in below if not folders_in(folder)}
    training = [each for each in tables if each.stem.lower() == "train" and flat & {"train", "train_images"}]
    if not (training or not below or flat & {"images", "imgs", "img"}) or paired_folders(path):
        return None
    if len(training or tables) > 1:
        raise FormatError(f"{path} has the tables {listing([table.name for table in tables])}; name one of them")
    return (training or tables)[0]


def read_table(
    path: PathLike,
    *,
    images: PathLike | None = None,
    file: str | None = None,
    label: str | Sequence[str] | None = None,
    task: TaskName | None = None,
    encoding: str | None = None,
    size: IntOrPair | Framing | None = None,
    channels: int | None = None,
    depth: Depth = None,
    cache: PathLike | None = None,
    progress: bool = True,
) -> Splits:
    """Read a CSV or TSV with a row for each image: its file's name, and its class, its classes or its numbers.

    A column called "split" puts rows in train, val or test. The last five options are those of `read_image_folder`.

    Args:
        images: the folder that holds the files, at any depth. By default the table's own.
        file: the heading of the files' names, which may lack their suffixes. By default the column that names files.
        label: the heading of the labels, or several. By default the one called label, class or the like, or else all
            the others.
        task: "classification", "multi_label" or "regression". It is needed where the labels fit two of those.
        encoding: that of a file which is not Unicode, such as "cp1252".

    >>> timl.data.read_table("weights.csv", images="photos", file="file", label="grams").train.task
    'regression'
    """
    _checks.choice("a table's task", task, (None, *TABLE_TASKS))
    decoder = Decoder(path := as_path(path), size, channels, depth, cache, progress)
    lookup = Lookup(
        path.parent if images is None else as_path(images), usual=(path.stem, f"{path.stem}_images", "images")
    )
    sheet = read_sheet(path, lookup, file, encoding)
    rows = _labelled(sheet, columns := _label_columns(sheet, label))
    sheet, columns = sheet.only(rows), [column.only(rows) for column in columns]
    paths, splits, targets = _files(sheet, lookup), _splits(sheet), read_targets(sheet, columns, task)
    rows = _distinct(sheet, paths, targets, merges=task == "multi_label")
    parts = {split: [row for row in rows if splits[row] == split] for split in Splits._fields}
    rows = [row for part in parts.values() for row in part]
    paths, sizes = [paths[row] for row in rows], {split: len(part) for split, part in parts.items() if part}
    meaning = {"class_names": targets.names, "task": targets.task}
    return in_splits(sizes, decoder.images(paths), targets.values[rows], paths, **meaning)


def _files(sheet: Sheet, lookup: Lookup) -> list[Path]:
    found = lookup.find_all(sheet.files.cells)
    if missing := [row for row, files in enumerate(found) if not files]:
        name, more = sheet.files.cells[missing[0]], listing([sheet.numbers[row] for row in missing[1:]])
        cause = f"there is no image {name!r} in {lookup.folder}" if name else "it names no file"
        raise MissingFileError(f"{sheet.place(missing[0])}: {cause}" + (f"; nor for the rows {more}" if more else ""))
    for row, files in enumerate(found):
        if len(files) > 1:
            advice = (
                f"write its folder and suffix, or name the folder with {cure('read_table(images=...)', '--images')}"
            )
            raise sheet.error(row, f"{sheet.files.cells[row]!r} may be {files[0]} or {files[1]}; {advice}")
    return [files[0] for files in found]


def _split_column(sheet: Sheet) -> Column | None:
    def holds_splits(column: Column) -> bool:
        return len(sheet.others) > 1 and all(cell.casefold() in SPLITS for cell in column.cells)

    return next((each for each in sheet.others if each.key in ("split", "is valid") or holds_splits(each)), None)


def _splits(sheet: Sheet) -> list[str]:
    if (column := _split_column(sheet)) is None:
        return ["train"] * len(sheet.numbers)
    names = (
        {word: Splits._fields[flag] for word, flag in _targets.FLAGS.items()} if column.key == "is valid" else SPLITS
    )
    for row, cell in enumerate(column.cells):
        if cell.casefold() not in names:
            raise sheet.error(row, f"its {column.heading} is {cell!r}, and not train, val or test")
    return [names[cell.casefold()] for cell in column.cells]


def _labelled(sheet: Sheet, columns: Sequence[Column]) -> list[int]:
    """Give all rows, but for a test split that has no labels at all."""
    splits = _splits(sheet)
    rows = [row for row, split in enumerate(splits) if split != "test"]
    has_labels = any(column.cells[row] for row, split in enumerate(splits) if split == "test" for column in columns)
    if has_labels or len(rows) in (0, len(splits)):
        return list(range(len(splits)))
    note(f"left out the {len(splits) - len(rows):,} test rows of {sheet.path}, which have no labels")
    return rows


def _label_columns(sheet: Sheet, label: str | Sequence[str] | None) -> list[Column]:
    if label is not None:
        if not (headings := [label] if isinstance(label, str) else list(label)):
            raise ArgumentError("label must name at least one column")
        return [sheet.column(heading) for heading in headings]
    split = _split_column(sheet)
    columns = [column for column in sheet.others if column is not split]
    likely = [column for column in columns if _LABELS.fullmatch(column.key)]
    likely = [column for column in likely if not column.key.endswith(" id")] or likely
    likely = likely or [each for each in columns if not _BOOKKEEPING.fullmatch(each.key)]
    likely = likely or (columns if len(columns) == 1 else [])
    if not likely or (len(likely) > 1 and not all(map(_targets.holds_numbers, likely))):
        others, option = listing([column.heading for column in columns]), cure("read_table(label=...)", "--label")
        cause = f"name the labels' column with {option}, among {others}" if columns else "it has only file names"
        raise sheet.error(None, f"cannot tell the labels: {cause}")
    if len(columns) > 1:
        note(f"the labels of {sheet.path} are taken from {listing([column.heading for column in likely])}")
    return likely


def _distinct(sheet: Sheet, paths: Sequence[Path], targets: _targets.Targets, merges: bool) -> list[int]:
    """Give the first row of each file. If it `merges`, that row gets the classes of the later ones too."""
    rows = collections.defaultdict(list)
    for row, path in enumerate(paths):
        rows[path].append(row)
    for path, (first, *later) in rows.items():
        for row in later:
            if merges:
                targets.values[first] |= targets.values[row]
            elif (targets.values[first] != targets.values[row]).any():
                advice = f" or, if it has both classes, pass {_targets.task_option('multi_label')}"
                cause = f"{path.name} has another label in row {sheet.numbers[first]}"
                raise sheet.error(row, f"{cause}; keep one row{'' if targets.task == 'regression' else advice}")
    if not merges and len(rows) < len(paths):
        note(f"left out {len(paths) - len(rows):,} rows of {sheet.path} that repeat an earlier one")
    return [own[0] for own in rows.values()]

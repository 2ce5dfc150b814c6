"""A command's result as JSON fields, as text and as CSV."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from timl_jax._csv import csv_text, is_report, write_csv
from timl_jax._errors import ArgumentError
from timl_jax._files import as_path, check_writable, same_file
from timl_jax.model import MEASURES, Evaluation

Report = tuple[dict[str, Any], str]

_WORST = 10


def scores(result: Evaluation, part: str) -> Report:
    """Describe an evaluation of some part of the data."""
    fields = {"split": part, "count": result.count, "task": result.task, "accuracy": result.accuracy}
    fields |= {"loss": result.loss, **result.measures}
    figures = [f"{MEASURES[name]} {value:.4g}" for name, value in result.measures.items()]
    if result.accuracy is not None:
        fields["top_5_accuracy"] = result.top_n_accuracy
        figures.append(f"accuracy {result.accuracy:.2%}")
    for name in result.class_figures:
        fields[name] = dict(zip(result.class_names, getattr(result, name).tolist(), strict=True))
    return fields, f"{', '.join([*figures, f'loss {result.loss:.4f}'])} on {result.count:,} {part} images"


def worst(result: Evaluation) -> list[dict[str, Any]]:
    """Give the first few mistakes as JSON."""
    return [dataclasses.asdict(each) | {"path": each.path and str(each.path)} for each in result.mistakes[:_WORST]]


def examples(result: Evaluation) -> tuple[list[str], Iterable[list[object]]]:
    """Give a header, and a row for each example: its file or its number, its label, the model's, and its loss."""
    several = result.task == "regression" and result.labels is not None and len(result.class_names) > 1
    answers = [f"{kind} {name}" for kind in ("label", "prediction") for name in result.class_names]

    def cells(answer: Any) -> list[object]:
        if several:
            return list(answer)
        return [";".join(answer) if isinstance(answer, tuple) else answer]

    found = map(result.example, range(result.count))
    rows = ([each.path or each.index, *cells(each.label), *cells(each.prediction), each.loss] for each in found)
    return ["path" if result.paths else "index", *(answers if several else ["label", "prediction"]), "loss"], rows


def check_csv(arguments: Namespace, option: str = "csv") -> None:
    """Refuse a CSV output that cannot be written, or that would replace an image, a model or the labels."""
    path = getattr(arguments, option)
    if path == "-" and option == "csv":
        if arguments.json:
            raise ArgumentError("--csv and --json cannot both be printed; give --csv a file")
    elif path is not None:
        if as_path(path).suffix.lower() not in (".csv", ".tsv"):
            raise ArgumentError(f"--{option} writes a .csv or .tsv file, and not {path}")
        check_writable(path)
        if as_path(path).exists() and as_path(path).stat().st_size and not is_report(path):
            raise ArgumentError(f"--{option} would replace {path}, which may hold labels; choose another name")
        if "data" in arguments and same_file(path, arguments.data):
            raise ArgumentError(f"--{option} and the data are the same file, {path}; give each its own")


def with_csv(arguments: Namespace, result: Report, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Report:
    """Write the file that --csv names, or print the table in place of the text."""
    if arguments.csv == "-":
        return result[0], csv_text(header, rows).removesuffix("\n")
    if arguments.csv is not None:
        write_csv(arguments.csv, header, rows)
    return result

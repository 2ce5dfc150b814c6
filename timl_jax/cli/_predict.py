"""The `predict` command."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from timl_jax import _checks, data
from timl_jax._display import printable
from timl_jax._errors import ArgumentError, FileError
from timl_jax._files import as_path, replacing
from timl_jax.cli._reports import Report, check_csv, with_csv
from timl_jax.cli._sources import open_model
from timl_jax.data.internal import as_picture
from timl_jax.model import Model, best_classes, gives_maps, maps_of, predict_files


class _Answer(NamedTuple):
    """One image's result: as JSON fields, as the cells of a line of text, and as CSV cells by heading."""

    fields: dict[str, Any]
    cells: Sequence[str]
    columns: Sequence[tuple[str, object]]


def predict_command(arguments: Namespace) -> Report:
    """Give each image's classes, its mask, or else the model's outputs. Unreadable files are "errors"."""
    check_csv(arguments)
    model, top = open_model(arguments), _checks.integer("--top", arguments.top)
    files = [pair for name in arguments.images for pair in _files(name)]
    if not files:
        raise ArgumentError(f"there are no images in {', '.join(arguments.images)}")
    paths, failures = [path for path, _ in files], dict[int, FileError]()
    if model.task == "segmentation" and gives_maps(model):
        answers = dict(_segment(model, paths, _mask_paths(arguments, files), failures))
    elif arguments.masks is not None:
        raise ArgumentError(f"--masks needs a segmentation model, and this one's task is {model.task}")
    else:
        outputs, failures = predict_files(model, paths, whole=False)
        rows = (row for row in range(len(paths)) if row not in failures)
        answers = {row: _answer(model, jax.tree.map(lambda y, row=row: y[row], outputs), top) for row in rows}
    if len(paths) == len(failures) == 1:
        raise failures[0]
    fields = {
        "predictions": [{"path": paths[row], **answer.fields} for row, answer in answers.items()],
        "errors": [{"path": paths[row], "error": str(error)} for row, error in failures.items()],
    }
    text = "\n".join("\t".join(map(printable, [paths[row], *answer.cells])) for row, answer in answers.items())
    header = ["path", *(heading for answer in list(answers.values())[:1] for heading, _ in answer.columns)]
    table = ([paths[row], *(value for _, value in answer.columns)] for row, answer in answers.items())
    return with_csv(arguments, (fields, text), header, table)


def _files(name: str) -> list[tuple[str, Path]]:
    """Give the files that an argument names, each with its path below that."""
    if not (folder := as_path(name)).is_dir():
        return [(name, Path(folder.name))]
    return [(str(path), path.relative_to(folder)) for path in data.list_images(folder, recursive=True)]


def _answer(model: Model, output: Any, top: int) -> _Answer:
    main, names = model.heads.by_name(output)[model.net.heads[-1]], model.output_names
    plain = {"output": jax.tree.map(np.ndarray.tolist, output)}
    if main.size != len(names) or model.task == "features":
        return _Answer(plain, [text := json.dumps(plain["output"])], [("output", text)])
    values = dict(zip(names, main.ravel().tolist(), strict=True))
    if model.task == "regression":
        return _Answer(plain, [json.dumps(plain["output"])], _columns("prediction", values))
    ranked = [names[label] for label in np.argsort(-main.ravel(), kind="stable")]
    best, sides = {name: values[name] for name in ranked[:top]}, plain if isinstance(output, dict) else {}
    if model.task == "multi_label":
        found = {name: values[name] for name in ranked if values[name] > 0.5}
        fields = {"classes": list(found), "probabilities": values, **sides}
        return _Answer(fields, _cells(found), [("classes", ";".join(found)), *_columns("probability", values)])
    columns = []
    for place, (name, probability) in enumerate(best.items(), 1):
        ending = f"_{place}" if place > 1 else ""
        columns += [(f"class{ending}", name), (f"probability{ending}", probability)]
    return _Answer({"class": ranked[0], "probability": values[ranked[0]], "top": best, **sides}, _cells(best), columns)


def _columns(kind: str, values: dict[str, float]) -> list[tuple[str, float]]:
    return [(f"{kind} {name}", value) for name, value in values.items()]


def _cells(values: dict[str, float]) -> list[str]:
    return [cell for name, value in values.items() for cell in (name, f"{value:.4f}")]


def _mask_paths(arguments: Namespace, files: Sequence[tuple[str, Path]]) -> list[Path] | None:
    """Name each image's mask. One that exists may be a true mask or an image, so it is never replaced."""
    if arguments.masks is None:
        return None
    sources: dict[Path, str] = {}
    for source, below in files:
        if (mask := as_path(arguments.masks) / below.with_suffix(".png")) in sources:
            raise ArgumentError(f"the masks of {sources[mask]} and {source} would both be {mask}; rename one")
        if mask.exists():
            raise FileError(f"{mask} exists; give --masks a new folder")
        sources[mask] = source
    return list(sources)


def _segment(
    model: Model, paths: Sequence[str], masks: Sequence[Path] | None, failures: dict[int, FileError]
) -> Iterator[tuple[int, _Answer]]:
    """Give the share of each image that each class covers, and write its mask. One image is held at a time."""
    names = model.output_names
    for row, maps, size in maps_of(model, paths, failures):
        labels = best_classes(model.heads.by_name(maps)[model.net.heads[-1]][0], size)
        shares = dict(
            zip(names, (np.bincount(labels.ravel(), minlength=len(names)) / labels.size).tolist(), strict=True)
        )
        written = {} if masks is None else {"mask": str(_write_mask(masks[row], labels, names))}
        cells = _cells({name: share for name, share in shares.items() if share})
        yield (
            row,
            _Answer({"size": size, "shares": shares, **written}, cells, [*written.items(), *_columns("share", shares)]),
        )


def _write_mask(path: Path, labels: np.ndarray, names: Sequence[str]) -> Path:
    image = as_picture(labels, names)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        image.save(temporary, "PNG")
    return path

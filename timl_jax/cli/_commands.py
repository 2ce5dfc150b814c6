"""The commands other than `train`. Each gives its JSON fields and its text."""

import json
from argparse import Namespace
from typing import Any

import jax
import numpy as np

from timl_jax import _checks, _devices, data
from timl_jax._display import Table, printable
from timl_jax._errors import ArgumentError
from timl_jax._files import as_path
from timl_jax.cli._scoring import Result, load_for, record_for, scores, unseen
from timl_jax.cli._sources import check_size, open_model, open_source
from timl_jax.model.model import Model, predict_files


def evaluate(arguments: Namespace) -> Result:
    """Score the test split, or else the validation split, or else the data, without what the model was trained on."""
    model = open_model(arguments)
    splits = load_for(model, arguments, model.transform.pixels.file_depth)
    part, dataset = next((name, each) for name, each in reversed(splits._asdict().items()) if each is not None)
    part = "given" if part == "train" else part
    if not arguments.all:
        dataset, part = unseen(dataset, record_for(model, arguments, splits), part)
    result = model.evaluate(dataset)
    fields, text = scores(result, part)
    table = result.table()
    return fields, repr(Table(text, table.header, table.rows)) if table.rows else text


def predict(arguments: Namespace) -> Result:
    """Give each image's best classes, or the outputs of a model that has none. Unreadable files are "errors"."""
    model, top = open_model(arguments), _checks.integer("--top", arguments.top)
    paths = [
        str(path)
        for name in arguments.images
        for path in (data.list_images(name, recursive=True) if as_path(name).is_dir() else [name])
    ]
    if not paths:
        raise ArgumentError(f"there are no images in {', '.join(arguments.images)}")
    (outputs, failures), names = predict_files(model, paths), model.output_names
    if len(paths) == len(failures) == 1:
        raise failures[0]
    entries: list[dict[str, Any]] = []
    lines = []
    for row in (row for row in range(len(paths)) if row not in failures):
        path, output = paths[row], jax.tree.map(lambda y, row=row: y[row], outputs)
        if not model.heads.task.has_classes or isinstance(output, dict) or output.size != len(names):
            entries.append({"path": path, "output": jax.tree.map(np.ndarray.tolist, output)})
            cells = [json.dumps(entries[-1]["output"])]
        else:
            best = {names[label]: output.item(label) for label in np.argsort(-output.ravel(), kind="stable")[:top]}
            entries.append({"path": path, "class": next(iter(best)), "probability": max(best.values()), "top": best})
            cells = [cell for name, probability in best.items() for cell in (name, f"{probability:.4f}")]
        lines.append("\t".join(map(printable, [path, *cells])))
    errors = [{"path": paths[row], "error": str(error)} for row, error in failures.items()]
    return {"predictions": entries, "errors": errors}, "\n".join(lines)


def summary(arguments: Namespace) -> Result:
    """List the layers."""
    source = open_source(arguments.model, arguments)
    check_size(arguments, source)
    net = source.net if isinstance(source, Model) else source
    table = net.summary()
    layers = [dict(zip(table.header, row, strict=True)) for row in table.rows]
    fields = {"input_shape": net.input_shape, "parameters": sum(row["parameters"] for row in layers), "layers": layers}
    if not isinstance(source, Model):
        return fields, repr(table)
    return fields | {
        "task": source.task,
        "class_names": source.class_names,
    }, f"{source!r}\n{source.transform!r}\n{table!r}"


def devices(arguments: Namespace) -> Result:
    """List the devices."""
    rows = [(index, f"{each.platform}:{index}", each.device_kind) for index, each in enumerate(_devices.devices())]
    table = Table("devices", ["id", "name", "kind"], rows)
    return {"devices": [dict(zip(table.header, row, strict=True)) for row in rows]}, repr(table)

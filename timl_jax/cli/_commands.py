"""The commands other than `train`. Each gives its JSON fields and its text."""

import json
from argparse import Namespace
from typing import Any

import jax
import numpy as np

from timl_jax import _checks, _devices, data
from timl_jax._display import Table
from timl_jax._errors import ArgumentError
from timl_jax._files import as_path, replacing
from timl_jax.cli._sources import open_source
from timl_jax.interop import export_onnx
from timl_jax.model.evaluation import Evaluation
from timl_jax.model.file import load, save
from timl_jax.model.model import Model

Result = tuple[dict[str, Any], str]


def load_for(model: Model, arguments: Namespace) -> data.Splits:
    """Load the command's data at the size and with the channels that a model takes."""
    return data.load(arguments.data, size=model.raw_shape[1:], channels=model.raw_shape[0], cache=arguments.cache)


def scores(result: Evaluation, part: str) -> Result:
    """Describe an evaluation of some part of the data."""
    fields = {"split": part, "count": result.count, "accuracy": result.accuracy, "loss": result.loss}
    if result.accuracy is None:
        return fields, f"loss {result.loss:.4f} on {result.count:,} {part} images"
    fields["top_5_accuracy"] = result.top_n_accuracy
    fields["recall"] = dict(zip(result.class_names, result.recall.tolist(), strict=True))
    return fields, f"accuracy {result.accuracy:.2%}, loss {result.loss:.4f} on {result.count:,} {part} images"


def evaluate(arguments: Namespace) -> Result:
    """Score the test split, or else the validation split, or else what the model has not seen."""
    model = load(arguments.model, device_id=arguments.device)
    splits = load_for(model, arguments)
    part, dataset = next((name, each) for name, each in reversed(splits._asdict().items()) if each is not None)
    if part == "train":
        whole = dataset
        dataset = whole if model.held_out is None or arguments.all else model.held_out.unseen(whole)
        part = "given" if dataset is whole else "held-out"
    result = model.evaluate(dataset)
    fields, text = scores(result, part)
    table = result.table()
    return fields, repr(Table(text, table.header, table.rows)) if table.rows else text


def predict(arguments: Namespace) -> Result:
    """Give each image's best classes, or the outputs of a model that is not a classifier."""
    model, top = load(arguments.model, device_id=arguments.device), _checks.integer("--top", arguments.top)
    paths = [
        str(path)
        for name in arguments.images
        for path in (data.list_images(name, recursive=True) if as_path(name).is_dir() else [name])
    ]
    if not paths:
        raise ArgumentError(f"there are no images in {', '.join(arguments.images)}")
    outputs, names = model.predict(paths), model.output_names
    entries, lines = [], []
    for row, path in enumerate(paths):
        output = jax.tree.map(lambda y, row=row: y[row], outputs)
        if not model.classifier or isinstance(output, dict) or output.size != len(names):
            entries.append({"path": path, "output": jax.tree.map(np.ndarray.tolist, output)})
            lines.append(f"{path}\t{json.dumps(entries[-1]['output'])}")
            continue
        best = {names[label]: output.item(label) for label in np.argsort(-output.ravel(), kind="stable")[:top]}
        entries.append({"path": path, "class": next(iter(best)), "probability": max(best.values()), "top": best})
        lines.append("\t".join([path, *(f"{name}\t{probability:.4f}" for name, probability in best.items())]))
    return {"predictions": entries}, "\n".join(lines)


def summary(arguments: Namespace) -> Result:
    """List the layers."""
    source = open_source(arguments.model, arguments)
    net = source.net if isinstance(source, Model) else source
    table = net.summary()
    layers = [dict(zip(table.header, row, strict=True)) for row in table.rows]
    fields = {"input_shape": net.input_shape, "parameters": sum(row["parameters"] for row in layers), "layers": layers}
    if not isinstance(source, Model):
        return fields, repr(table)
    return fields | {"class_names": source.class_names}, f"{source!r}\n{source.transform!r}\n{table!r}"


def convert(arguments: Namespace) -> Result:
    """Write a model in the format that the output's name ends in."""
    source, suffix = open_source(arguments.input, arguments), as_path(arguments.output).suffix.lower()
    if suffix == ".json":
        with replacing(arguments.output) as temporary:
            temporary.write_text((source.net if isinstance(source, Model) else source).to_json())
    elif not isinstance(source, Model):
        raise ArgumentError(f"{arguments.input} has no weights; pass --weights, or write its structure to a .json file")
    elif suffix == ".onnx":
        export_onnx(source, arguments.output)
    elif suffix in (".caffemodel", ".prototxt", ".pt", ".pth", ".h5", ".tflite"):
        raise ArgumentError(f"cannot write {suffix} files; the formats are .timl, .onnx and .json")
    else:
        save(arguments.output, source, level="structure" if source.params is None else "params")
    return {"out": arguments.output}, f"wrote {arguments.output}"


def devices(arguments: Namespace) -> Result:
    """List the devices."""
    rows = [(index, f"{each.platform}:{index}", each.device_kind) for index, each in enumerate(_devices.devices())]
    table = Table("devices", ["id", "name", "kind"], rows)
    return {"devices": [dict(zip(table.header, row, strict=True)) for row in rows]}, repr(table)

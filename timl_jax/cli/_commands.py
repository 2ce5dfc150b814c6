"""The commands `eval`, `summary` and `devices`."""

from argparse import Namespace

from timl_jax import _devices
from timl_jax._display import Table
from timl_jax.cli._held_out import load_for, record_for, unseen
from timl_jax.cli._reports import Report, check_csv, examples, scores, with_csv, worst
from timl_jax.cli._sources import check_size, open_model, open_source
from timl_jax.model import Model


def eval_command(arguments: Namespace) -> Report:
    """Score the test split, or else the validation split, or else the data, without what the model was trained on."""
    check_csv(arguments)
    model = open_model(arguments)
    splits = load_for(model, arguments, model.transform.pixels.file_depth)
    part, dataset = next((name, each) for name, each in reversed(splits._asdict().items()) if each is not None)
    part = "given" if part == "train" else part
    if not arguments.all:
        dataset, part = unseen(dataset, record_for(model, arguments, splits), part)
    result = model.evaluate(dataset)
    fields, text = scores(result, part)
    table = result.table()
    text = repr(Table(text, table.header, table.rows)) if table.rows else text
    return with_csv(arguments, (fields | {"mistakes": worst(result)}, text), *examples(result))


def summary_command(arguments: Namespace) -> Report:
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


def devices_command(arguments: Namespace) -> Report:
    """List the devices."""
    rows = [(index, f"{each.platform}:{index}", each.device_kind) for index, each in enumerate(_devices.devices())]
    table = Table("devices", ["id", "name", "kind"], rows)
    return {"devices": [dict(zip(table.header, row, strict=True)) for row in rows]}, repr(table)

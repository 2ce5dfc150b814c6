"""The `convert` command."""

import dataclasses
from argparse import Namespace
from typing import Any

import numpy as np

from timl_jax._display import note, printable
from timl_jax._errors import ArgumentError
from timl_jax._files import as_path, replacing
from timl_jax.cli._held_out import load_for, record_for
from timl_jax.cli._reports import Report
from timl_jax.cli._sources import check_outputs, check_size, is_onnx, is_prototxt, open_source
from timl_jax.data import Dataset, Splits, list_images
from timl_jax.data.internal import image_digests, refuse_unreadable
from timl_jax.interop import export_onnx
from timl_jax.interop.internal import CALIBRATION_IMAGES, OPSET, calibration_rows, main_output, serialized
from timl_jax.model import ImageFiles, Model, save


def convert_command(arguments: Namespace) -> Report:
    """Write a model in the format that the output's name ends in."""
    check_outputs(arguments, arguments.input, model={"the output": arguments.output})
    suffix = as_path(arguments.output).suffix.lower()
    stated = arguments.opset, arguments.batch_size, arguments.logits or None, arguments.data
    if not is_onnx(arguments.output) and any(each is not None for each in stated):
        raise ArgumentError("--opset, --batch-size, --logits and --int8 go with an .onnx output")
    source = open_source(arguments.input, arguments, trained=suffix != ".json")
    check_size(arguments, source)
    if isinstance(source, Model):
        meaning = {"class_names": arguments.class_names, "task": arguments.task}
        source = dataclasses.replace(source, **{name: value for name, value in meaning.items() if value})
    if suffix == ".json":
        with replacing(arguments.output) as temporary:
            temporary.write_text((source.net if isinstance(source, Model) else source).to_json())
    elif not isinstance(source, Model) or (source.params is None and is_prototxt(arguments.input)):
        advice = "pass its --weights" if is_prototxt(arguments.input) else "train it"
        raise ArgumentError(f"{arguments.input} has no weights; {advice}, or write its structure to a .json file")
    elif suffix == ".onnx":
        return _to_onnx(source, arguments)
    elif suffix in (".caffemodel", ".prototxt", ".pt", ".pth", ".h5", ".tflite"):
        raise ArgumentError(f"cannot write {suffix} files; the formats are .timl, .onnx and .json")
    else:
        save(arguments.output, source, level="structure" if source.params is None else "params")
    return {"out": arguments.output}, printable(f"wrote {arguments.output}")


def _to_onnx(model: Model, arguments: Namespace) -> Report:
    options = {"batch_size": arguments.batch_size, "logits": arguments.logits}
    options["opset"] = OPSET if arguments.opset is None else arguments.opset
    if arguments.data is None:
        export_onnx(model, arguments.output, **options)
        size = as_path(arguments.output).stat().st_size
        return {"out": arguments.output, "bytes": size}, printable(f"wrote {arguments.output}, {_amount(size)}")
    plain = serialized(model, **options, int8=None)
    calibration, scored, part = _parts(model, arguments)
    small = serialized(model, **options, int8=calibration)
    fields, text = _comparison(model, scored, part, 0 if arguments.logits else 0.5, plain, small)
    with replacing(arguments.output) as temporary:
        temporary.write_bytes(small)
    sizes = f"{_amount(len(small))}, {len(small) / len(plain):.0%} of the {_amount(len(plain))} in float32"
    fields |= {"out": arguments.output, "bytes": len(small), "float_bytes": len(plain), "calibrated": len(calibration)}
    return fields, f"wrote {printable(arguments.output)}, {sizes}\n{text}"


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} KB"


def _parts(model: Model, arguments: Namespace) -> tuple[Dataset, Dataset, str]:
    """Give images to calibrate on, and others to score, with their name. Those are new to the model if any are."""
    splits, seen = _unlabelled(model, arguments.data), model.trained_on
    if splits is None:
        splits = load_for(model, arguments, model.transform.pixels.file_depth)
        seen = record_for(model, arguments, splits)
    given = {name: each for name, each in splits._asdict().items() if each}
    (_, first), (part, last) = next(iter(given.items())), next(reversed(given.items()))
    if first is last:
        part, known = "held-out" if len(seen.digests) else "given", seen.among(image_digests(first.images))
        rows = np.flatnonzero(known) if known.any() and not known.all() else np.arange(len(first))
        rows = np.random.default_rng(0).permutation(rows)[: min(max(len(first) // 2, 1), CALIBRATION_IMAGES)]
    else:
        rows = calibration_rows(len(first))
    calibration, digests = first[np.sort(rows)], image_digests(last.images)
    others = ~np.isin(digests, image_digests(calibration.images))
    if not others.any():
        raise ArgumentError(f"{arguments.data} needs other images to score than those that calibrate")
    if (new := others & ~seen.among(digests)).any():
        return calibration, last[new], part
    note("the model was trained on all of these images, so the accuracies say nothing of new ones")
    return calibration, last[others], "training"


def _unlabelled(model: Model, name: str) -> Splits | None:
    """Read a folder that holds images and no folders of them. Calibration needs no labels."""
    paths = list_images(name) if as_path(name).is_dir() else []
    if not paths or len(list_images(name, recursive=True)) > len(paths):
        return None
    paths = [paths[row] for row in np.sort(np.random.default_rng(0).permutation(len(paths))[: 4 * CALIBRATION_IMAGES])]
    images = (files := ImageFiles(paths, model.raw_shape[0], model.transform))[:]
    refuse_unreadable(files.failures)
    return Splits(Dataset(images, np.zeros(len(paths), np.float32), task="features"), None, None)


def _comparison(model: Model, data: Dataset, part: str, level: float, *files: bytes) -> Report:
    """Run the float32 file and the int8 one in ONNX Runtime. An output above `level` means yes."""
    fields: dict[str, Any] = {"split": part, "count": len(data)}
    where = f"on {len(data):,} {part} images that did not calibrate"
    before, after = (main_output(content, model, data.images) for content in files)
    if model.task in ("segmentation", "multi_label"):
        same = (
            before.argmax(1) == after.argmax(1) if model.heads.task.picks_one else (before > level) == (after > level)
        )
        fields["agreement"], answers = float(same.mean()), "pixels" if model.heads.task.picks_one else "answers"
        return fields, f"the same for {fields['agreement']:.2%} of the {answers} {where}"
    if model.task == "regression":
        fields["difference"] = float(np.abs(after - before).mean())
        return (
            fields,
            f"the outputs, whose deviation is {before.std(0).mean():.4g}, differ by {fields['difference']:.4g} {where}",
        )
    if model.task != "classification":
        fields["relative_error"] = float(np.linalg.norm(after - before) / (np.linalg.norm(before) or 1))
        return fields, f"the outputs differ by {fields['relative_error']:.2%} of their size {where}"
    best = [each.reshape(len(data), -1).argmax(1) for each in (before, after)]
    fields["agreement"] = float(np.mean(best[0] == best[1]))
    text = f"the same class for {fields['agreement']:.2%}"
    if data.task == "features":
        return fields, f"{text} {where}"
    try:
        labels = model.checked_data(data, model.objective(data)).labels
    except ArgumentError as error:
        note(f"no accuracy: {error}")
        return fields, f"{text} {where}"
    fields["float_accuracy"], fields["accuracy"] = (float(np.mean(each == labels)) for each in best)
    return fields, f"accuracy {fields['float_accuracy']:.2%} before and {fields['accuracy']:.2%} after, {where}; {text}"

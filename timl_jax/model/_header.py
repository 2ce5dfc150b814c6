"""The model file's header: its checksums, its versions, and the migration of old ones."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from timl_jax._errors import FormatError
from timl_jax._files import PathLike
from timl_jax.data import Transform

FORMAT_VERSION = 2
_KEY = "timl_jax"

# A later version may add a key without a new format, if its absence means what files meant before.
# One that is unknown here might change the result, so it is refused.
_OPTIONAL: dict[str, Any] = {"probes": {}, "trained_sizes": [], "old_split": None, "run": None, "key": None}
_KNOWN = {
    "": {"format", "level", "net", "transform", "class_names", "task", "checksum", *_OPTIONAL},
    "task": {"name", "cost", "ignore_label", "head_weights"},
    "transform": {field.name for field in dataclasses.fields(Transform)},
}


def header_metadata(fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Give a file's metadata."""
    whole = json.loads(json.dumps({"format": FORMAT_VERSION, **fields, "checksum": _checksum(tensors, FORMAT_VERSION)}))
    return {_KEY: json.dumps(whole | {"header_checksum": _header_checksum(whole)})}


def read_header(metadata: Mapping[str, str], path: PathLike) -> dict[str, Any]:
    """Check a file's metadata, and give its header as the newest format has it. "format" stays the file's own."""
    if _KEY not in metadata:
        raise FormatError(f"{path} is a safetensors file, but not a timl-jax model")
    fields = json.loads(metadata[_KEY])
    if fields["format"] > FORMAT_VERSION:
        raise FormatError(
            f"{path} has format {fields['format']}, newer than the {FORMAT_VERSION} known here; upgrade timl-jax"
        )
    if fields["format"] == 1 and "header_checksum" not in fields:
        fields = _from_format_1(fields)
    elif fields.pop("header_checksum", None) != _header_checksum(fields):
        raise FormatError(f"{path} is corrupt: its header does not match its checksum")
    for part, known in _KNOWN.items():
        if unknown := set(fields[part] if part else fields) - known:
            raise FormatError(f"{path} uses {min(unknown)!r}, which is newer than this version; upgrade timl-jax")
    return _OPTIONAL | fields


def check_tensors(fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray], path: PathLike) -> None:
    """Refuse tensors that are not those that the header was written for."""
    if fields["checksum"] != _checksum(tensors, fields["format"]):
        raise FormatError(f"{path} is corrupt: its weights do not match their checksum")


def _header_checksum(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _checksum(tensors: Mapping[str, np.ndarray], version: int) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        if version > 1:
            checksum = zlib.crc32(json.dumps([name, tensor.dtype.name, tensor.shape]).encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 said only whether the outputs were class scores, and knew pixels only in 0..1 or 0..255."""
    fields, transform, run = dict(old), dict(old["transform"]), old["run"]
    # A mean and a scale for each channel are the mark of `fit`.
    fitted = np.ndim(transform["mean"]) == np.ndim(transform["scale"]) == 1
    task = None
    if not fields.pop("classifier"):
        on_numbers = run["settings"]["cost"] != "a function" if run else fitted
        task = "regression" if on_numbers else "features"
    if fitted and transform["pixel_max"] is None and np.all(transform["scale"]):
        mean, deviation = np.array(transform["mean"]), 1 / np.abs(transform["scale"])
        # Any other may be a transform that was written by hand, for pixels in 0..1 or 0..255.
        if (mean.all() and (mean < 0.3 * deviation).any()) or mean.min() > 255:
            transform["pixel_range"] = [(mean - 4 * deviation).min(), (mean + 4 * deviation).max()]
    task_fields = {"name": task, "ignore_label": fields.pop("ignore_label")}
    return {"old_split": fields.pop("held_out"), **fields, "task": task_fields, "transform": transform}

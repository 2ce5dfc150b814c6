"""Samples of over 8 bits. Pillow holds them only in grey, and misreads some kinds of TIFF."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from PIL import ExifTags

from timl_jax._errors import FormatError, cure

GREY = frozenset({"1", "L", "LA", "I", "I;16", "I;16L", "I;16B", "I;16N", "F"})

_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
# TIFF's (sample format, bits) that Pillow reads right.
_READABLE = {(_UNSIGNED, 12), (_UNSIGNED, 16), (_SIGNED, 16), (_SIGNED, 32), (_FLOAT, 32)}


def raw_mode(file: Any) -> str:
    """Give Pillow's name for how a PNG or a TIFF lays out its pixels, such as "RGB;16B"."""
    if file.format not in ("PNG", "TIFF") or not file.tile:
        return ""
    arguments = file.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def dtype_of(file: Any) -> np.dtype:
    """Give the dtype that holds a file's values: uint8, uint16 or float32."""
    kind, bits = _tiff_samples(file) if file.format == "TIFF" else (_UNSIGNED, 8)
    if kind != _UNSIGNED or file.mode == "F" or (file.mode == "I" and file.format not in ("PNG", "PPM")):
        return np.dtype(np.float32)
    deep = bits > 8 or file.mode.startswith("I") or ";16" in raw_mode(file) or _ppm_white(file) > 255
    return np.dtype(np.uint16 if deep else np.uint8)


def check_depth(file: Any, path: object, depth: int | None) -> None:
    """Refuse a deep TIFF that would be misread."""
    if file.format != "TIFF":
        return
    in_planes = file.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 and file.mode not in GREY
    inverted = file.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
    advice = "save it as plain grey or RGB of 16 bits, or as grey floats"
    if _tiff_samples(file) not in _READABLE or inverted or (in_planes and file.tile[0].codec_name != "libtiff"):
        raise FormatError(f"{path} has int8 or uint32 samples, or deep ones that are inverted or in planes; {advice}")
    if depth != 8 and file.mode not in GREY and (in_planes or raw_mode(file)[:-4] not in ("RGB", "RGBA", "RGBX")):
        raise FormatError(
            f"{path} has 16-bit samples in planes, in CMYK or premultiplied; {advice}, "
            f"or pass {cure('depth=8', '--depth 8')}"
        )


def samples(file: Any, path: Any, opened: Callable[[Any], AbstractContextManager[Any]]) -> np.ndarray:
    """Give an open file's values as float32 (height, width, channels). `opened` opens it again."""
    if (white := _ppm_white(file)) > 255:
        file.fp.seek(file.tile[0].offset)
        values = np.frombuffer(file.fp.read(6 * file.width * file.height), ">u2")
        return values.reshape(file.height, file.width, 3) * np.float32(65535 / white)
    own = raw_mode(file)
    if file.mode in GREY:
        if own and file.tile[0].codec_name == "libtiff":  # it has put the bytes in this machine's order already
            _repack(file, re.sub("B(?=[FS]$)", "N", own))
        return np.asarray(file, np.float32)[..., None]
    if own == "LA;16B":
        return np.array(_repack(file, "RGBA")).view(">u2").astype(np.float32)
    # Pillow keeps the high byte of each sample, so told the other byte order, it gives the low one.
    order = sys.byteorder[0].upper() if own[-1] == "N" else own[-1]
    with opened(path) as again:
        low = np.array(_repack(again, own[:-1] + ("B" if order == "L" else "L")))
    return np.asarray(file, np.float32) * 256 + low


def _repack(file: Any, mode: str) -> Any:
    file.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:])) for tile in file.tile
    ]
    return file


def _tiff_samples(file: Any) -> tuple[int, int]:
    tags = file.tag_v2
    return tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))[0], tags.get(ExifTags.Base.BitsPerSample, (1,))[0]


def _ppm_white(file: Any) -> int:
    """Give the largest value that a binary colour PPM declares, and 255 for any other file."""
    scaled = file.format == "PPM" and file.mode == "RGB" and file.tile and file.tile[0].codec_name == "ppm"
    return file.tile[0].args[-1] if scaled else 255

"""Image files, decoded by Pillow."""

import contextlib
import io
import math
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL import ExifTags, Image

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Shape
from timl_jax._errors import ArgumentError, FileError, FormatError
from timl_jax._files import PathLike, as_path, reading
from timl_jax.data import _deep
from timl_jax.data._deep import check_depth, raw_mode
from timl_jax.data._framing import Framing
from timl_jax.data._streams import files_under

Depth = Literal[8, 16] | None
ImageSource = PathLike | Image.Image

MAX_PIXELS = 2**28

# Formats that need a plug-in are here too, so that they are refused by name and not skipped.
_SUFFIXES = frozenset(
    """.jpg .jpeg .jpe .jfif .png .bmp .dib .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .pcx .tga .avif .heic .heif
    .jp2 .j2k .jxl""".split()
)
_METADATA = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow's parsers raise on damaged data, beside OSError.
_DAMAGE = (ValueError, SyntaxError, EOFError, TypeError, LookupError, ArithmeticError, struct.error)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def is_image(path: Path) -> bool:
    """Tell whether a file has an image's suffix."""
    return path.suffix.lower() in _SUFFIXES


def is_source(value: object) -> bool:
    """Tell whether a value is a path or a PIL image."""
    return isinstance(value, str | os.PathLike | Image.Image)


def list_images(folder: PathLike, *, recursive: bool = False) -> list[Path]:
    """List a folder's image files, sorted, without hidden files and what operating systems leave behind.

    >>> {path.suffix for path in timl.data.list_images("photos/cat")}
    {'.png'}
    """
    return list(filter(is_image, files_under(as_path(folder), 32 if recursive else 0)))


def read_image(
    path: ImageSource,
    *,
    size: IntOrPair | Framing | None = None,
    resize: bool = True,
    channels: int | None = None,
    depth: Depth = None,
) -> np.ndarray:
    """Read a file or a PIL image upright, as (channels, height, width). Transparent pixels lie on white.

    Args:
        size: (height, width). The image is scaled to cover it, and its centre is cut out.
        resize: if false, an image of another size is refused.
        channels: 1 for grey or 3 for RGB. By default, whichever the file is.
        depth: 8 for uint8 or 16 for uint16, with white kept white. By default the file's own values, as uint8 or
            uint16, or as float32 if they are floats, signed or of 32 bits.

    >>> timl.data.read_image(timl.data.list_images("photos/cat")[0], size=(24, 32), channels=3).shape
    (3, 24, 32)
    """
    check_channels(channels)
    _checks.choice("depth", depth, (None, 8, 16))
    wanted = None if size is None else Framing.of(size)
    if wanted and math.prod(wanted.size) > MAX_PIXELS:
        raise ArgumentError(f"the size {wanted.size} is past the limit of {MAX_PIXELS:,} pixels")
    with opened(path) as file:
        (own_channels, *found), dtype = _describe(file)
        if wanted and wanted.size != tuple(found) and not resize:
            raise ArgumentError(f"{path} is {found[0]}x{found[1]}, not {size}; pass resize=True to scale it")
        if dtype == np.float32 and depth is not None:
            raise FormatError(f"{path} has float, signed or 32-bit samples, which have no known white for {depth} bits")
        if wanted and wanted.is_plain:  # JPEG can decode straight to a half, a quarter or an eighth of its size
            zoom = max(wanted.size[0] / found[0], wanted.size[1] / found[1])
            file.draft(None, (math.ceil(file.width * zoom), math.ceil(file.height * zoom)))
        if dtype != np.uint8:
            check_depth(file, path, depth)
        if dtype != np.uint8 and depth != 8:
            values = _deep_pixels(file, path, channels or own_channels, wanted)
            return values if dtype == np.float32 else np.rint(values).clip(0, 65535).astype(dtype)
        pixels = _eight_bit_pixels(file, channels or own_channels, wanted)
    return pixels * np.uint16(257) if depth == 16 else pixels


def check_channels(channels: int | None) -> None:
    """Refuse a number of channels that no image file gives."""
    if channels not in (None, 1, 3):
        raise ArgumentError(f"image files give 1 or 3 channels, not {channels!r}")


def describe_image(path: ImageSource) -> tuple[Shape, np.dtype]:
    """Read an image's upright (channels, height, width), and the dtype that holds its values, from its header."""
    with opened(path) as file:
        return _describe(file)


def refuse_unreadable(failures: Mapping[Any, FileError]) -> None:
    """Raise one error for all the files that could not be read, if there are any."""
    errors = list(failures.values())
    if len(errors) == 1:
        raise errors[0]
    if errors:
        more = f"; and {len(errors) - 100:,} more" if len(errors) > 100 else ""
        raise FormatError(f"{len(errors):,} images cannot be read: {'; '.join(map(str, errors[:100]))}{more}")


@contextlib.contextmanager
def opened(path: ImageSource) -> Iterator[Image.Image]:
    """Open an image, and report whatever goes wrong in decoding it as one line."""
    if isinstance(path, Image.Image):
        with reading(getattr(path, "filename", "") or "a PIL image", "an image that Pillow can decode", *_DAMAGE):
            copy = path.copy()
        yield copy
        return
    # Given a name, Pillow maps an uncompressed TIFF into memory, and then scrambles a rotated one.
    failures = *_DAMAGE, Image.DecompressionBombError
    with reading(path, "an image that Pillow can decode", *failures) as resolved, resolved.open("rb") as stream:
        try:
            file: Image.Image = Image.open(stream)
        except Image.UnidentifiedImageError:
            file = _opened_past_exif(stream)
        with file:
            yield file


def _opened_past_exif(stream: BinaryIO) -> Image.Image:
    """Open a JPEG whose EXIF resolution is of a type that makes Pillow give up, by hiding that block at first."""
    stream.seek(0)
    content = magic + stream.read() if (magic := stream.read(2)) == b"\xff\xd8" else b""
    start = content.find(b"Exif\0\0")
    try:
        file = Image.open(io.BytesIO(content.replace(b"Exif\0\0", b"Gone\0\0", 1)))
    except Image.UnidentifiedImageError:
        raise ValueError("its format is unknown") from None
    file.info["exif"] = content[start : start + 2**16]
    return file


def _describe(file: Image.Image) -> tuple[Shape, np.dtype]:
    size = file.size if _orientation(file) > 4 else (file.height, file.width)
    grey = file.mode in _deep.GREY or raw_mode(file) == "LA;16B"
    return (1 if grey else 3, *size), _deep.dtype_of(file)


def _orientation(file: Image.Image) -> int:
    """Give the EXIF orientation that is left to undo. Damaged EXIF data has none, and spoils no image."""
    if file.format == "TIFF" or _METADATA.isdisjoint(file.info):  # Pillow turns a TIFF itself
        return 1
    try:
        # PNG's own method would decode the whole image.
        orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)
        orientation = orientation[0] if isinstance(orientation, bytes) else int(orientation)
        return orientation if orientation in _UPRIGHT else 1
    except (OSError, *_DAMAGE):
        return 1


def upright(image: Image.Image, file: Image.Image, framing: Framing | None) -> Image.Image:
    """Turn what was decoded from a file upright, and frame it."""
    if (orientation := _orientation(file)) != 1:
        image = image.transpose(_UPRIGHT[orientation])
    return image if framing is None else framing.picture(image)


def _eight_bit_pixels(file: Image.Image, channels: int, framing: Framing | None) -> np.ndarray:
    image, mode = file, "L" if channels == 1 else "RGB"
    image.load()
    if image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        image = Image.fromarray(((np.asarray(image, np.uint32) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = upright(image if image.mode == mode else image.convert(mode), file, framing)
    planes = b"".join(image.tobytes("raw", band) for band in image.getbands())
    return np.frombuffer(bytearray(planes), np.uint8).reshape(-1, image.height, image.width)


def _deep_pixels(file: Image.Image, path: ImageSource, channels: int, framing: Framing | None) -> np.ndarray:
    """Give the values of an image of over 8 bits as float32."""
    values = _deep.samples(file, path, opened)
    if values.shape[2] in (2, 4):
        values = 65535 - (65535 - values[..., :-1]) * (values[..., -1:] / 65535)
    planes = [values @ _LUMA] if values.shape[2] > channels else np.moveaxis(values, 2, 0)
    pixels = np.stack([np.asarray(upright(Image.fromarray(plane), file, framing)) for plane in planes])
    return np.repeat(pixels, channels // len(pixels), 0)

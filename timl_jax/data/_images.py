"""Image files, decoded by Pillow."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair
from timl_jax._display import progress_bar
from timl_jax._errors import ArgumentError, FormatError
from timl_jax._files import PathLike, as_path, reading
from timl_jax.data._streams import files_under

# Formats that need a plug-in are here too, so that they are refused by name and not skipped.
_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif .heic .heif .jp2 .jxl".split()
)
_GREY = frozenset({"1", "L", "LA", "I", "I;16", "I;16L", "I;16B", "F"})


def list_images(folder: PathLike, *, recursive: bool = False) -> list[Path]:
    """List a folder's image files, sorted, without hidden files and what operating systems leave behind."""
    return [path for path in files_under(as_path(folder), 32 if recursive else 0) if path.suffix.lower() in _SUFFIXES]


def read_image(
    path: PathLike, *, size: IntOrPair | None = None, resize: bool = True, channels: int | None = None
) -> np.ndarray:
    """Read an image upright, as uint8 (channels, height, width).

    16-bit samples are scaled to 8 bits, and transparent pixels lie on white.

    Args:
        size: (height, width). The image is scaled to cover it, and its centre is cut out.
        resize: if false, an image of another size is refused.
        channels: 1 for grey or 3 for RGB. By default, whichever the file is.
    """
    _checks.choice("channels", channels, (None, 1, 3))
    wanted = None if size is None else _checks.pair("size", size)
    with _opened(path) as file:
        found_channels, found = _describe(file)
        if wanted not in (None, found) and not resize:
            raise ArgumentError(f"{path} is {found[0]}x{found[1]}, not {size}; pass resize=True to scale it")
        if wanted is not None:  # JPEG can decode straight to a half, a quarter or an eighth of its size
            zoom = max(wanted[0] / found[0], wanted[1] / found[1])
            file.draft(None, (math.ceil(file.width * zoom), math.ceil(file.height * zoom)))
        ImageOps.exif_transpose(file, in_place=True)
        image = _eight_bit(file, path, "L" if (channels or found_channels) == 1 else "RGB")
        if wanted not in (None, (image.height, image.width)) and wanted:
            image = ImageOps.fit(image, wanted[::-1], Image.Resampling.BILINEAR)
        planes = b"".join(image.tobytes("raw", band) for band in image.getbands())
    return np.frombuffer(bytearray(planes), np.uint8).reshape(-1, image.height, image.width)


def describe_image(path: PathLike) -> tuple[int, Pair]:
    """Read an image's channels and upright size from its header."""
    with _opened(path) as file:
        return _describe(file)


def read_into(images: np.ndarray, paths: Sequence[PathLike], progress: bool = False) -> np.ndarray:
    """Fill an NCHW array from files, on every core. Pillow lets go of the interpreter while it decodes."""

    def read(rows: range) -> int:
        for row in rows:
            images[row] = read_image(paths[row], size=images.shape[2:], channels=images.shape[1])
        return len(rows)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32))
    try:
        with progress_bar(progress, total=len(paths), desc="reading", unit="image", delay=1) as bar:
            for count in pool.map(read, (range(len(paths))[start : start + 8] for start in range(0, len(paths), 8))):
                bar.update(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return images


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    failures = ValueError, SyntaxError, EOFError, Image.DecompressionBombError
    with reading(path, "an image that Pillow can decode", *failures) as resolved, Image.open(resolved) as file:
        yield file


def _describe(file: Image.Image) -> tuple[int, Pair]:
    sideways = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return 1 if file.mode in _GREY else 3, file.size if sideways else (file.height, file.width)


def _eight_bit(image: Image.Image, path: PathLike, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise FormatError(f"{path} has {values.dtype} samples of no known range; pass them to Dataset as floats")
        image = Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

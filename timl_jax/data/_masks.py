"""Reading images with their masks. What a mask's values mean is decided once, from all of them."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from timl_jax import _tasks
from timl_jax._display import dimensions, note, palette
from timl_jax._errors import FormatError
from timl_jax.data._dataset import Splits
from timl_jax.data._decoding import Decoder, in_splits, on_every_core
from timl_jax.data._framing import Framing
from timl_jax.data._image_cache import Allocate
from timl_jax.data._images import describe_image, opened, upright
from timl_jax.data._pairs import Folders, note_the_rest, paired_files

_WHITE = 255
_MOST_VALUES, _LARGEST_NUMBER = 256, 4095
_GREY = 0x010101


class _Contents(NamedTuple):
    """The pixels of each value in a mask, and each value's colour as 0xRRGGBB. A deep mask has no colours."""

    counts: dict[int, int]
    colours: dict[int, int]
    mode: str
    is_lossy: bool

    @property
    def is_palette(self) -> bool:
        return self.mode == "P"

    @property
    def is_grey(self) -> bool:
        return all(colour == (colour & _WHITE) * _GREY for colour in self.colours.values())


class _Legend(NamedTuple):
    """The classes' names, the label of each value or colour, and the label that is none."""

    names: tuple[str, ...]
    labels: Mapping[int, int]
    by_colour: bool = False
    ignored: int | None = None


def read_masks(folders: Folders, decoder: Decoder) -> Splits:
    """Read each split's images, and their masks at the same size."""
    note_the_rest(decoder.source, folders)
    pairs = {split: paired_files(*each) for split, each in folders.items()}
    paths, masks = zip(*(pair for each in pairs.values() for pair in each), strict=True)
    found: dict[int, _Contents] = {}
    on_every_core(lambda row: found.update({row: _contents(masks[row], paths[row])}), len(masks), decoder.progress)
    legend, images = _legend([found[row] for row in range(len(masks))], masks), decoder.images(paths)
    framing = Framing.of(decoder.size or images.shape[2:])

    def decode(allocate: Allocate) -> np.ndarray:
        labels = allocate((len(masks), *framing.size), np.min_scalar_type(len(legend.names) - 1))

        def read(row: int) -> None:
            labels[row] = _labels(masks[row], found[row], legend, framing)

        on_every_core(read, len(masks), decoder.progress)
        return labels

    labels, sizes = decoder.kept(("masks", framing), masks, decode), {name: len(each) for name, each in pairs.items()}
    meaning = {"class_names": legend.names, "task": "segmentation", "ignore_label": legend.ignored}
    return in_splits(sizes, images, labels, paths, **meaning)


def as_picture(labels: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Draw a mask in the form that its classes' names came from, so that it reads back as the same classes."""
    if all(re.fullmatch("#[0-9a-f]{6}", name) for name in names):
        return Image.fromarray(np.array([list(bytes.fromhex(name[1:])) for name in names], np.uint8)[labels])
    levels = [int(name) for name in names if re.fullmatch("[0-9]{1,5}", name) and int(name) < 2**16]
    if len(levels) == len(names) and levels != list(range(len(names))):
        return Image.fromarray(np.array(levels, np.min_scalar_type(max(levels)))[labels])
    image = Image.fromarray(labels)
    if labels.dtype == np.uint8:
        image.putpalette(palette(_MOST_VALUES).tobytes())
    return image


def _plain(file: Image.Image) -> Image.Image:
    """Give a mask as a palette, grey levels, whole numbers or RGB. What is transparent is background."""
    if file.mode.startswith("I") or file.mode == "F":
        return file.convert("F")
    if file.mode in ("P", "L", "1"):
        return file if file.mode == "P" else file.convert("L")
    drawn = file.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", file.size, "black"), drawn).convert("RGB")
    alpha = drawn.getchannel("A")
    if flat.getbbox() is None and alpha.getextrema()[0] == 0:  # black paint on a clear layer
        return alpha
    return flat


def _contents(path: Path, image: Path) -> _Contents:
    own, wanted = (describe_image(each)[0][1:] for each in (path, image))
    if own != wanted and not _tasks.in_proportion(own, wanted):
        raise FormatError(f"{path} is {dimensions(own)}, but its image is {dimensions(wanted)}; give them one shape")
    with opened(path) as file:
        mask, lossy = _plain(file), file.format == "JPEG"
        if mask.mode == "F":
            values, pixels = np.unique(np.asarray(mask), return_counts=True)
            if not ((values >= 0) & (values < 2**16) & (values == np.rint(values))).all():
                raise FormatError(f"{path} has values such as {values[0]:g} and {values[-1]:g}, and not class numbers")
            return _Contents(dict(zip(values.astype(int).tolist(), pixels.tolist(), strict=True)), {}, "F", False)
        if (found := mask.getcolors(_MOST_VALUES)) is None:
            raise FormatError(f"{path} has over {_MOST_VALUES} colours; save masks as PNG, with one colour a class")
        counts = {value if isinstance(value, int) else int(_packed(np.array(value))): n for n, value in found}
        colours = {value: value * (_GREY if mask.mode == "L" else 1) for value in counts}
        if mask.mode == "P":
            table = _packed(np.reshape([*(mask.getpalette() or ()), *[0] * 768][:768], (256, 3)))
            colours = {value: int(table[value]) for value in counts}
        return _Contents(counts, colours, mask.mode, lossy)


def _packed(rgb: np.ndarray) -> np.ndarray:
    return rgb.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)


def _legend(found: Sequence[_Contents], paths: Sequence[Path]) -> _Legend:
    painted = {pair for each in found if each.is_palette for pair in each.colours.items()}
    # A program that packs each file's palette gives one colour several numbers, and only the colours can be trusted.
    renumbered = len({value for value, _ in painted}) < len(painted)
    in_rgb = any(each.mode == "RGB" for each in found)
    counts, by_colour = collections.Counter[int](), renumbered or in_rgb or _mixes_forms(found, painted)
    for each in found:
        for value, pixels in each.counts.items():
            counts[each.colours.get(value, value * _GREY) if by_colour else value] += pixels
    if by_colour and not all(each.is_grey for each in found):
        if len(counts) >= _MOST_VALUES or any(each.is_lossy for each in found):
            raise _blurred(found, paths, len(counts))
        return _in_order({colour: f"#{colour:06x}" for colour in counts})._replace(by_colour=True)
    unit = _GREY if by_colour else 1
    legend = _of_levels({value // unit: pixels for value, pixels in counts.items()}, found, paths)
    return legend._replace(labels={value * unit: label for value, label in legend.labels.items()}, by_colour=by_colour)


def _mixes_forms(found: Sequence[_Contents], painted: set[tuple[int, int]]) -> bool:
    """Tell whether some masks are grey levels that others hold as the colours of a palette, as GIFs do."""
    levels = {colour for each in found if not each.is_palette for colour in each.colours.values()}
    return any(colour in levels and colour != value * _GREY for value, colour in painted)


def _of_levels(counts: Mapping[int, int], found: Sequence[_Contents], paths: Sequence[Path]) -> _Legend:
    """Read numbers as black and white, as classes that count from 0, or as one level a class. White may mean none."""
    others = sorted(counts.keys() - {_WHITE})
    soft = any(each.is_lossy for each in found) or (_WHITE in counts and len(others) > 16 and 200 < others[-1] < _WHITE)
    if soft and not all(each.is_palette for each in found):
        sharp = sum(pixels for value, pixels in counts.items() if not 32 <= value < 224)
        if sharp < 0.9 * sum(counts.values()) or max(counts) < 224:
            raise _blurred(found, paths, len(counts))
        note("the masks are black and white with soft edges, so they are cut at half")
        return _Legend(("0", "1"), {value: int(value > 127) for value in counts})
    if others in ([], [0]):
        return _Legend(("0", "1"), {0: 0, _WHITE: 1})
    numbered = len(others) > others[-1] / 4 or all(each.is_palette for each in found)
    ignored = _WHITE if _WHITE in counts and others[-1] < (_WHITE if numbered else 64) else None
    if ignored:
        note(f"the masks' value {_WHITE}, beside classes up to {others[-1]}, marks pixels to ignore")
    if not numbered or others[-1] > _LARGEST_NUMBER:
        if len(counts) >= _MOST_VALUES:
            raise _blurred(found, paths, len(counts))
        names, labels, *_ = _in_order({value: str(value) for value in counts if value != ignored})
        return _Legend(names, {_WHITE: _WHITE, **labels}, ignored=ignored)
    return _Legend(tuple(map(str, range(others[-1] + 1))), {value: value for value in counts}, ignored=ignored)


def _in_order(names: Mapping[int, str]) -> _Legend:
    values = sorted(names)
    return _Legend(tuple(names[value] for value in values), {value: label for label, value in enumerate(values)})


def _blurred(found: Sequence[_Contents], paths: Sequence[Path], values: int) -> FormatError:
    worst = max(range(len(found)), key=lambda row: (found[row].is_lossy, len(found[row].counts)))
    return FormatError(
        f"the masks have {values:,} values, as if compressed or smoothed, and {paths[worst]} has "
        f"{len(found[worst].counts):,}; save them as PNG, with one value a class"
    )


def _labels(path: Path, contents: _Contents, legend: _Legend, framing: Framing) -> np.ndarray:
    with opened(path) as file:
        pixels = np.asarray(upright(_plain(file), file, None))
    pixels = pixels[np.ix_(*framing.nearest((pixels.shape[0], pixels.shape[1])))]
    values = sorted(contents.counts)
    keys = [contents.colours.get(value, value * _GREY) for value in values] if legend.by_colour else values
    labels = np.array([legend.labels[key] for key in keys])
    return labels[np.searchsorted(values, _packed(pixels) if pixels.ndim == 3 else pixels)]

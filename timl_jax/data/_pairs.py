"""Which folders hold images and their masks, and which mask is whose. No file is opened."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path

from timl_jax._display import listing, note
from timl_jax._errors import FormatError, MissingFileError, cure
from timl_jax.data._images import list_images
from timl_jax.data._streams import folders_in
from timl_jax.data._tree import composed, split_of

_IMAGES = frozenset("images image imgs img photos pictures frames inputs jpegimages".split())
_MASKS = frozenset("masks mask labels annotations segmentations segmentationclass groundtruth gt".split())
_ENDING = re.compile(r"[ _.-](mask|label|seg|segmentation|gt)s?$")
_ORDER = ("train", "validation", "test")
_DEPTH = 3

Folders = dict[str, tuple[Path, Path]]


def paired_folders(root: Path, depth: int = _DEPTH) -> Folders:
    """Give each split's folders of images and of masks, or nothing if this is another kind of data set."""
    below = folders_in(root)
    roles = {folder: _role(folder.name) for folder in below}
    found: Folders = {}
    for masks, (split, word) in roles.items():
        if word not in _MASKS or not list_images(masks, recursive=True):  # they may be boxes, as text
            continue
        beside = [
            each for each, (own, name) in roles.items() if own == split and (name in _IMAGES or (own and not name))
        ]
        if len(beside) > 1 or (beside and (split or "train") in found):
            names = listing([each.name for each in below])
            raise FormatError(f"cannot tell which of {names} in {root} are the images and the masks; keep one of each")
        if beside:
            found |= {split: (beside[0], masks)} if split else _by_split(beside[0], masks)
    if not found and depth:
        if len(below) == 1 and not roles[below[0]][0]:  # what unpacking an archive leaves
            return paired_folders(below[0], depth - 1)
        inner = {roles[each][0]: paired_folders(each, 0) for each in below if roles[each][0]}
        found = {split: own["train"] for split, own in inner.items() if list(own) == ["train"]}
    for folder in below if found else ():
        if not any(used.is_relative_to(folder) for pair in found.values() for used in pair):
            _leave(folder)
    return {split: found[split] for split in _ORDER if split in found}


def _role(name: str) -> tuple[str, str]:
    split, words = split_of(name)
    return split, words.replace(" ", "")


def _by_split(images: Path, masks: Path) -> Folders:
    """Step into `images/train` and `masks/train`, if the folders are laid out so."""
    of_images, of_masks = ({split_of(each.name)[0]: each for each in folders_in(root)} for root in (images, masks))
    if not of_masks or "" in of_masks or "" in of_images or len(of_masks) < len(folders_in(masks)):
        return {"train": (images, masks)}
    for split in of_images.keys() - of_masks.keys():
        _leave(of_images[split])
    if lacking := of_masks.keys() - of_images.keys():
        raise MissingFileError(f"{of_masks[min(lacking)]} has no folder of images in {images}")
    return {split: (of_images[split], of_masks[split]) for split in of_masks}


def _leave(folder: Path) -> None:
    if count := len(list_images(folder, recursive=True)):
        note(f"left out {folder} ({count:,} images): it is not one of a pair of images and masks")


def paired_files(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    """Pair each image with the mask of its name, whatever the suffix, and with or without an ending like `_mask`."""
    own, theirs = _by_name(images), _by_name(masks)
    theirs = {_ENDING.sub("", name): mask for name, mask in theirs.items() if name not in own} | {
        name: mask for name, mask in theirs.items() if name in own
    }
    # "cat.jpg.png" is the mask of "cat.jpg".
    found = {image: theirs.get(name) or theirs.get(name + image.suffix.casefold()) for name, image in own.items()}
    lacking = [str(image.relative_to(images)) for image, mask in found.items() if mask is None]
    if len(lacking) == len(found):
        advice = cure('classes="outer"', "--classes outer")
        raise FormatError(
            f"no image in {images} has a mask of its name in {masks}; if these are classes, pass {advice}"
        )
    if lacking:
        raise MissingFileError(f"{masks} has no mask for {listing(lacking, 5)}; add one, or move the image away")
    if spare := sorted(set(list_images(masks, recursive=True)) - set(found.values())):
        note(f"left out {len(spare):,} masks that have no image, such as {spare[0]}")
    return [(image, mask) for image, mask in found.items() if mask]


def _by_name(folder: Path) -> Mapping[str, Path]:
    files = collections.defaultdict(list)
    for file in list_images(folder, recursive=True):
        files[composed(file.relative_to(folder).with_suffix("").as_posix()).casefold()].append(file)
    for first, *others in files.values():
        if others:
            raise FormatError(f"{first} and {others[0].name} have one name, so images and masks cannot be paired")
    return {name: found[0] for name, found in sorted(files.items())}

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

_IMAGES = re.compile(r"(jpeg)?(image|img|photo|picture|frame|input|original|rgb)s?( dir)?")
_MASKS = re.compile(
    r"(mask|label|ann|annot|annotation|seg|segmentation|trimap|ground ?truth|gt)s?( (dir|png|class|masks?|maps?))?"
)
_ENDING = re.compile(r"[ _.-](mask|label|l|seg|segmentation|gt)s?$")
_BEGINNING = re.compile(r"(?<![^/])(image|img|mask|label|seg|gt)[ _.-]?")
_ORDER = ("train", "validation", "test")
_DEPTH = 3

Folders = dict[str, tuple[Path, Path]]


def paired_folders(root: Path, depth: int = _DEPTH) -> Folders:
    """Give each split's folders of images and of masks, or nothing if this is another kind of data set."""
    roles = {folder: _role(folder.name) for folder in folders_in(root)}
    found: Folders = {}
    for masks, (split, words) in roles.items():
        if not _MASKS.fullmatch(words):
            continue
        peers = {each: name for each, (own, name) in roles.items() if own == split}
        beside = [each for each, name in peers.items() if _IMAGES.fullmatch(name) or (split and not name)]
        if not (beside and list_images(masks, recursive=True)):  # labels may be text
            continue
        if len(beside) > 1 or (split or "train") in found:
            names = listing([each.name for each in roles])
            raise FormatError(f"cannot tell which of {names} in {root} are the images and the masks; keep one of each")
        found |= {split: (beside[0], masks)} if split else _by_split(beside[0], masks)
    if depth and len(roles) == 1 and not next(iter(roles.values()))[0]:  # what unpacking an archive leaves
        return paired_folders(next(iter(roles)), depth - 1)
    for folder, (split, _) in roles.items():
        if depth and split and split not in found and list(inner := paired_folders(folder, 0)) == ["train"]:
            found[split] = inner["train"]
    return {split: found[split] for split in _ORDER if split in found}


def note_the_rest(root: Path, folders: Folders) -> None:
    """Say how many images are in none of these folders."""
    used = [folder for pair in folders.values() for folder in pair]
    if rest := [file for file in list_images(root, recursive=True) if not any(map(file.is_relative_to, used))]:
        note(f"left out {len(rest):,} images that are in no pair of folders of images and masks, such as {rest[0]}")


def _role(name: str) -> tuple[str, str]:
    return split_of(re.sub("^(train|val|test)(?=annot)", r"\1_", name))


def _by_split(images: Path, masks: Path) -> Folders:
    """Step into `images/train` and `masks/train`, if the folders are laid out so."""
    of_images, of_masks = ({split_of(each.name)[0]: each for each in folders_in(root)} for root in (images, masks))
    if not of_masks or "" in of_masks or "" in of_images or len(of_masks) < len(folders_in(masks)):
        inner = [each for each in folders_in(masks) if _MASKS.fullmatch(_role(each.name)[1])]  # annotations/trimaps
        return {"train": (images, inner[0] if len(inner) == 1 and not list_images(masks) else masks)}
    if lacking := of_masks.keys() - of_images.keys():
        raise MissingFileError(f"{of_masks[min(lacking)]} has no folder of images in {images}")
    return {split: (of_images[split], of_masks[split]) for split in of_masks}


def paired_files(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    """Pair each image with the mask of its name, whatever the suffix, and with or without an ending like `_mask`."""
    own, theirs = _by_name(images), _by_name(masks)
    theirs = {_ENDING.sub("", name): mask for name, mask in theirs.items() if name not in own} | {
        name: mask for name, mask in theirs.items() if name in own
    }
    # "cat.jpg.png" is the mask of "cat.jpg".
    found = {image: theirs.get(name) or theirs.get(name + image.suffix.casefold()) for name, image in own.items()}
    if not any(found.values()):  # img_1 and mask_1
        bare = {_BEGINNING.sub("", name): mask for name, mask in theirs.items()}
        found = {image: bare.get(_BEGINNING.sub("", name)) for name, image in own.items()}
    lacking = [str(image.relative_to(images)) for image, mask in found.items() if mask is None]
    if len(lacking) == len(found):
        advice = cure('classes="outer"', "--classes outer")
        raise FormatError(
            f"no image in {images} has a mask of its name in {masks}; if these are classes, pass {advice}"
        )
    if lacking and masks.name == "SegmentationClass":  # Pascal VOC has masks for only some of its images
        note(f"left out {len(lacking):,} images that have no mask in {masks}")
    elif lacking:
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

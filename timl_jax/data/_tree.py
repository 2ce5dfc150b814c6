"""Which folders of a tree are splits, and which are classes. No file is opened."""

import collections
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from timl_jax._display import listing, note
from timl_jax._errors import FormatError, MissingFileError, cure
from timl_jax.data._classes import as_text, matches
from timl_jax.data._images import is_image
from timl_jax.data._streams import files_under

ClassLevel = Literal["outer", "inner", "both"]
Labelled = list[tuple[str, Path]]

SPLITS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}


class Folder(NamedTuple):
    """A folder's own images, and the folders in it that hold any, in the order of their names."""

    path: Path
    images: list[Path]
    folders: dict[str, Folder]

    @classmethod
    def of(cls, path: Path, files: Sequence[Path]) -> Folder:
        """Arrange the files below `path`."""
        depth, own, below = len(path.parts), list[Path](), collections.defaultdict[str, list[Path]](list)
        for file in files:
            (own if len(file.parts) == depth + 1 else below[file.parts[depth]]).append(file)
        folders: dict[str, Folder] = {}
        for name in sorted(below, key=composed):
            if (key := as_text(composed(name))) in folders:
                raise FormatError(
                    f"{path} has two folders called {key!r}, with accents encoded differently; merge them"
                )
            folders[key] = cls.of(path / name, below[name])
        return cls(path, own, folders)

    @property
    def all_images(self) -> list[Path]:
        """The images at any depth, in an order that is the same on every system."""
        parts = {name: folder.all_images for name, folder in self.folders.items()}
        for image in self.images:
            parts.setdefault(composed(image.name), []).append(image)
        return [image for name in sorted(parts) for image in parts[name]]

    @property
    def groups_folders(self) -> bool:
        """Whether this might hold classes: most of its images are in folders, of which it has several."""
        if len(self.folders) == 1 and not self.images:
            return next(iter(self.folders.values())).groups_folders
        return len(self.folders) > 1 and 2 * len(self.images) < len(self.all_images)


def composed(name: str) -> str:
    """Give a name's accents in one form: macOS stores them decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


def find_classes(root: Path, level: ClassLevel | None) -> tuple[list[str], dict[str, Labelled]]:
    """Give the class names, and (class, file) for each split. Whatever is left out is said."""
    files = files_under(root, 32)
    tree = Folder.of(root, list(filter(is_image, files)))
    if not tree.folders:
        if tree.images:
            raise FormatError(
                f"{root} has images but no class folders; name the folder that holds one folder a class, or a table"
            )
        raise MissingFileError(f"{root} holds no data set: no class folders of images, no IDX and no CIFAR files")
    tree = _unwrapped(tree, level)
    splits = _splits(tree, level)
    first, *others = splits
    if splits[first] is not tree:
        _leave_other_files(tree, files)
    found = {first: _classes(_unwrapped(splits[first], level), level, files)}
    bare = [file for file in files if "." not in file.name and (file.parent != root or not file.exists())]
    if bare := [file for file in bare if not file.name.isupper()]:  # such as README
        note(f"left out {len(bare):,} files or broken links that have no suffix, such as {bare[0]}")
    names = sorted({name for name, _ in found[first]})
    for split in others:
        if labelled := _matched(splits[split], names, level, files):
            found[split] = labelled
    return names, found


def _unwrapped(folder: Folder, level: ClassLevel | None, classes: Sequence[str] = ()) -> Folder:
    """Step into the one folder that unpacking an archive leaves around everything."""
    while len(folder.folders) == 1:
        ((name, inner),) = folder.folders.items()
        levels = inner.folders.values()
        deep = any(each.folders for each in levels) if level in ("inner", "both") else bool(levels)
        if (
            not deep
            or 2 * len(inner.images) > len(inner.all_images)
            or name.lower() in SPLITS
            or matches([name], classes)
        ):
            break
        _leave_loose_images(folder)
        folder = inner
    return folder


def split_of(name: str) -> tuple[str, str]:
    """Give the split that a folder such as "Train", "seg_test" or "valImages" names, or "", and its other words."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    split = next((SPLITS[word] for word in words if word in SPLITS), "")
    return split, " ".join(word for word in words if word not in SPLITS)


def _splits(tree: Folder, level: ClassLevel | None) -> dict[str, Folder]:
    """Give the folder of each split that has class folders, training first. A tree without splits is all training."""
    kinds = {name: split_of(name)[0] for name in tree.folders}
    nested = [name for name, kind in kinds.items() if kind and tree.folders[name].folders]
    found = {kinds[name]: tree.folders[name] for name in nested}
    # "freight_train" and "crash_test" are classes, but "train" and "test", or "seg_train" and "seg_test", are splits.
    stems = [split_of(name)[1] for name, kind in kinds.items() if kind]
    alike = len(set(stems)) == 1 or "" in stems or any(folder.groups_folders for folder in found.values())
    only_splits = alike and len(set(kinds.values()) - {""}) == len(kinds)
    if only_splits and len(kinds) > 1 and "train" in kinds.values() and "train" not in found:
        raise FormatError(f"the splits in {tree.path} have no class folders; put each class in a folder of its own")
    several = len(found) > 1 and alike
    if not several and not (found and (only_splits or stems.count("") > 1)):
        bare = [name for name in nested if not split_of(name)[1] and tree.folders[name].groups_folders]
        if bare and level is None:
            advice, classes = cure('pass classes="outer"', "pass --classes outer"), listing(list(kinds), 4)
            raise FormatError(
                f"cannot tell whether {bare[0]!r} in {tree.path} is a split, or one of the classes {classes}; "
                f"name the splits train, val and test, or read {tree.folders[bare[0]].path} alone, or {advice}"
            )
        return {"train": tree}
    if len(found) < len(nested):
        raise FormatError(
            f"cannot tell the splits of {tree.path} from {listing(nested)}; name them train, val and test"
        )
    _leave_loose_images(tree)
    for name in kinds:
        if name not in nested:
            _leave(tree.folders[name], "it has no class folders" if kinds[name] else "it is not train, val or test")
    return {split: found[split] for split in ("train", "validation", "test") if split in found}


def _classes(folder: Folder, level: ClassLevel | None, files: Sequence[Path]) -> Labelled:
    """Label a split's images by their folders."""
    grouping = [name for name, inner in folder.folders.items() if inner.groups_folders]
    if grouping and level is None:
        inner = list(folder.folders[grouping[0]].folders)
        tops, both = listing(list(folder.folders), 4), f"{grouping[0]}/{inner[0]}"
        advice = cure('classes="outer", "inner" or "both"', "--classes outer, inner or both")
        raise FormatError(
            f"cannot tell whether the classes in {folder.path} are the outer folders ({tops}), the inner ones "
            f"({listing(inner, 4)}) or both ({both!r}); pass {advice}"
        )
    _leave_loose_images(folder)
    _leave_other_files(folder, files)
    labelled: Labelled = []
    for name, outer in folder.folders.items():
        if level in (None, "outer") or not outer.folders:
            labelled += [(name, image) for image in outer.all_images]
            continue
        _leave_loose_images(outer)
        for own, deeper in outer.folders.items():
            labelled += [(own if level == "inner" else f"{name}/{own}", image) for image in deeper.all_images]
    return labelled


def _matched(folder: Folder, names: Sequence[str], level: ClassLevel | None, files: Sequence[Path]) -> Labelled:
    """Label a later split by the first one's classes, or leave it out if it has no labels."""
    inner = _unwrapped(folder, level, names)
    labelled = _classes(inner, level or "outer", files)
    own = list(dict.fromkeys(name for name, _ in labelled))
    found: Mapping[str, str] = matches(own, names)
    if len(own) == 1 and not found:
        _leave(folder, f"its one folder, {own[0]!r}, is no class, so it has no labels")
        return []
    if unknown := [name for name in own if name not in found]:
        raise FormatError(
            f"{inner.path} has the classes {listing(unknown)}, but the training classes are {listing(names)}; "
            "rename those folders, or move them away"
        )
    return [(found[name], image) for name, image in labelled]


def _leave(folder: Folder, reason: str) -> None:
    note(f"left out {folder.path} ({len(folder.all_images):,} images): {reason}")


def _leave_loose_images(folder: Folder) -> None:
    if folder.images:
        note(f"left out {len(folder.images):,} images in {folder.path}: they are in no class folder")


def _leave_other_files(folder: Folder, files: Sequence[Path]) -> None:
    """Name the folders that would be classes or splits, if their files were of a known format."""
    depth, known = len(folder.path.parts), {inner.path.name for inner in folder.folders.values()}
    below = (file for file in files if len(file.parts) > depth + 1 and file.parts[depth] not in known)
    for name, file in {file.parts[depth]: file for file in below if file.is_relative_to(folder.path)}.items():
        note(f"left out {folder.path / name}: its files, such as {file.name}, have no image's suffix")

"""Class names, and how those of one list are found in another."""

import collections
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from timl_jax._display import listing
from timl_jax._errors import ArgumentError, cure


def checked_names(class_names: Sequence[str] | None) -> tuple[str, ...] | None:
    """Return class names as distinct strings."""
    if class_names is None:
        return None
    names = () if isinstance(class_names, str | int) else tuple(map(as_text, class_names))
    if not names or len(set(names)) != len(names):
        raise ArgumentError(f"class names must be a list of distinct names, got {class_names!r:.200}")
    return names


def as_text(name: object) -> str:
    r"""Give a name that can be printed, drawn and saved. A byte that is not UTF-8 is spelled out.

    >>> print(as_text(b"caf\xe9"))
    caf\xe9
    """
    text = name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name)
    return re.sub(r"[\ud800-\udfff]", lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def matches(names: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Pair names with known ones: exactly, or else but for case, separators and leading zeros, if only one fits."""
    exact = set(names) & set(known)
    ours, theirs = (collections.defaultdict[str, list[str]](list) for _ in range(2))
    for groups, each in ((ours, names), (theirs, known)):
        for name in each:
            groups[loosely(name)].append(name)
    loose = {own[0]: theirs[key][0] for key, own in ours.items() if len(own) == len(theirs[key]) == 1}
    return loose | {name: name for name in exact}


def loosely(name: str) -> str:
    """Give a name without its case, its kind of separators and a number's leading zeros."""
    spaced = re.sub(r"(?<=\S)[\s_-]+(?=\S)", " ", unicodedata.normalize("NFC", name).casefold().strip())
    return re.sub(r"^0+(?=[0-9]+$)", "", spaced)


def places_among(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """Give the place of each of a data set's classes among a model's."""
    found, places = matches(names, known), {name: place for place, name in enumerate(known)}
    if unknown := [name for name in names if name not in found]:
        advice = cure("use model.with_classes(names)", "pass it to `timl train` as --net")
        raise ArgumentError(
            f"the model does not know the classes {listing(unknown)}; it has {listing(known)}. "
            f"To train it on new classes, {advice}"
        )
    return [places[found[name]] for name in names]


def numbered(names: Sequence[str], outputs: int) -> list[str] | None:
    """If these names are numbers of a net's outputs, as folders 0 to 11 are, name every output."""
    numbers = [str(number) for number in range(outputs)]
    found = matches(names, numbers)
    if len(found) < len(names) or not _are_sorted(names):
        return None
    own = {number: name for name, number in found.items()}
    return [own.get(number, number) for number in numbers]


def for_unnamed_outputs(names: Sequence[str], outputs: int) -> Sequence[str]:
    """Put a data set's classes in the order of a model that has no names for them, where that order is certain."""
    if by_number := numbered(names, outputs):
        return by_number
    natural = sorted(names, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), name))
    in_doubt = len(names) != outputs or list(names) != natural or all(name.isdecimal() for name in names)
    if _are_sorted(names) and in_doubt:
        raise _uncertain(names, outputs)
    return names


def confirm_order(names: Sequence[str], outputs: int, labels: np.ndarray, predictions: np.ndarray) -> None:
    """Refuse the order of sorted folders, which is only a custom, if the model's answers show that it has another."""
    if not _are_sorted(names) or (numbered(names, outputs) and "0" in map(loosely, names)):
        return
    (own, answers), counts = np.unique([labels, predictions], axis=1, return_counts=True)
    # Pair classes with outputs, the most frequent pairs first.
    paired, taken, right = set(), set(), 0
    for place in np.argsort(-counts, kind="stable"):
        if own[place] not in paired and answers[place] not in taken:
            paired.add(own[place])
            taken.add(answers[place])
            right += int(counts[place])
    gain, total = right - np.count_nonzero(labels == predictions), len(labels)
    if gain > 0.1 * total + (0 if right >= 0.8 * total else 2 * math.sqrt(total)):
        raise _uncertain(names, outputs)


def _uncertain(names: Sequence[str], outputs: int) -> ArgumentError:
    advice = cure("dataclasses.replace(model, class_names=names)", "`timl convert IN OUT --class-names NAME ...`")
    return ArgumentError(
        f"the model has no class names, so it is not certain which of its {outputs} outputs are {listing(names)}; "
        f"number the classes from 0, or name the outputs in order with {advice}"
    )


def _are_sorted(names: Sequence[str]) -> bool:
    """Folders are numbered by the order of their names. Any other order was someone's choice, and is trusted."""
    return list(names) == sorted(names)

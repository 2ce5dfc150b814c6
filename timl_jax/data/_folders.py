"""Reading trees of class folders."""

import numpy as np

from timl_jax import _checks
from timl_jax._checks import IntOrPair
from timl_jax._files import PathLike, as_path
from timl_jax.data._dataset import Splits
from timl_jax.data._decoding import Decoder, in_splits
from timl_jax.data._framing import Framing
from timl_jax.data._images import Depth
from timl_jax.data._tree import ClassLevel, find_classes


def read_image_folder(
    folder: PathLike,
    *,
    size: IntOrPair | Framing | None = None,
    channels: int | None = None,
    depth: Depth = None,
    classes: ClassLevel | None = None,
    cache: PathLike | None = None,
    progress: bool = True,
) -> Splits:
    """Read `folder/class/image`, or such a tree under each of `train`, `val` and `test`.

    The classes are those of the training split. A line on stderr names each folder that is left out.

    Args:
        size: as for `read_image`. By default the size that all images share, up to 1024 a side; otherwise a
            square of their median shorter side, up to 224.
        channels: 1 or 3. By default 1 only if every image is grey.
        depth: as for `read_image`. By default 16 bits if any image has them.
        classes: for `folder/a/b/image`, whether the class is the "outer" folder `a`, the "inner" one `b`, or "both",
            `a/b`. It is needed where a folder holds several others.
        cache: a folder in which to keep the decoded images. They are then memory-mapped, and decoded again
            only when a file changes.
        progress: whether to show a bar if reading takes over a second.

    >>> timl.data.read_image_folder("photos", size=32).train.class_names
    ('cat', 'dog')
    """
    _checks.choice("classes", classes, (None, "outer", "inner", "both"))
    decoder = Decoder(as_path(folder), size, channels, depth, cache, progress)
    class_names, splits = find_classes(decoder.source, classes)
    names, paths = zip(*(entry for entries in splits.values() for entry in entries), strict=True)
    numbers = {name: number for number, name in enumerate(class_names)}
    labels = np.array([numbers[name] for name in names], np.int32)
    sizes = {split: len(entries) for split, entries in splits.items()}
    return in_splits(sizes, decoder.images(paths), labels, paths, class_names=class_names)

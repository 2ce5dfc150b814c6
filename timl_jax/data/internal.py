"""What the other packages use of `data`, beside its public names. It may change in any release."""

from timl_jax.data._batches import RawBatch, as_batches
from timl_jax.data._classes import checked_names, confirm_order, for_unnamed_outputs, matches, numbered
from timl_jax.data._dataset import as_array, described, held_out_rows, on_disk
from timl_jax.data._digests import image_digests
from timl_jax.data._framing import Framing, Interpolation
from timl_jax.data._images import (
    MAX_PIXELS,
    Depth,
    ImageSource,
    check_channels,
    describe_image,
    is_source,
    refuse_unreadable,
)
from timl_jax.data._masks import as_picture
from timl_jax.data._named import DATASET_NAMES
from timl_jax.data._pixel_range import PixelRange
from timl_jax.data._tables import TABLE_TASKS, table_at
from timl_jax.data._transform import source_pixels

__all__ = [
    "DATASET_NAMES",
    "MAX_PIXELS",
    "TABLE_TASKS",
    "Depth",
    "Framing",
    "ImageSource",
    "Interpolation",
    "PixelRange",
    "RawBatch",
    "as_array",
    "as_batches",
    "as_picture",
    "check_channels",
    "checked_names",
    "confirm_order",
    "describe_image",
    "described",
    "for_unnamed_outputs",
    "held_out_rows",
    "image_digests",
    "is_source",
    "matches",
    "numbered",
    "on_disk",
    "refuse_unreadable",
    "source_pixels",
    "table_at",
]

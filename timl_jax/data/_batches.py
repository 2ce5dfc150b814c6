"""Data that comes as a `Dataset`, or as anything that gives (images, labels) batches."""

from collections.abc import Iterable, Iterator, Sequence

import numpy.typing as npt

from timl_jax._errors import ArgumentError, DTypeError
from timl_jax.data._dataset import Dataset, Splits

RawBatch = Sequence[npt.ArrayLike]  # (images, labels)


def as_batches(name: str, data: object) -> Iterator[Dataset]:
    """Give a `Dataset` whole, or each batch of an iterable as one. There is at least one."""
    if isinstance(data, Dataset):
        yield data
        return
    if isinstance(data, Splits | str) or hasattr(data, "shape") or not isinstance(data, Iterable):
        raise DTypeError(
            f"{name} must be a Dataset, such as data.{'train' if name == 'train' else 'test'} or "
            f"Dataset(images, labels), or something that gives (images, labels) batches; got {type(data).__name__}"
        )
    batch = None
    for batch in data:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise DTypeError(
                f"each batch must be a pair (images, labels), got {type(batch).__name__}; "
                "whole arrays go in one Dataset(images, labels), by itself"
            )
        yield Dataset(*batch)
    if batch is None:
        raise ArgumentError(f"{name} must give at least one batch")

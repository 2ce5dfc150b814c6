"""Pytrees in safetensors files, with each leaf under its path."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from timl_jax._errors import FileError, FormatError
from timl_jax._files import PathLike, reading, replacing


def write_tensors(path: PathLike, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace a file whole."""
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(dict(tensors), temporary, metadata)
        except safetensors.SafetensorError as error:
            raise FileError(f"cannot write {path}: {error}") from None


def read_tensors(path: PathLike, what: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Read every tensor, and the metadata."""
    with reading(path, what, safetensors.SafetensorError, TypeError) as resolved:
        # Opening it first gives the usual errors for a folder or a missing permission.
        with resolved.open("rb"), safetensors.safe_open(resolved, "numpy") as file:
            metadata = file.metadata() or {}
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if (dtype := file.get_slice(name).get_dtype()).startswith(("F4", "F6_", "F8")):
                    raise FormatError(f"{path} holds {name} as {dtype}; save the weights with 16 or 32 bits")
        return safetensors.numpy.load_file(resolved), metadata


def named_leaves(prefix: str, tree: PyTree) -> Iterator[tuple[str, PyTree]]:
    """Give each leaf with its path, such as `params/conv1/weight`."""
    for keys, leaf in jax.tree.leaves_with_path(tree):
        # Caffe's layer names hold slashes.
        parts = (jax.tree_util.keystr((key,), simple=True).replace("%", "%25").replace("/", "%2F") for key in keys)
        yield "/".join([prefix, *parts]), leaf


def flatten(**trees: PyTree) -> dict[str, np.ndarray]:
    """Copy trees to the host in C order, the only one that safetensors writes correctly."""
    return {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
        for prefix, tree in trees.items()
        for name, leaf in named_leaves(prefix, tree)
    }


def unflatten(prefix: str, like: PyTree, tensors: Mapping[str, Any], path: PathLike) -> PyTree:
    """Rebuild a tree with the structure and the shapes of `like`, using every tensor under `prefix`."""
    wanted, leaves = dict(named_leaves(prefix, like)), []
    if spare := [name for name in tensors if name.split("/")[0] == prefix and name not in wanted]:
        raise FormatError(f"{path} holds {spare[0]}, which has no place here")
    for name, leaf in wanted.items():
        if name not in tensors:
            raise FormatError(f"{path} lacks {name}")
        shape = jax.eval_shape(jax.random.key_data, leaf).shape if _is_key(leaf) else leaf.shape
        if tensors[name].shape != shape:
            raise FormatError(f"{path} holds {name} with shape {tensors[name].shape}, but it must be {shape}")
        leaves.append(jax.random.wrap_key_data(tensors[name], dtype=leaf.dtype) if _is_key(leaf) else tensors[name])
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)

"""Data sets, the readers of their files, and the transform from raw pixels to a net's input."""

from timl_jax.data._arrays import read_array, swap_bytes, write_array
from timl_jax.data._cifar import read_cifar10, read_cifar100
from timl_jax.data._dataset import Dataset, Splits
from timl_jax.data._folders import read_image_folder
from timl_jax.data._idx import read_idx, read_mnist
from timl_jax.data._images import list_images, read_image
from timl_jax.data._load import load
from timl_jax.data._tables import read_table
from timl_jax.data._transform import Transform

__all__ = [
    "Dataset",
    "Splits",
    "Transform",
    "list_images",
    "load",
    "read_array",
    "read_cifar10",
    "read_cifar100",
    "read_idx",
    "read_image",
    "read_image_folder",
    "read_mnist",
    "read_table",
    "swap_bytes",
    "write_array",
]

"""The names and the files that the examples in docstrings and in the manual take for granted."""

import functools
from pathlib import Path

import jax
import numpy as np
import optax
import safetensors.numpy

import timl_jax as timl
from tests.helpers import idx_bytes, onnx_runtime, write_folder
from tests.interop.caffe_files import BLOBS, RESIDUAL, caffemodel
from tests.nets import busy_weights, pytorch_named

NAMES = {"timl": timl, "L": timl.layers, "jax": jax, "jnp": jax.numpy, "np": np, "optax": optax}


def _photos(path):
    write_folder(path, timl.data.load("digits").test[:24], ["cat", "dog"] * 5)


def _table(path):
    files = timl.data.list_images("photos", recursive=True)
    path.write_text("file,grams\n" + "".join(f"{file.name},{300 + 7.5 * row}\n" for row, file in enumerate(files)))


def _mnist(path):
    path.mkdir()
    (path / "t10k-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros((2, 28, 28), np.uint8)))
    (path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.arange(2, dtype=np.uint8)))


def _cifar(name, label_bytes, path):
    path.mkdir()
    (path / name).write_bytes(bytes(label_bytes + 3 * 32 * 32))


_WRITERS = {
    "photos": _photos,
    "weights.csv": _table,
    "mnist": _mnist,
    "cifar-10-batches-bin": functools.partial(_cifar, "test_batch.bin", 1),
    "cifar-100-binary": functools.partial(_cifar, "test.bin", 2),
    "deploy.prototxt": lambda path: path.write_text(RESIDUAL),
    "net.caffemodel": lambda path: path.write_bytes(caffemodel(BLOBS)),
    "model.safetensors": lambda path: safetensors.numpy.save_file(
        pytorch_named(*busy_weights(timl.models.resnet18())), path
    ),
}


def prepare(code, request):
    """Move to a new folder that holds the files which some code names, or skip if it cannot run here."""
    if "pretrained(" in code:
        request.getfixturevalue("reference_data")  # without outside files, nothing is downloaded either
    if any(word in code for word in ("onnxruntime", "int8=", "--int8", "def to_onnx")):
        onnx_runtime()
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    for name, write in _WRITERS.items():
        if name in code:
            write(Path(name))

import gzip
import io
import os
import pickle
import tarfile
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import timl_jax as timl
from tests.helpers import idx_bytes, refuses

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (6, 5, 4), np.uint8), np.uint8([0, 1, 2, 1, 0, 2])
PICTURES = RNG.integers(0, 256, (12, 3, 32, 32), np.uint8)
CLASSES = [f"class_{number}" for number in range(100)]


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def mnist_files(images="{}-images-idx3-ubyte", labels="{}-labels-idx1-ubyte", pack=bytes):
    parts = [(images, IMAGES), (labels, LABELS)]
    return {
        name.replace("{}", split): pack(idx_bytes(array[:count]))
        for split, count in [("train", 6), ("t10k", 2)]
        for name, array in parts
    }


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("shape", [(), (3,), (0, 2), (2, 3, 1, 2, 2)])
def test_idx_of_any_type_and_rank(tmp_path, dtype, shape):
    array = np.asarray(RNG.uniform(0, 100, shape)).astype(dtype)
    for pack in (bytes, gzip.compress):
        write(tmp_path, {"a": pack(idx_bytes(array))})
        np.testing.assert_array_equal(timl.data.read_idx(tmp_path / "a"), array, strict=True)


@pytest.mark.parametrize(
    "files",
    [
        mnist_files(),
        mnist_files("{}-images.idx3-ubyte", "{}-labels.idx1-ubyte"),
        mnist_files("{}-images-idx3-ubyte.gz", "{}-labels-idx1-ubyte.gz", gzip.compress),
        mnist_files("{}-images-idx3-ubyte.gz", "{}-labels-idx1-ubyte.gz"),
        mnist_files("MNIST/raw/{}-images-idx3-ubyte", "MNIST/raw/{}-labels-idx1-ubyte")
        | mnist_files("MNIST/raw/{}-images-idx3-ubyte.gz", "MNIST/raw/{}-labels-idx1-ubyte.gz", gzip.compress),
        mnist_files("{}-images.idx3-ubyte", "{}-labels.idx1-ubyte")
        | mnist_files("{}-images-idx3-ubyte/{}-images-idx3-ubyte", "{}-labels-idx1-ubyte/{}-labels-idx1-ubyte"),
        mnist_files() | {"._train-images-idx3-ubyte": b"litter"},
    ],
)
def test_mnist_folders_as_people_have_them(tmp_path, files):
    train, validation, test = timl.data.load(write(tmp_path, files))
    np.testing.assert_array_equal(train.images, IMAGES[:, None], strict=True)
    assert (train.labels.tolist(), validation, test.labels.tolist()) == (LABELS.tolist(), None, [0, 1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", idx_bytes(IMAGES)[:-1], "train-images-idx3-ubyte is truncated"),
        ("train-images-idx3-ubyte", gzip.compress(idx_bytes(IMAGES))[:-5], "train-images-idx3-ubyte is truncated"),
        ("train-images-idx3-ubyte", idx_bytes(IMAGES) + b"x", "holds more than"),
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "not an IDX file"),
        ("train-images-idx3-ubyte", bytes([0, 0, 8, 3]) + b"\xff" * 12, "too short for"),
        ("train-labels-idx1-ubyte", idx_bytes(LABELS[:5]), r"has 6 images, but .* has labels \(5,\)"),
        ("train-labels-idx1-ubyte", idx_bytes(-LABELS.astype("i1")), "labels from -2 to 0, out of range"),
        ("train-labels-idx1-ubyte", None, "no labels file"),
        ("other-train-images-idx3-ubyte", idx_bytes(IMAGES), "more than one data set"),
    ],
    ids=range(9),
)
def test_a_damaged_mnist_folder_is_named(tmp_path, name, content, message):
    files = {name: data for name, data in (mnist_files() | {name: content}).items() if data is not None}
    with refuses(message, OSError):
        timl.data.load(write(tmp_path, files))


def test_a_missing_path_is_named(tmp_path):
    for read in (
        timl.data.load,
        timl.data.read_idx,
        timl.data.read_mnist,
        timl.data.read_cifar10,
        timl.data.read_image,
    ):
        with refuses("nowhere does not exist", FileNotFoundError):
            read(tmp_path / "nowhere")


def cifar_files(hundred, protocol=None):
    """Give the files of the binary release or, with a pickle protocol, of the Python one."""
    stems = (
        {"train": range(10), "test": range(10, 12)}
        if hundred
        else {f"data_batch_{n + 1}": range(2 * n, 2 * n + 2) for n in range(5)} | {"test_batch": range(10, 12)}
    )
    keys = {"coarse_label": 20, "fine_label": 100} if hundred else {"label": 10}
    files = {}
    for stem, rows in stems.items():
        pixels, labels = (
            PICTURES[rows].reshape(-1, 3072),
            {key: [row * 9 % count for row in rows] for key, count in keys.items()},
        )
        if protocol is None:
            files[f"{stem}.bin"] = np.hstack([np.uint8([*labels.values()]).T, pixels]).tobytes()
        else:
            files[stem] = pickle.dumps(
                {b"data": pixels} | {f"{key}s".encode(): each for key, each in labels.items()}, protocol
            )
    if protocol is None:
        return files | {
            f"{key}_names.txt" if hundred else "batches.meta.txt": "\r\n".join([*CLASSES[:count], ""]).encode()
            for key, count in keys.items()
        }
    names = {f"{key}_names": CLASSES[:count] for key, count in keys.items()}
    return files | {"meta" if hundred else "batches.meta": pickle.dumps(names, protocol)}


def archived(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(f"cifar/{name}")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_cifar_in_every_release_and_packing(tmp_path, classes, protocol):
    files = cifar_files(classes == 100, protocol)
    write(tmp_path / "unpacked" / "cifar", files)
    write(tmp_path, {"packed/cifar-10.tar.gz": gzip.compress(archived(files)), "plain.tar": archived(files)})
    for path in ("unpacked", "unpacked/cifar", "packed", "packed/cifar-10.tar.gz", "plain.tar"):
        train, _, test = timl.data.load(tmp_path / path)
        np.testing.assert_array_equal(np.concatenate([train.images, test.images]), PICTURES, strict=True)
        assert [*train.labels, *test.labels] == [row * 9 % classes for row in range(12)]
        assert train.class_names == tuple(CLASSES[:classes])
    if classes == 100:
        coarse = timl.data.read_cifar100(tmp_path / "plain.tar", labels="coarse").test
        assert (coarse.labels.tolist(), coarse.num_classes) == ([10, 19], 20)


def test_a_pickle_cannot_run_code(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with refuses("test_batch .* refers to .*mkdir"):
        timl.data.read_cifar10(write(tmp_path, {"test_batch": pickle.dumps({"data": Hostile()})}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:3073], "is truncated"),
        (lambda data: b"\x0a" + data[1:], "labels from"),
        (None, ""),
    ],
)
def test_a_damaged_cifar_batch_is_named(tmp_path, change, message):
    files = cifar_files(False)
    original = files.pop("data_batch_3.bin")
    with refuses(f"data_batch_3.bin.*{message}", OSError):
        timl.data.load(write(tmp_path, files | ({"data_batch_3.bin": change(original)} if change else {})))


DAMAGED = {
    "idx": (mnist_files(), "train-images-idx3-ubyte"),
    "idx labels": (mnist_files(), "t10k-labels-idx1-ubyte"),
    "gzip": (mnist_files(pack=gzip.compress), "train-images-idx3-ubyte"),
    "binary": (cifar_files(False), "test_batch.bin"),
    "pickle": (cifar_files(True, 2), "test"),
    "pickle 5": (cifar_files(True, 5), "test"),
    "names": (cifar_files(False, 4), "batches.meta"),
    "tar": ({"cifar-10.tar": archived(cifar_files(False))}, "cifar-10.tar"),
    "tar.gz": ({"cifar-10.tar.gz": gzip.compress(archived(cifar_files(False)))}, "cifar-10.tar.gz"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGED)
def test_damage_gives_an_error_or_a_valid_result_in_bounded_memory(tmp_path, kind):
    files, name = DAMAGED[kind]
    whole = timl.data.load(write(tmp_path, files))
    size = len(files[name])
    edges = st.integers(0, min(size, 200) - 1) | st.integers(-min(size, 200), -1) | st.integers(0, size - 1)

    @settings(max_examples=120)
    @given(st.lists(st.tuples(edges, st.integers(0, 255)), max_size=3), st.none() | edges)
    def check(mutations, cut):
        content = bytearray(files[name])
        for place, value in mutations:
            content[place] = value
        (tmp_path / name).write_bytes(content[:cut])
        try:
            splits = timl.data.load(tmp_path)
        except timl.TimlError as error:
            assert "\n" not in str(error)
        else:
            assert all(each.labels.min() >= 0 and len(each.images) == len(each) for each in splits if each)
            if kind in ("gzip", "tar.gz"):  # these have a checksum
                np.testing.assert_array_equal(splits.train.images, whole.train.images)

    tracemalloc.start()
    try:
        check()
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_raw_arrays_round_trip_and_a_short_read_is_an_error(tmp_path):
    array, path = np.arange(6, dtype=np.float32).reshape(2, 3).T, tmp_path / "raw"
    assert timl.data.write_array(path, array) == 6
    np.testing.assert_array_equal(timl.data.read_array(path, (3, 2)), array, strict=True)
    with refuses("raw is truncated", OSError):
        timl.data.read_array(path, 7)
    with path.open("rb") as file:
        assert [timl.data.read_array(file, 2).tolist() for _ in range(2)] == [[0, 3], [1, 4]]
        with refuses("holds 8 of 12 bytes"):
            timl.data.read_array(file, 3)
    assert timl.data.read_array(io.BytesIO(b"\0\0\1\2"), (), ">i4") == 258


def test_swap_bytes():
    x = np.uint32([0x01020304])
    assert (
        timl.data.swap_bytes(x)[0]
        == jax.jit(timl.data.swap_bytes)(x)[0]
        == timl.data.swap_bytes(0x01020304)
        == 0x04030201
    )


def test_published_files(reference_data):
    mnist = timl.data.load(reference_data / "mnist").test
    assert (mnist.images.shape, mnist.labels[:5].tolist()) == ((10000, 1, 28, 28), [7, 2, 1, 0, 4])
    sample = timl.data.load(reference_data / "cifar10" / "idx_sample").train
    assert (sample.images.shape, sample.labels[:6].tolist()) == ((20, 3, 32, 32), [3, 5, 7, 7, 0, 4])
    jpegs = timl.data.load(reference_data / "cifar10" / "test").train
    assert (jpegs.images.shape, jpegs.class_names[0], set(np.bincount(jpegs.labels))) == (
        (1000, 3, 32, 32),
        "airplane",
        {100},
    )


def write_pair(folder, stem, images, labels, labels_name="labels-idx1-ubyte"):
    (folder / f"{stem}-images-idx3-ubyte").write_bytes(idx_bytes(images))
    (folder / f"{stem}-{labels_name}").write_bytes(idx_bytes(labels))
    return folder


UPRIGHT = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


@pytest.mark.parametrize(
    ("part", "stored", "names"),
    [("letters", [1, 26], "az"), ("balanced", [10, 46], "At"), ("byclass", [0, 61], "0z"), ("mnist", [0, 9], "09")],
)
def test_emnist_comes_out_upright_and_named(tmp_path, part, stored, names):
    data = timl.data.load(write_pair(tmp_path, f"emnist-{part}-train", UPRIGHT.swapaxes(1, 2), np.uint8(stored))).train
    assert "".join(data.class_names[label] for label in data.labels) == names and data.labels[1] == data.num_classes - 1
    np.testing.assert_array_equal(data.images[:, 0], UPRIGHT)


@pytest.mark.parametrize(
    ("stem", "message"), [("emnist-train", "its part of EMNIST"), ("emnist-letters", "from 1 to 26")]
)
def test_emnist_that_is_not_as_published_is_refused(tmp_path, stem, message):
    with refuses(message):
        timl.data.load(write_pair(tmp_path, stem, UPRIGHT, np.uint8([0, 1])))


def test_qmnist_gives_the_first_of_its_eight_columns(tmp_path):
    labels = np.int32([[7, 4, 2578, 69, 37, 279260, 0, 0], [2, 4, 2359, 55, 32, 253328, 0, 0]])
    data = timl.data.load(write_pair(tmp_path, "qmnist-test", UPRIGHT, labels, "labels-idx2-int")).test
    assert data.labels.tolist() == [7, 2]

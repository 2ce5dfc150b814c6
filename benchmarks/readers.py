"""Reading data sets, beside a Pillow loop and a bare read; and `fit` from the disk, beside memory."""

import gzip
import io
import os
import pickle
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import timl_jax as timl
from benchmarks.timing import Report, race

RNG = np.random.default_rng(0)


def crops(count, size):
    """Cut pictures of about `size` from the two photographs that scikit-learn ships."""
    photographs = load_sample_images().images
    for number in range(count):
        height, width = (side + RNG.integers(-(side // 20), side // 20 + 1) * (side > 100) for side in size)
        top, left = RNG.integers(427 - height), RNG.integers(640 - width)
        yield photographs[number % 2][top : top + height, left : left + width]


class PillowLoop(torch.utils.data.Dataset):
    """What torchvision's ImageFolder does with Resize(224), CenterCrop(224) and PILToTensor."""

    def __init__(self, root):
        self.paths = sorted(root.glob("*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        image = Image.open(self.paths[row]).convert("RGB")
        width, height = (round(side * 224 / min(image.size)) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def photograph_loader(root, count, zoom, batch):
    """Write some JPEGs, and give PyTorch's way to read them."""
    for number, pixels in enumerate(crops(count, (375, 500))):
        (folder := root / str(number % 10)).mkdir(exist_ok=True)
        image = Image.fromarray(pixels)
        image.resize((image.width * zoom, image.height * zoom)).save(folder / f"{number}.jpg", quality=90)
    return torch.utils.data.DataLoader(
        PillowLoop(root), batch, num_workers=os.cpu_count(), persistent_workers=True, multiprocessing_context="spawn"
    )


def photographs(root, count, zoom):
    loader = photograph_loader(root, count, zoom, 64)
    return lambda: timl.data.load(root, size=224, progress=False), lambda: sum(map(len, loader))


def mnist(root):
    images = np.stack([pixels[..., 0] & 0xF0 for pixels in crops(60000, (28, 28))])
    for name, array in [("images-idx3", images), ("labels-idx1", RNG.integers(0, 10, 60000, np.uint8))]:
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (root / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), 4))
    return lambda: timl.data.load(root), lambda: [gzip.decompress(path.read_bytes()) for path in root.iterdir()]


def cifar(root, suffix, archived):
    with tarfile.open(archive := root / "cifar.tar", "w") as tar:
        for stem in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
            images, labels = (
                np.stack(list(crops(10000, (32, 32)))).reshape(10000, -1),
                RNG.integers(0, 10, (10000, 1), np.uint8),
            )
            batch = {"data": images, "labels": labels.ravel().tolist(), "filenames": [f"{n}.png" for n in range(10000)]}
            content = np.hstack([labels, images]).tobytes() if suffix else pickle.dumps(batch, 3)
            (root / f"{stem}{suffix}").write_bytes(content)
            (member := tarfile.TarInfo(stem + suffix)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    if not archived:
        return lambda: timl.data.load(root), lambda: [path.read_bytes() for path in root.glob("*_batch*")]
    archive.write_bytes(gzip.compress(archive.read_bytes(), 1))
    return lambda: timl.data.load(archive), lambda: gzip.decompress(archive.read_bytes())


def mapped_fit(root):
    images, labels = RNG.integers(0, 256, (20000, 1, 28, 28), np.uint8), RNG.integers(0, 10, 20000)
    np.save(root / "images.npy", images)
    sets = [timl.data.Dataset(each, labels) for each in (np.load(root / "images.npy", mmap_mode="r"), images)]
    return [lambda data=data: timl.fit(timl.models.lenet(), data, epochs=1, progress=False) for data in sets]


CASES = {
    "5,000 JPEGs of 500x375 to 224x224; Pillow in a DataLoader": lambda root: photographs(root, 5000, 1),
    "300 JPEGs of 2000x1500 to 224x224; Pillow in a DataLoader": lambda root: photographs(root, 300, 4),
    "MNIST, gzipped; read and decompress": mnist,
    "CIFAR-10, Python archive; read and decompress": lambda root: cifar(root, "", archived=True),
    "CIFAR-10, binary, unpacked; read": lambda root: cifar(root, ".bin", archived=False),
    "CIFAR-10, Python, unpacked; read": lambda root: cifar(root, "", archived=False),
    "an epoch of LeNet, memory-mapped; in memory": mapped_fit,
}


def main(options):
    report = Report("work; peer", ["peer"])
    for name, prepare in CASES.items():
        if options.wants(name):
            with tempfile.TemporaryDirectory() as root:
                report.row(
                    name,
                    race(
                        dict(zip(["ours", "peer"], prepare(Path(root)), strict=True)), rounds=3 if "JPEG" in name else 5
                    ),
                )

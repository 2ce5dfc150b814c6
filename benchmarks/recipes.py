"""The defaults of `fit` beside other choices: `python -m benchmarks.recipes SECTION CIFAR FASHION MNIST`.

CIFAR is a folder of class folders, and the other two are folders of IDX files. "scratch" and "tuning" give mean
validation scores over three seeds, on images that no reported score uses. "peer" times `timl train` beside the same
recipe in PyTorch, which needs timm, and "augment" times each step beside one of resnet18.
"""

import functools
import json
import subprocess
import sys
import time

import jax
import numpy as np
import optax
from PIL import Image

import timl_jax as timl
from benchmarks.timing import race
from timl_jax.data import Dataset

SEEDS, NAMES = range(3), list("0123456789")


def parts(cifar, fashion, mnist, count):
    """Give (training, validation) of each set. No image that is scored elsewhere validates here."""
    photos, clothes, digits = timl.data.load(cifar).train, timl.data.load(fashion).train, timl.data.load(mnist).test
    reported = {path for seed in SEEDS for path in photos.split(0.2, seed=seed)[1].paths}
    free = np.random.default_rng(0).permutation([row for row, path in enumerate(photos.paths) if path not in reported])
    held = np.isin(np.arange(len(photos)), free[:400])
    return {
        "CIFAR": (photos[~held], photos[held]),
        "Fashion-MNIST": (clothes[:count], clothes[-2000:]),
        "MNIST": (digits[:count], digits[-2000:]),
    }


def plain_adamw(rate, data, epochs):
    steps = epochs * -(-len(data) // min(len(data) // 16, 64))
    schedule = optax.warmup_cosine_decay_schedule(rate / 25, rate, steps // 10, steps)
    return optax.adamw(schedule, weight_decay=0.05, mask=lambda tree: jax.tree.map(lambda p: p.ndim > 1, tree))


def table(sets, start, epochs, rate, others):
    print(f"| Choice | {' | '.join(sets)} |\n|{' --- |' * (len(sets) + 1)}")
    for name, options in {"The defaults": {}, **others, f"AdamW alone, at {rate}": None}.items():
        cells = []
        for train, validation in sets.values():
            own = {"optimizer": plain_adamw(rate, train, epochs)} if options is None else options
            runs = (
                timl.fit(start(train, seed), train, epochs=epochs, seed=seed, progress=False, **own) for seed in SEEDS
            )
            cells.append(f"{np.mean([model.evaluate(validation).accuracy for model, _ in runs]):.1%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


LESS = {"`augment=None`": {"augment": None}, "`label_smoothing=0`": {"label_smoothing": 0}}


def scratch(*folders):
    table(parts(*folders, 2000), lambda data, seed: timl.models.small(data.image_shape), 10, 3e-3, LESS)


def enlarged(data, size):
    pictures = (Image.fromarray(image.transpose(1, 2, 0).repeat(3 // len(image), 2)) for image in data.images)
    return Dataset(np.stack([timl.data.read_image(each, size=size) for each in pictures]), data.labels, NAMES)


def tuning(*folders):
    sets = {name: [enlarged(data, 64) for data in pair] for name, pair in parts(*folders, 600).items()}
    model = timl.models.pretrained("resnet18", size=64)
    others = {**LESS, "`freeze_statistics=False`": {"freeze_statistics": False}}
    table(sets, lambda data, seed: model.with_classes(NAMES, seed=seed), 4, 5e-4, others)


def whole(*command):
    started = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, check=True)
    return json.loads(result.stdout)["accuracy"], time.perf_counter() - started


def peer(cifar, *_):
    print("| Net | Ours | With `--augment photos` | PyTorch |\n| --- | --- | --- | --- |")
    for net in ("resnet18", "efficientnet_b0"):
        ours = "timl_jax", "train", cifar, "--pretrained", net, "--size", 128, "--epochs", 4, "--json"
        commands = [(*ours, "--seed"), (*ours, "--augment", "photos", "--seed"), ("benchmarks.tuning_peer", cifar, net)]
        runs = np.array([[whole(*command, seed) for command in commands] for seed in SEEDS]).swapaxes(0, 1)
        cells = [f"{each[:, 0].mean():.1%} in {np.median(each[:, 1]):.0f} s" for each in runs]
        print(f"| {net} | {' | '.join(cells)} |", flush=True)
        print(runs.round(3).tolist(), file=sys.stderr)


def augment(*_):
    steps = {name: getattr(timl.augment, name)() for name in timl.augment.__all__ if name != "chain"}
    print(f"| Batch | A step, ms | {' | '.join(steps)} | `photos`, in the step |\n|{' --- |' * (len(steps) + 3)}")
    for count, *size in [(64, 32, 32), (16, 128, 128), (23, 150, 101), (32, 224, 224)]:
        images = jax.device_put(np.random.default_rng(0).integers(0, 256, (count, 3, *size), np.uint8))
        net, optimizer, key = timl.models.resnet18((3, *size), 10), optax.adamw(1e-4), jax.random.key(0)
        state, labels = [timl.TrainState.create(*net.init(key), optimizer, jax.random.key(1))], np.arange(count) % 10

        def train(step, state=state, batch=(images, labels)):
            state[0], metrics = step(state[0], *batch)
            return metrics

        made = (timl.make_train_step(net, optimizer, augment=step) for step in (None, steps["photos"]))
        without, within = (functools.partial(train, jax.jit(step, donate_argnums=0)) for step in made)
        alone = {name: functools.partial(step, key, images.astype("f")) for name, step in steps.items()}
        # The two steps take turns by themselves, as the first after any other work pays for its memory again.
        times = race({"step": without, "within": within}, rounds=11, sample=0.3)
        shares = [np.median(own) / np.median(times["step"]) for own in race(alone).values()]
        shares.append(np.median(np.divide(times["within"], times["step"])) - 1)
        cells = [
            f"{count}x{size[0]}x{size[1]}",
            f"{1000 * np.median(times['step']):.0f}",
            *(f"{s:.1%}" for s in shares),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    {"scratch": scratch, "tuning": tuning, "peer": peer, "augment": augment}[sys.argv[1]](*sys.argv[2:])

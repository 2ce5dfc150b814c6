"""Memory and start-up time, each measured in a new process. Linux only."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np

import timl_jax as timl
from benchmarks import nets

FIRST_STEP = """
import os
from timl_jax.cli import main
from timl_jax.train import run
call = run.Run._call
run.Run._call = lambda *arguments: (call(*arguments), os._exit(0))
main(["train", "digits"])
"""


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def growth(work):
    """Give how far the peak resident memory rises above its present level."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def training(name, contender):
    batch = nets.TRAINING_BATCH[name]
    model = nets.new_model(getattr(timl.models, name)())
    images, labels = nets.pixels(model.net, 3 * batch)
    if contender == "ours":
        data = timl.data.Dataset(images, labels)
        return growth(lambda: timl.fit(model, data, batch_size=batch, epochs=1, progress=False))
    from benchmarks import pytorch

    return growth(lambda: pytorch.trainer(pytorch.Module(model), images, labels, batch)())


def gradient(name, batch):
    """Give `net.memory`'s training figure, and the measured bytes of the same gradient."""
    net = getattr(timl.models, name)()
    arguments = *net.init(key := jax.random.key(0)), jax.numpy.ones((batch, *net.input_shape))
    fn = (
        jax.jit(jax.grad(lambda *inputs: (net.apply(*inputs, train=True, key=key)[0] ** 2).sum()))
        .lower(*arguments)
        .compile()
    )
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments)) / 2**20
    measured = held + growth(lambda: jax.block_until_ready(fn(*arguments)))
    return net.memory(batch).training / 2**20, measured


def mapped(count):
    """Give the peak anonymous memory of an epoch over a memory-mapped set."""
    with tempfile.TemporaryDirectory() as root:
        images = np.lib.format.open_memmap(Path(root, "images.npy"), "w+", np.uint8, (count, 3, 64, 64))
        for start in range(0, count, 1000):
            images[start : start + 1000] = np.random.default_rng(start).integers(0, 256, (1000, 3, 64, 64), np.uint8)
        net = timl.Net((3, 64, 64), [timl.layers.MeanPool(4), timl.layers.Dense(10)])
        data, peak = timl.data.Dataset(images, np.arange(count) % 10), 0
        (thread := threading.Thread(target=lambda: timl.fit(net, data, epochs=1, progress=False))).start()
        while thread.is_alive():
            peak = max(peak, megabytes("RssAnon"))
            time.sleep(0.005)
        return peak


def in_new_process(*call):
    command = [sys.executable, "-m", "benchmarks.footprint", json.dumps(call)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def wall_seconds(*arguments):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return f"{np.median(times):.1f} s"


def main(options):
    rows = {
        f"peak memory of training {name}, ours and PyTorch's": lambda name=name: "{:.0f} and {:.0f} MB".format(
            *(in_new_process("training", name, who) for who in ("ours", "PyTorch"))
        )
        for name in ("cifar10_quick", "vgg", "resnet9", "resnet18", "alexnet")
    }
    rows |= {
        f"`net.memory({batch}).training` of {name}, and measured": lambda case=(name, batch): (
            "{:.0f} and {:.0f} MB".format(*in_new_process("gradient", *case))
        )
        for name, batch in [("cifar10_quick", 512), ("vgg", 256)]
    }
    rows["anonymous memory of `fit` on a mapped set of 0.25 and of 2.5 GB"] = lambda: "{:.0f} and {:.0f} MB".format(
        *(in_new_process("mapped", count) for count in (20_000, 200_000))
    )
    rows["importing timl_jax, and jax alone"] = lambda: (
        f"{wall_seconds('-c', 'import timl_jax')} and {wall_seconds('-c', 'import jax')}"
    )
    rows["`timl train digits`, to the end of its first step"] = lambda: wall_seconds("-c", FIRST_STEP)
    print("\n| what | measured |\n| --- | --- |")
    for name, measure in rows.items():
        if options.wants(name):
            print(f"| {name} | {measure()} |", flush=True)


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[function](*arguments)))

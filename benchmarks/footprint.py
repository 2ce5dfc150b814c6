"""Memory and start-up time, each measured in a new process. Linux only."""

import dataclasses
import json
import os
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
from timl_jax import layers as L
from timl_jax.train._run import _release_freed_memory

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


def u_net(side):
    def block(filters, name, **inputs):
        return [L.Conv(filters, 3, padding=1, **inputs), L.Relu(), L.Conv(filters, 3, padding=1), L.Relu(name=name)]

    down = [*block(16, "a"), L.MaxPool(2), *block(32, "b"), L.MaxPool(2), *block(64, "c")]
    up = [L.ConvTranspose(32, 2, stride=2, name="up_b"), L.Concat(inputs=["b", "up_b"]), *block(32, "d")]
    up += [L.ConvTranspose(16, 2, stride=2, name="up_a"), L.Concat(inputs=["a", "up_a"]), *block(16, "e")]
    return timl.Net((3, side, side), [*down, *up, L.Conv(2, 1)])


# Each is a net, a batch size, and whether to take its gradients.
LARGE = {
    "gradient of 7x7, 16 channels, 8x224x224": lambda: (timl.Net((16, 224, 224), [L.Conv(16, 7, padding=3)]), 8, True),
    "gradient of depthwise 13x13, 4x32x136x136": lambda: (
        timl.Net((32, 136, 136), [L.Conv(32, 13, padding=6, groups=32)]),
        4,
        True,
    ),
    "`predict` of four 9x9, 128 channels, 128x128": lambda: (
        timl.Net((128, 128, 128), [L.Conv(128, 9, padding=4)] * 4),
        1,
        False,
    ),
    "gradient of a U-Net, 2048x2048": lambda: (u_net(2048), 1, True),
}


def large(name, method):
    """Give the memory that one call takes, beyond its arguments and after compiling, with any threads' scratch."""
    net, batch, differentiate = LARGE[name]()
    model = nets.new_model(dataclasses.replace(net, conv_method=method))
    images = nets.pixels(net, batch)[0]
    if not differentiate:
        model.predict(images)
        _release_freed_memory()
        return growth(lambda: model.predict(images))
    arguments = model.params, jax.device_put(images.astype("f"))
    total = jax.grad(lambda params, x: (model.net.apply(params, {}, x)[0] ** 2).sum(), (0, 1))
    compiled = jax.jit(total).lower(*arguments).compile()
    _release_freed_memory()
    return growth(lambda: jax.block_until_ready(compiled(*arguments)))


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


def in_new_process(*call, workers=None):
    command = [sys.executable, "-m", "benchmarks.footprint", json.dumps(call)]
    environment = os.environ | ({"PJRT_NPROC": str(workers)} if workers else {})
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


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
    rows |= {
        f"{name}: auto with 1, 2 and 64 workers; lax with 2": lambda name=name: (
            "{:.0f}, {:.0f} and {:.0f}; {:.0f} MB".format(
                *(
                    in_new_process("large", name, method, workers=n)
                    for method, n in [("auto", 1), ("auto", 2), ("auto", 64), ("lax", 2)]
                )
            )
        )
        for name in LARGE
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

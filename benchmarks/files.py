"""Image files to probabilities: `predict` beside each peer behind a DataLoader, which has a worker a core."""

import functools
import tempfile
from pathlib import Path

import timl_jax as timl
from benchmarks import nets, readers
from benchmarks.inference import PEERS, runners, with_fastest
from benchmarks.timing import Report, race

BATCH = 32


def measure(options, count, zoom):
    report = Report(f"net, {count} JPEGs of {500 * zoom}x{375 * zoom}", PEERS[:-1])
    with tempfile.TemporaryDirectory() as folder:
        loader = readers.photograph_loader(Path(folder), count, zoom, BATCH)
        for name in filter(options.wants, ("resnet18", "mobilenet_v3_large", "efficientnet_b0")):
            model = nets.new_model(getattr(timl.models, name)())
            peers = runners(model, options, with_plain=False)(next(iter(loader)).numpy())
            contenders = {way: lambda run=run: [run(images) for images in loader] for way, run in peers.items()}
            contenders["ours"] = functools.partial(model.predict, folder)
            report.row(name, with_fastest(race(contenders, rounds=3)))
    report.close()


def main(options):
    measure(options, 256, 1)
    measure(options, 128, 3)

"""Image files to probabilities: `predict` beside each peer behind a DataLoader, which has a worker a core."""

import functools
import tempfile
from pathlib import Path

import timl_jax as timl
from benchmarks import nets, readers
from benchmarks.inference import PEERS, runners, with_fastest
from benchmarks.timing import Report, race

FILES, BATCH = 256, 32


def main(options):
    report = Report(f"net, {FILES} JPEGs of 500x375", PEERS[:-1])
    with tempfile.TemporaryDirectory() as folder:
        loader = readers.photograph_loader(Path(folder), FILES, 1, BATCH)
        for name in filter(options.wants, ("resnet18", "mobilenet_v3_large", "efficientnet_b0")):
            model = nets.new_model(getattr(timl.models, name)())
            peers = runners(model, options, with_plain=False)(next(iter(loader)).numpy())
            contenders = {way: lambda run=run: [run(images) for images in loader] for way, run in peers.items()}
            contenders["ours"] = functools.partial(model.predict, folder)
            report.row(name, with_fastest(race(contenders, rounds=3)))
    report.close()

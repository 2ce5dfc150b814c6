"""A run that tests start as a process: `python -m tests.train.program OUT [PORT INDEX]`."""

import sys

import jax
import numpy as np
import optax

import timl_jax as timl
from tests.helpers import tiny_net
from timl_jax.train import _run


def train(**options):
    """Train with every source of randomness. The last batch has 2 examples, so some devices get only padding."""
    rng = np.random.default_rng(0)
    data = timl.data.Dataset(rng.integers(0, 256, (62, 1, 8, 8), np.uint8), rng.integers(0, 10, 62))
    transform = timl.data.Transform(crop="random", padding=1, mirror="random")
    shared = {"validation": data[:16], "keep_best": True, "batch_size": 10, "epochs": 3, "progress": False}
    return timl.fit(tiny_net(dropout=True), data, transform=transform, optimizer=OPTIMIZER, **shared | options)


OPTIMIZER = optax.sgd(0.02, momentum=0.9)

if __name__ == "__main__":
    out, *cluster = sys.argv[1:]
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
        if cluster[1] == "1":
            _run._CALL_SECONDS = 0  # as on a slower machine, which cuts an epoch into other calls
    train(checkpoint=out, resume=True, checkpoint_seconds=0, epochs=3 if cluster else 300, device_id=0)

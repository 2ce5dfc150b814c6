"""Raw pixels to probabilities: `predict` beside the peers."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import torch

import timl_jax as timl
from benchmarks import nets, pytorch
from benchmarks.timing import Report, race

PEERS = ["fastest peer", "ONNX Runtime", "PyTorch", "plain JAX"]


def runners(model, options):
    """Give each contender as a function of NCHW pixels, which does any change of layout before it is timed."""
    with tempfile.TemporaryDirectory() as folder:
        timl.interop.export_onnx(model, path := Path(folder, "model.onnx"))
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    modules, weights = pytorch.ways(model, options), nets.plain_weights(model)
    plain = jax.jit(lambda *arguments: jax.nn.softmax(nets.plain_apply(model.net, *arguments)[0]))

    def on(images):
        last, floats = np.ascontiguousarray(images.transpose(0, 2, 3, 1)), images.astype("f")
        contenders = {
            "ours": functools.partial(model.predict, images),
            "plain JAX": lambda: np.asarray(plain(*weights, last)),
        }
        if not pytorch.GPU:
            contenders["ONNX Runtime"] = lambda: session.run(None, {"input": floats})[0]
        for name, module in modules.items():
            contenders[name] = functools.partial(pytorch.predict, module.eval(), torch.tensor(images))
        return contenders

    return on


def main(options):
    report = Report("net, batch", PEERS)
    for name, net, _ in nets.chosen(options):
        on = runners(nets.new_model(net), options)
        for batch in (1, 32, 256):
            contenders = on(nets.pixels(net, batch)[0])
            for contender in contenders.values() if batch == 1 else ():
                nets.check_same(contenders["ours"](), contender())
            heavy = batch * sum(row[-1] for row in net.summary().rows) > 1e10 and not pytorch.GPU
            times = race(contenders, rounds=3 if heavy else 5)
            times |= {f"fastest peer/{way}": times[way] for way in times if way not in ("ours", "plain JAX")}
            report.row(f"{name}, {batch}", times)
    report.close()

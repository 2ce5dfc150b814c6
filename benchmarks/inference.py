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

PEERS = ["ONNX Runtime", "PyTorch", "plain JAX"]


def runners(model, options):
    """Give each contender as a function of NCHW pixels, which does any change of layout before it is timed."""
    with tempfile.TemporaryDirectory() as folder:
        timl.interop.export_onnx(model, path := Path(folder, "model.onnx"))
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    module, weights = pytorch.Module(model).eval().requires_grad_(False), nets.plain_weights(model)
    modules = {"PyTorch": module} | (
        {"PyTorch/compiled": torch.compile(module, dynamic=False)} if options.compile else {}
    )
    plain = jax.jit(lambda *arguments: jax.nn.softmax(nets.plain_apply(model.net, *arguments)[0]))

    def on(images):
        last, floats, tensor = (
            np.ascontiguousarray(images.transpose(0, 2, 3, 1)),
            images.astype("f"),
            torch.tensor(images),
        )
        return {
            "ours": functools.partial(model.predict, images),
            "ONNX Runtime": lambda: session.run(None, {"input": floats})[0],
            "plain JAX": lambda: np.asarray(plain(*weights, last)),
        } | {name: lambda each=each: each(tensor).softmax(1).numpy() for name, each in modules.items()}

    return on


def main(options):
    report = Report("net, batch", PEERS)
    for name, net, _ in nets.chosen(options):
        torch.compiler.reset()
        on = runners(nets.new_model(net), options)
        for batch in (1, 32, 256):
            contenders = on(nets.pixels(net, batch)[0])
            for contender in contenders.values() if batch == 1 else ():
                nets.check_same(contenders["ours"](), contender())
            heavy = batch * sum(row[-1] for row in net.summary().rows) > 1e10
            report.row(f"{name}, {batch}", race(contenders, rounds=3 if heavy else 5))
    report.close()

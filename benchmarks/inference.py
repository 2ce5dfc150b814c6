"""Raw pixels to probabilities: `predict` beside the peers."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import openvino
import torch

import timl_jax as timl
from benchmarks import nets, pytorch
from benchmarks.timing import Report, race

PEERS = ["fastest peer", "ONNX Runtime", "OpenVINO", "PyTorch", "plain JAX"]


def runners(model, options, with_plain=True):
    """Give each contender as a function of NCHW pixels, which does any change of layout before it is timed.

    A peer then runs on those pixels, or on others of the same shape if it is given any.
    """
    with tempfile.TemporaryDirectory() as folder:
        timl.interop.export_onnx(model, path := Path(folder, "model.onnx"), opset=20)
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        graph = (core := openvino.Core()).read_model(path.read_bytes())
    modules, weights = pytorch.ways(model, options), nets.plain_weights(model)
    modules = {name: module.eval() for name, module in modules.items()}
    plain = jax.jit(lambda *arguments: jax.nn.softmax(nets.plain_apply(model.net, *arguments)[0]))

    def on(images):
        last, floats = np.ascontiguousarray(images.transpose(0, 2, 3, 1)), images.astype("f")
        tensor, contenders = torch.tensor(images), {"ours": functools.partial(model.predict, images)}
        if with_plain:
            contenders["plain JAX"] = lambda: np.asarray(plain(*weights, last))
        if not pytorch.GPU:
            graph.reshape(list(images.shape))
            request = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
            contenders["ONNX Runtime"] = lambda x=floats: session.run(None, {"input": np.asarray(x, "f")})[0]
            contenders["OpenVINO"] = lambda x=floats: request.infer(np.asarray(x, "f"), share_inputs=True)[0]
        for name, module in modules.items():
            contenders[name] = lambda x=tensor, module=module: pytorch.predict(module, x)
        return contenders

    return on


def with_fastest(times):
    return times | {f"fastest peer/{way}": times[way] for way in times if way not in ("ours", "plain JAX")}


def main(options):
    reports = {batch: Report(f"net, batch {batch}", PEERS, ["behind, µs"], wait=True) for batch in options.batches}
    for name, net, _ in nets.chosen(options, nets.TRAINING_BATCH | nets.MODERN_BATCH):
        on = runners(nets.new_model(net), options, with_plain=name not in nets.MODERN_BATCH)
        for batch, report in reports.items():
            contenders = on(nets.pixels(net, batch)[0])
            for contender in contenders.values() if batch == 1 else ():
                # Drawn weights can give huge scores, whose probabilities magnify every rounding.
                nets.check_same_probabilities(contenders["ours"](), contender())
            work = 0 if pytorch.GPU else batch * sum(row[-1] for row in net.summary().rows)
            rounds = 9 if work < 1e10 else 3
            if work > 5e10 and batch > 32:  # a call takes seconds
                rounds, contenders = 1, {way: run for way, run in contenders.items() if way != "plain JAX"}
            times = with_fastest(race(contenders, rounds))
            behind = np.median(times["ours"]) - min(np.median(times[way]) for way in times if "fastest" in way)
            report.row(name, times, f"{1e6 * behind:.0f}" if behind > 0 else "")
    for report in reports.values():
        report.close()

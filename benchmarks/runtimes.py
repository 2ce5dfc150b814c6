"""Every built-in layer's export, in other runtimes.

`python -m benchmarks.runtimes write FOLDER` exports the layers, with what they give here. It needs the `test` extra.
`python benchmarks/runtimes.py run FOLDER` needs only NumPy, and tries each of the runtimes that is installed.
"""

import dataclasses
import importlib.util
import multiprocessing
import sys
from pathlib import Path

import numpy as np


def write(folder):
    import timl_jax as timl
    from tests.layers.cases import CASES, X
    from tests.nets import busy_weights, every_layer
    from timl_jax import layers as L

    whole, models = every_layer(), {name: (case.model, X) for name, case in CASES.items()}
    nets = {name: build((3, 67, 67)) for name, build in timl.models.BY_NAME.items()}
    for layer in whole.layers:
        if len(shapes := set(whole.input_shapes(layer))) == 1:
            (shape,), sources = shapes, ("first", "second")[: len(layer.inputs)]
            before = [L.Reshape(shape, name="first"), L.Tanh(name="second")][: len(sources)]
            nets[layer.name] = timl.Net((*shape, 1, 1)[:3], [*before, dataclasses.replace(layer, inputs=sources)])
    for name, net in nets.items():
        x = np.random.default_rng(0).uniform(0.1 if name.startswith("function") else -3, 3, (4, *net.input_shape))
        models[name] = timl.Model(net, *busy_weights(net), task="features"), np.float32(x)
    for name, (model, x) in models.items():
        timl.interop.export_onnx(model, folder / f"{name}.onnx")
        np.savez(folder / f"{name}.npz", x=x, y=model.apply(x))


def with_onnxruntime(module, path, x):
    return module.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"input": x})[0]


def with_openvino(module, path, x):
    return module.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def with_opencv(module, path, x):
    net = module.dnn.readNetFromONNX(path)
    net.setInput(x)
    return net.forward()


RUNNERS = {"onnxruntime": with_onnxruntime, "openvino": with_openvino, "cv2": with_opencv}


def check(name, path):
    saved = np.load(path.with_suffix(".npz"))
    try:
        y = RUNNERS[name](importlib.import_module(name), str(path), saved["x"])
        np.testing.assert_allclose(y, saved["y"], rtol=0, atol=1e-4 * np.abs(saved["y"]).max())
    except Exception as error:
        print(f"  {path.stem}: {' '.join(str(error).split()):.300}")


def run(folder):
    """List the failures. Each file gets a process, since a runtime may crash."""
    files = sorted(folder.glob("*.onnx"))
    for name in filter(importlib.util.find_spec, RUNNERS):
        print(f"{name} {importlib.import_module(name).__version__}, {len(files)} files", flush=True)
        for path in files:
            (process := multiprocessing.Process(target=check, args=(name, path))).start()
            process.join()
            if process.exitcode:
                print(f"  {path.stem}: crashed", flush=True)


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](Path(sys.argv[2]))

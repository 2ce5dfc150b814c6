"""Every built-in layer's export, in other runtimes.

`python -m benchmarks.runtimes write FOLDER` exports the layers, with what they give here. It needs the `test` extra.
`python benchmarks/runtimes.py run FOLDER` needs only NumPy, and tries each of the runtimes that is installed.
"""

import importlib.util
import sys
from pathlib import Path

import numpy as np


def write(folder):
    import timl_jax as timl
    from tests.layers.cases import CASES, X
    from tests.nets import busy_weights, every_layer
    from timl_jax import layers as L

    whole, models = every_layer(), {name: (case.model, X) for name, case in CASES.items()}
    nets = {name: build().with_input_shape((67, 67)) if build().input_shape[1] > 67 else build()
            for name, build in timl.models.BY_NAME.items()}  # fmt: skip
    for layer in whole.layers:
        alone = type(layer)(**{**vars(layer), "inputs": ("input", "other")[: len(layer.inputs)], "name": "layer"})
        if len(shapes := set(whole.input_shapes(layer))) == 1:
            nets[layer.name] = timl.Net(*shapes, [*[L.Tanh(name="other")] * (len(layer.inputs) - 1), alone])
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


def run(folder):
    files = sorted(folder.glob("*.onnx"))
    for name, runner in {"onnxruntime": with_onnxruntime, "openvino": with_openvino, "cv2": with_opencv}.items():
        if not importlib.util.find_spec(name):
            continue
        print(f"{name} {(module := importlib.import_module(name)).__version__}, {len(files)} files")
        for path in files:
            saved = np.load(path.with_suffix(".npz"))
            try:
                y = runner(module, str(path), saved["x"])
                np.testing.assert_allclose(y, saved["y"], rtol=0, atol=1e-4 * np.abs(saved["y"]).max())
            except Exception as error:
                print(f"  {path.stem}: {' '.join(str(error).split()):.300}")


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](Path(sys.argv[2]))

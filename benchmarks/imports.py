"""Other programs' ONNX files, imported and compared with ONNX Runtime: `python -m benchmarks.imports [NAME ...]`.

A NAME is a torchvision or timm model, "unet", or a zoo graph such as "light_vgg19". Each file is imported, trained for
a step, and exported again. This needs torchvision, timm and onnxscript, and the `test` extra.
"""

import contextlib
import io
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import optax
import torch
from torch import nn

import timl_jax as timl
from tests.helpers import normal
from tests.interop.graphs import ZOO, run, with_drawn_weights

# A torchvision that is built for CUDA then imports beside a CPU build of torch.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")

import timm  # noqa: E402
import torchvision  # noqa: E402

FAMILIES = """mobilenet_v2 mobilenet_v3_small efficientnet_b0 convnext_atto regnety_002 densenet121 inception_v3
    shufflenet_v2_x0_5 squeezenet1_1 resnext26ts ghostnet_050 resnet50 unet fcn_resnet50 deeplabv3_mobilenet_v3_large"""


class UNet(nn.Module):
    """As it is usually written, with padding that depends on the sizes."""

    def __init__(self):
        super().__init__()
        widths = [(3, 8), (8, 16), (16, 32), (32, 16), (24, 8)]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in widths
        )
        self.ups = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.UpsamplingBilinear2d(scale_factor=2)])
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.blocks[:3]:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for up, block, skip in zip(self.ups, self.blocks[3:], skips[-2::-1], strict=True):
            x = up(x)
            rows, cols = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
            x = nn.functional.pad(x, [cols // 2, cols - cols // 2, rows // 2, rows - rows // 2])
            x = block(torch.cat([skip, x], 1))
        return self.head(x)


def module(name):
    """Give a net whose weights are drawn, with statistics that fit them, and an input for it."""
    torch.manual_seed(0)
    if name == "unet":
        net = UNet()
    elif name in torchvision.models.list_models():
        options = {"weights_backbone": None} if name.startswith(("fcn", "deeplab", "lraspp")) else {}
        net = torchvision.models.get_model(name, **options)
    else:
        net = timm.create_model(name)
    x = torch.randn(8, 3, *((299, 299) if "inception" in name else (50, 70) if name == "unet" else (128, 128)))
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
        for part in net.modules():
            part.momentum = 1.0
        net.train()(x)
    return net.eval(), x[:2]


def files(name, path):
    """Write each form of a net in turn, and yield its name and an input."""
    if zoo := [each for each in ZOO if each.stem == name]:
        onnx.save(with_drawn_weights(zoo[0]), path)
        yield "zoo", normal(1, 3, 224, 224)
        return
    net, x = module(name)
    ways = {
        "TorchScript": {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": 13},
        "dynamo": {"dynamo": True},
    }
    for way, options in ways.items():
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(net, (x,), path, **options)
        yield way, x.numpy()


def error(found, expected):
    found = found if isinstance(found, dict) else dict.fromkeys(expected, found)
    return max(np.abs(found[name] - y).max() / np.abs(y).max() for name, y in expected.items())


def trained(model, x):
    """Take one step, and give the new model."""
    optimizer, shape = optax.adam(1e-5), model.net.output_shape
    state = timl.TrainState.create(*model.weights, optimizer, jax.random.key(0))
    labels = np.zeros((len(x), *shape[1:]), int)
    state, metrics = jax.jit(timl.make_train_step(model.net, optimizer))(state, x, labels)
    before, after = jax.tree.leaves(model.params), jax.tree.leaves(state.params)
    assert np.isfinite(metrics.loss) and np.mean([*map(np.array_equal, before, after, strict=True)]) < 0.1
    return timl.Model(model.net, state.params, state.state, task="features")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| net | exporter | import, s | error | error after a step and an export |\n" + "| --- " * 5 + "|")
    for name in sys.argv[1:] or [*FAMILIES.split(), *(each.stem for each in ZOO)]:
        with tempfile.TemporaryDirectory() as folder:
            for way, x in files(name, path := Path(folder, "net.onnx")):
                start, model = time.perf_counter(), timl.interop.load_onnx(path)
                seconds, first = time.perf_counter() - start, error(model.apply(x), run(path, x))
                assert error(model.apply(2 * x), run(path, x)) > 1e-3, "the output hardly depends on the input"
                timl.interop.export_onnx(model := trained(model, x), path)
                print(f"| {name} | {way} | {seconds:.1f} | {first:.1e} | {error(model.apply(x), run(path, x)):.1e} |")
        jax.clear_caches()

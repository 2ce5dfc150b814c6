"""A model as a PyTorch module that takes raw pixels, on the device that JAX uses."""

import jax
import numpy as np
import torch
from torch import nn

from timl_jax import layers as L

GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if GPU else "cpu"
torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False


class Pending:
    """A result that `jax.block_until_ready` can wait for."""

    def __init__(self, result):
        self.result = result

    def block_until_ready(self):
        if GPU:
            torch.cuda.synchronize()


class WithinChannel(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.pool, self.alpha, self.beta = nn.AvgPool2d(layer.size, 1, layer.size // 2), layer.alpha, layer.beta

    def forward(self, x):
        return x * (1 + self.alpha * self.pool(x * x)) ** -self.beta


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class LayerNorm(nn.LayerNorm):
    """As in timm. With `channels_last`, the permutations copy nothing."""

    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class PixelLinear(nn.Linear):
    """A 1x1 convolution as timm's ConvNeXt runs it."""

    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Scale(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        return x * self.weight


PLAIN = {
    L.Relu: lambda x: nn.functional.relu(x, inplace=True),
    L.Silu: lambda x: nn.functional.silu(x, inplace=True),
    L.HardSwish: lambda x: nn.functional.hardswish(x, inplace=True),
    L.HardSigmoid: nn.functional.hardsigmoid,
    L.Gelu: nn.functional.gelu,
    L.Sigmoid: torch.sigmoid,
    L.Add: torch.add,
    L.Multiply: torch.mul,
    L.Concat: lambda *inputs: torch.cat(inputs, 1),
    L.Resize: lambda x, like: nn.functional.interpolate(x, like.shape[2:], mode="bilinear"),
}


def convert(layer, shape):
    match layer:
        case L.Conv() if ".mlp." in layer.name:
            return PixelLinear(shape[0], layer.filters)
        case L.Conv():
            return nn.Conv2d(
                shape[0], layer.filters, layer.window, layer.stride, layer.padding, 1, layer.groups, layer.bias
            )
        case L.MaxPool() | L.MeanPool():
            pool = nn.MaxPool2d if isinstance(layer, L.MaxPool) else nn.AvgPool2d
            return pool(layer.window, layer.stride, layer.padding, ceil_mode=layer.ceil_mode)
        case L.LRN():
            return (
                WithinChannel(layer)
                if layer.within_channel
                else nn.LocalResponseNorm(layer.size, layer.alpha, layer.beta)
            )
        case L.Dense():
            return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), layer.features))
        case L.BatchNorm():
            return nn.BatchNorm2d(shape[0])
        case L.Dropout():
            return nn.Dropout(layer.rate)
        case L.LayerNorm():
            return LayerNorm(shape[0], layer.eps)
        case L.Scale():
            return Scale(shape[0])
        case L.GlobalMeanPool():
            return nn.AdaptiveAvgPool2d(1)
    return Function(PLAIN[type(layer)])


class Module(nn.Module):
    def __init__(self, model, layout=torch.channels_last):
        super().__init__()
        net, self.wiring = model.net, [(layer.name, layer.inputs) for layer in model.net.layers]
        self.parts = nn.ModuleList(convert(layer, net.input_shapes(layer)[0]) for layer in net.layers)
        for layer, part in zip(net.layers, self.parts, strict=True):
            for name, tensor in part.named_parameters():
                own = model.params[layer.name]
                source = own["bias"] if name.endswith("bias") else own.get("weight", own.get("scale"))
                tensor.data = torch.tensor(np.asarray(source)).reshape(tensor.shape)
        self.last_reader = {source: name for name, inputs in self.wiring for source in inputs}
        self.layout = layout
        self.to(DEVICE, memory_format=layout)

    def forward(self, images):
        values = {"input": (images.contiguous(memory_format=self.layout).float() - 128) / 64}
        for (name, inputs), part in zip(self.wiring, self.parts, strict=True):
            values[name] = part(
                *[values.pop(each) if self.last_reader[each] == name else values[each] for each in inputs]
            )
        return values[name]


def ways(model, options):
    """Give the modules to time, by name. In float32, cuDNN is often faster without `channels_last`."""
    torch.compiler.reset()
    modules = {"PyTorch": Module(model)}
    if GPU:
        modules["PyTorch/NCHW"] = Module(model, torch.contiguous_format)
    if options.compile:
        layout = torch.contiguous_format if GPU and not options.bfloat16 else torch.channels_last
        modules["PyTorch/compiled"] = compiled = Module(model, layout)
        compiled.compile(dynamic=False, mode="reduce-overhead" if GPU else None)
    return modules


def trainer(module, images, labels, batch, bfloat16=False):
    """Give a function that runs one shuffled epoch of AdamW, with the data on the device."""
    images = torch.tensor(images, device=DEVICE).contiguous(memory_format=module.layout)
    labels = torch.tensor(labels, device=DEVICE)
    optimizer = torch.optim.AdamW(module.train().parameters(), 1e-4, fused=True)

    def epoch():
        for rows in torch.randperm(len(labels), device=DEVICE).split(batch):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
                loss = nn.functional.cross_entropy(module(images[rows]), labels[rows])
            loss.backward()
            optimizer.step()
        return loss.item()  # waits for the device

    return epoch


def predict(module, images):
    """Go from pixels in the host's memory to probabilities there."""
    with torch.inference_mode():
        return module(images.to(DEVICE)).softmax(1).cpu().numpy()

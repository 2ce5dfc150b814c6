"""Single layers with their input's gradient, as a net runs them: with the channels last, here and in PyTorch."""

import functools

import jax
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks import nets, pytorch
from benchmarks.timing import Report, race
from timl_jax import layers as L

SHAPES = [(16, 64, 56, 56), (5, 42, 37, 51), (8, 24, 9, 7)]
# PyTorch's form takes the images, and the scale and the bias of a normalisation.
LAYERS = {
    "Silu": (L.Silu(), lambda x, *_: F.silu(x)),
    "Gelu": (L.Gelu(), lambda x, *_: F.gelu(x)),
    "HardSwish": (L.HardSwish(), lambda x, *_: F.hardswish(x)),
    "HardSigmoid": (L.HardSigmoid(), lambda x, *_: F.hardsigmoid(x)),
    "Relu6": (L.Relu6(), lambda x, *_: F.relu6(x)),
    "GroupNorm": (L.GroupNorm(2), lambda x, *weights: F.group_norm(x, 2, *weights)),
    "LayerNorm": (
        L.LayerNorm(),
        lambda x, *weights: F.layer_norm(x.movedim(1, -1), x.shape[1:2], *weights).movedim(-1, 1),
    ),
    "Resize, nearest": (L.Resize(2), lambda x, *_: F.interpolate(x, None, 2)),
    "Resize, bilinear": (L.Resize(1.5, method="bilinear"), lambda x, *_: F.interpolate(x, None, 1.5, "bilinear")),
    "Pad, zeros": (L.Pad(2), lambda x, *_: F.pad(x, [2] * 4)),
    "Pad, reflect": (L.Pad(2, mode="reflect"), lambda x, *_: F.pad(x, [2] * 4, "reflect")),
    "Slice": (L.Slice(3, -3), lambda x, *_: x[:, 3:-3].clone()),
    "ChannelShuffle": (L.ChannelShuffle(2), lambda x, *_: F.channel_shuffle(x, 2)),
}


def ours(layer, params, x, cotangent):
    y, backward = jax.vjp(lambda params, x: layer.apply(params, {}, L.Context(layout="NHWC"), x)[0], params, x)
    return y, backward(cotangent)


def theirs(function, inputs, cotangent):
    return pytorch.Pending(torch.autograd.grad(function(*inputs), inputs, cotangent, allow_unused=True))


def main(options):
    report, rng = Report("layer, shape", ["PyTorch"]), np.random.default_rng(options.seed)
    for name, (layer, function) in LAYERS.items():
        for batch, *shape in SHAPES if options.wants(name) else ():
            params, out = layer.init(jax.random.key(0), tuple(shape))[0], layer.shape(tuple(shape))
            x, cotangent = (rng.standard_normal((batch, *each[1:], each[0]), "f") for each in (shape, out))
            first, last = (torch.tensor(each, device=pytorch.DEVICE).movedim(-1, 1) for each in (x, cotangent))
            inputs = [each.requires_grad_() for each in (first, first.new_ones(shape[0]), first.new_zeros(shape[0]))]
            own = functools.partial(jax.jit(functools.partial(ours, layer)), params, *jax.device_put((x, cotangent)))
            nets.check_same(np.asarray(own()[0]), function(*inputs).detach().movedim(1, -1).cpu())
            times = race({"ours": own, "PyTorch": functools.partial(theirs, function, inputs, last)})
            report.row(f"{name}, {'x'.join(map(str, (batch, *shape)))}", times)
    report.close()

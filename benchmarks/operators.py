"""Single operators with their gradients: under `jit`, beside the peers and beside our own eager call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import pytorch
from benchmarks.cases import FAMILIES
from benchmarks.timing import Report, race


def measure(case):
    first, *rest = case.arguments()
    arrays = jax.device_put([np.moveaxis(first, 1, -1) if case.layout == "NHWC" else first, *rest])
    tensors = [torch.tensor(x, device=pytorch.DEVICE) if np.ndim(x) else x for x in (first, *rest)]
    if case.layout == "NHWC":
        tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    # The floats come first, and are what the gradient is taken in.
    count = sum(jnp.issubdtype(x.dtype, jnp.floating) for x in arrays) if case.gradient else 0
    trained = [tensor.requires_grad_() for tensor in tensors[:count]]
    gradient = cotangent = None
    if trained:
        gradient = torch.randn_like(case.theirs(*tensors))
        cotangent = jnp.asarray(gradient.cpu().numpy())
        cotangent = jnp.moveaxis(cotangent, 1, -1) if case.layout == "NHWC" else cotangent

    def in_jax(fn, cotangent, *arrays):
        if not trained:
            return fn(*arrays)
        y, pull = jax.vjp(lambda *floats: fn(*floats, *arrays[count:]), *arrays[:count])
        return y, pull(cotangent)

    def in_pytorch():
        y = case.theirs(*tensors)
        result = torch.autograd.grad(y, trained, gradient) if trained else y
        return pytorch.Pending(result)

    ours, plain = (functools.partial(in_jax, fn) for fn in (case.ours, case.plain))
    functions = {"ours": jax.jit(ours), "plain JAX": jax.jit(plain), "ours, eager": ours}
    contenders = {name: functools.partial(fn, cotangent, *arrays) for name, fn in functions.items()}
    return race(contenders | {"PyTorch": in_pytorch}, rounds=5)


def main(options):
    for family in FAMILIES:
        if cases := [case for case in family(options.seed) if options.wants(f"{family.__name__} {case.name}")]:
            report = Report(family.__name__, ["PyTorch", "plain JAX", "ours, eager"])
            for case in cases:
                report.row(case.name, measure(case))
            report.close()

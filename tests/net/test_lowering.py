"""A lowered net, with its fused kernels, against the same net as written, in float64 and so in XLA alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import timl_jax as timl
from tests.helpers import assert_close, cpu_mesh, normal
from tests.nets import busy_weights
from timl_jax import layers as L
from timl_jax.net._lowering import lower_net

NET = timl.Net(
    (3, 13, 12),
    [
        *(L.Conv(9, 3, padding=1), L.MaxPool(3, stride=2), L.Relu(), L.LRN(3, alpha=0.5, name="trunk")),
        *(L.Conv(9, 3, padding=1, groups=9), L.BatchNorm(name="branch"), L.Add(inputs=["trunk", "branch"]), L.Relu()),
        *(L.ConvTranspose(5, 2, stride=2), L.Relu(), L.MeanPool(3, stride=2, padding=1, count_padding=False)),
        *(L.Conv(6, 2, bias=False), L.BatchNorm(affine=False), L.Relu(), L.MaxPool(2)),
        *(L.Conv(4, 1), L.Relu(), L.Dense(7, bias=False), L.BatchNorm(), L.Relu(), L.Dense(3)),
    ],
)
WEIGHTS, X, MASK = busy_weights(NET), normal(8, 3, 13, 12), np.arange(8) < 6


def loss(params, x, written=False, **options):
    """Perturbing every layer keeps each apart."""
    perturb = {layer.name: 0.0 for layer in NET.layers} if written else None
    y, state = NET.apply(params, WEIGHTS[1], x, perturb=perturb, **options)
    return jnp.sin(y).sum(), (y, state)


def as_written(transform, *arguments, **options):
    with jax.enable_x64():
        return jax.jit(transform(functools.partial(loss, written=True, **options)))(
            *jax.tree.map(np.float64, arguments)
        )


def assert_same(found, expected):
    """A bias before a batch normalisation has a gradient of zero, so scale each tree as a whole."""
    for ours, wanted in zip(found, expected, strict=True):
        assert_close(*(np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (ours, wanted)), 1e-4)


def gradient(fn):
    def both(params, x):
        grads, outputs = jax.grad(fn, (0, 1), has_aux=True)(params, x)
        return *grads, *outputs

    return both


def test_runs_of_layers_become_one_step_unless_a_value_between_is_needed():
    def kinds(kept):
        return [type(step.layer).__name__[0] for step in lower_net(NET.layers, NET.shapes, WEIGHTS[0], kept)]

    assert "".join(kinds([])) == "CFLCFCFCFCFDFD"
    assert "".join(kinds(["conv1", "branch"])) == "CFFLCFFCFCFCFDFD"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"train": True}, {"train": True, "mask": MASK, "freeze": ["conv1", "branch"]}])
def test_outputs_state_and_gradients(options):
    found = jax.jit(gradient(functools.partial(loss, **options)))(WEIGHTS[0], X)
    assert_same(found, as_written(gradient, WEIGHTS[0], X, **options))


@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
def test_the_plain_forms_that_other_platforms_run(train):
    options = {"train": train, "mask": MASK}
    exported = jax.export.export(jax.jit(gradient(functools.partial(loss, **options))))(WEIGHTS[0], X)
    assert_same(exported.call(WEIGHTS[0], X), as_written(gradient, WEIGHTS[0], X, **options))


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    def derivatives(fn):
        def along(params, x):
            return jax.jvp(lambda params, x: fn(params, x)[1][0], (params, x), (params, x))[1]

        def both(params, x):
            forward_over_reverse = jax.jvp(lambda x: gradient(fn)(params, x)[:2], (x,), (x,))[1]
            reverse_over_reverse = jax.grad(lambda x: (gradient(fn)(params, x)[1] ** 2).sum())(x)
            return along(params, x), *forward_over_reverse, reverse_over_reverse

        return both

    found = jax.jit(derivatives(functools.partial(loss, train=True)))(WEIGHTS[0], X)
    assert_same(found, as_written(derivatives, WEIGHTS[0], X, train=True))


@pytest.mark.slow
def test_an_ensemble_whichever_of_vmap_and_grad_is_outside():
    members, train = [WEIGHTS[0], busy_weights(NET, 1)[0]], functools.partial(loss, train=True)
    stacked, single = jax.tree.map(lambda *each: np.stack(each), *members), jax.jit(gradient(train))
    expected = jax.tree.map(lambda *each: np.stack(each), *(single(params, X)[0] for params in members))
    inside = jax.jit(jax.vmap(gradient(train), (0, None)))(stacked, X)[0]
    outside = jax.jit(jax.grad(lambda params: jax.vmap(train, (0, None))(params, X)[0].sum()))(stacked)
    assert_same([inside, outside], [expected] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["shard_map", "vmap"])
def test_statistics_span_devices_of_which_one_has_no_real_example(mapping):
    def part(params, x, mask):
        total, (y, state) = loss(params, x, train=True, mask=mask, axis_name="batch")
        return jax.lax.psum(total, "batch"), (y, state)

    def whole(params, x):
        if mapping == "vmap":
            mapped = jax.vmap(part, (None, 0, 0), (None, (0, None)), axis_name="batch")
            return mapped(params, x.reshape(4, 2, *x.shape[1:]), MASK.reshape(4, 2))
        mesh, split = cpu_mesh("batch", jax.sharding.AxisType.Auto), jax.P("batch")
        specs = {"in_specs": (jax.P(), split, split), "out_specs": (jax.P(), (split, jax.P()))}
        return jax.shard_map(part, mesh=mesh, **specs)(params, x, MASK)

    assert_same(jax.jit(gradient(whole))(WEIGHTS[0], X), as_written(gradient, WEIGHTS[0], X, train=True, mask=MASK))


def test_gradients_inside_scan_and_checkpoint():
    train = functools.partial(loss, train=True)
    scanned = jax.jit(lambda xs: jax.lax.map(functools.partial(gradient(jax.checkpoint(train)), WEIGHTS[0]), xs))
    found = jax.tree.map(lambda leaf: leaf[1], scanned(np.stack([-X, X])))
    assert_same(found, jax.jit(gradient(train))(WEIGHTS[0], X))


@dataclasses.dataclass(frozen=True)
class Ramp(L.Layer, layout="NHWC"):
    def apply(self, params, state, context, x):
        return x * jnp.arange(x.shape[-1])[None, None, None], state


@dataclasses.dataclass(frozen=True)
class RampedRelu(L.Relu):
    """It overrides a built-in layer, and so is neither fused nor given NHWC."""

    def apply(self, params, state, context, x):
        y, state = super().apply(params, state, context, x)
        return Ramp().apply(params, state, context, y)[0] + jnp.arange(x.shape[1])[None, :, None, None], state


def test_each_layer_gets_the_layout_that_its_own_class_declares():
    x, ramp = normal(2, 3, 4, 5), np.arange(3)[:, None, None]
    net = timl.Net((3, 4, 5), [Ramp(), RampedRelu(), L.MaxPool(1)])
    assert_close(net.apply({}, {}, x)[0], np.maximum(x * ramp, 0) * ramp + ramp)

"""`accelerate` against the function that it is given."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import timl_jax as timl
from tests.helpers import assert_close, compilations, cpu_mesh, normal, refuses
from tests.kernels.guarded import SEEDS

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="nothing is rewritten on an accelerator")

X, W = normal(4, 6, 7, 3), normal(3, 3, 3, 3, seed=1) / 4
THEIRS = ("conv_general_dilated", "reduce_window_max", "reduce_window_sum", "select_and_scatter_add")


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def left(fn, *arguments):
    text = str(jax.make_jaxpr(fn)(*arguments))
    return [name for name in THEIRS if name in text]


def with_gradients(fn):
    def both(*arguments):
        y, pull = jax.vjp(fn, *arguments)
        return y, pull(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return both


def check(fn, *arguments, orders=("inside", "outside")):
    expected = jax.jit(with_gradients(fn))(*arguments)
    forms = {"inside": with_gradients(timl.accelerate(fn)), "outside": timl.accelerate(with_gradients(fn))}
    assert_close(jax.jit(lambda *each: [forms[o](*each) for o in orders])(*arguments), [expected] * len(orders), 1e-4)
    return [name for order in orders for name in left(forms[order], *arguments)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_any_convolution_in_any_order_of_axes(seed):
    rng = np.random.default_rng(seed)
    axes, kind = int(rng.integers(1, 3)), seed // 2 % 3

    def some(*choices):
        return rng.choice(choices, axes).tolist()

    strides, spreads = (some(1), some(2, 3)) if kind == 0 else (some(1, 2, 3), some(1))
    groups, batch_groups = (1, int(rng.integers(1, 3))) if kind == 1 else (int(rng.choice([1, 2, 6])), 1)
    shapes = (4, 6, *some(9, 10, 12)), (6, 6 // groups, *some(1, 2, 3, 4))
    numbers = lax.ConvDimensionNumbers(*(tuple(rng.permutation(axes + 2).tolist()) for _ in range(3)))
    x, w = (normal(*shape).transpose(np.argsort(spec)) for shape, spec in zip(shapes, numbers, strict=False))
    options = list(zip(some(-1, 0, 1, 5), some(-1, 0, 2, 7), strict=True)), spreads, some(1, 1, 2), numbers

    def fn(x, w):
        return lax.conv_general_dilated(x, w, strides, *options, groups, batch_groups)

    check(fn, x, w)
    assert not left(timl.accelerate(fn), x, w)


@pytest.mark.parametrize(
    "window, strides, padding",
    [
        ((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        ((1, 5, 4, 1), (1, 1, 3, 1), ((0, 0), (4, 0), (1, 3), (0, 0))),
        ((1, 1, 3, 2), (1, 1, 2, 1), "SAME"),
        ((1, 1, 1, 2), (1, 1, 1, 2), "SAME"),
        ((3, 1, 1, 1), (1, 1, 1, 1), "VALID"),
    ],
)
def test_pooling_keeps_its_padding_its_ties_and_its_exact_sums(window, strides, padding):
    def fn(x):
        kinds = (-np.inf, lax.max), (0.0, lax.add)
        return jnp.stack([lax.reduce_window(x, *kind, window, strides, padding) for kind in kinds])

    x = X.round() - 3
    assert not check(fn, x)
    np.testing.assert_array_equal(timl.accelerate(fn)(x), fn(x))


@jax.custom_jvp
def doubled_slope(x, w, count):
    return conv(x, w) * count


doubled_slope.defjvp(lambda p, t: (doubled_slope(*p), 2 * conv(t[0], p[1]) + conv(p[0], t[1])))


@jax.custom_vjp
def own_backward(x, w, count):
    return conv(x, w) * count, x


own_backward.defvjp(lambda x, w, n: (own_backward(x, w, n), w), lambda w, g: (conv(g[0], w) + g[1], 3 * w, None))

NESTED = {
    "jit": jax.jit(jax.jit(conv)),
    "scan": lambda x, w: lax.scan(lambda x, w: (jnp.tanh(conv(x, w)), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w: (
        lax.cond(x.sum() > 0, lambda: conv(x, w), lambda: x) + lax.cond(x.sum() > 0, lambda: x, lambda: conv(x, -w))
    ),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(conv(x, w))),
    "custom_jvp": lambda x, w: doubled_slope(x, w, jnp.int32(2)),
    "custom_vjp": jax.jit(lambda x, w: own_backward(x, w, jnp.int32(2))[0]),
    "vmap": lambda x, w: jax.vmap(conv, (None, 0))(x, jnp.stack([w, -w])),
    "a gradient": lambda x, w: jax.grad(lambda x: jnp.sin(conv(x, w)).sum())(x),
}


@pytest.mark.parametrize("name", NESTED)
def test_it_reaches_inside(name):
    assert not check(NESTED[name], X, W)


def test_while_loops_forward_mode_and_shard_map():
    def looped(x, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, conv(c[1], w)), (0, x))[1]

    assert_close(jax.jvp(timl.accelerate(looped), (X, W), (X, W)), jax.jvp(looped, (X, W), (X, W)))
    assert not left(timl.accelerate(looped), X, W)
    mesh, split = cpu_mesh("batch", jax.sharding.AxisType.Auto), jax.P("batch")
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    inside, outside = mapped(timl.accelerate(NESTED["scan"])), timl.accelerate(mapped(NESTED["scan"]))
    assert not left(inside, X, W)
    found = [jax.jit(with_gradients(each))(X, W) for each in (inside, outside)]
    assert_close(found, [jax.jit(with_gradients(NESTED["scan"]))(X, W)] * 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: conv(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)),
        lambda x, w: conv(x[:0], w),
        lambda x, w: lax.conv(x[None, None, 0], w[None, :1], (1, 1, 1), "SAME"),
        lambda x, w: lax.conv_general_dilated(x[:, :3], w, (2, 2), ((0, 0), (1, 1)), (2, 2)),
        lambda x, w: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "SAME", None, (1, 2, 2, 1)),
        lambda x, w: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1, 1), (1,) * 4, ((0, 0), (2, 2), (0, 0), (0, 0))),
        lambda x, w: lax.reduce_window(x, 0.0, lax.add, (2, 1, 2, 1), (1,) * 4, "VALID"),
        lambda x, w: lax.reduce_window(x, 1.0, lax.max, (1, 2, 2, 1), (1,) * 4, "VALID"),
    ],
)
def test_what_the_kernels_do_not_cover_stays_as_it_was(fn):
    assert str(jax.make_jaxpr(timl.accelerate(fn))(X, W)) == str(jax.make_jaxpr(fn)(X, W))


def test_arguments_and_results_may_be_anything_and_a_second_call_compiles_nothing():
    inner = jax.jit(conv)

    @timl.accelerate
    def fn(arrays, name, *, twice):
        """Its own words."""
        y = inner(arrays["x"], arrays["w"])
        return {"y": conv(y, arrays["w"]) if twice else y, "name": name, "x": arrays["x"], "none": None}

    result = fn(arrays := {"x": jnp.asarray(X), "w": W}, "first", twice=True)
    assert (result["name"], result["none"], fn.__doc__) == ("first", None, "Its own words.")
    assert result["x"] is arrays["x"]
    assert_close(result["y"], conv(conv(X, W), W))
    with compilations() as seen:
        fn(arrays, "second", twice=True)
    assert not seen
    with jax.checking_leaks():
        assert jax.jit(timl.accelerate(lambda x: x + 1))(1.0) == 2
    with refuses("takes a function", TypeError):
        timl.accelerate({"params": W})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Flax Linen", "Flax NNX", "Equinox", "depthwise"])
def test_nets_of_flax_and_equinox(name):
    pytest.importorskip("flax"), pytest.importorskip("equinox")
    from benchmarks.frameworks import NETS

    params, logits = NETS[name](images := normal(2, 8, 8, 3))
    assert not check(logits, params, images, orders=["inside"])


@pytest.mark.slow
def test_an_nnx_model_is_updated_in_place_as_it_is_without():
    nnx = pytest.importorskip("flax.nnx")

    def loss(model, x):
        return jnp.square(model(x)).mean()

    def two_steps(loss):
        norm = nnx.BatchNorm(3, rngs=(rngs := nnx.Rngs(0)))
        model = nnx.Sequential(nnx.Conv(3, 3, (3, 3), rngs=rngs), norm, nnx.Dropout(0.5, rngs=rngs), norm)
        step = nnx.jit(nnx.value_and_grad(loss))
        return step(model, X)[0], step(model, X)[0], norm.mean[...], norm.var[...]

    assert_close(two_steps(timl.accelerate(loss)), two_steps(loss), 1e-4)


def test_an_nnx_model_keeps_what_it_sets_and_any_other_change_is_refused():
    nnx = pytest.importorskip("flax.nnx")

    class Changing(nnx.Module):
        def __init__(self):
            self.dropout, self.last = nnx.Dropout(0.5), nnx.data(None)

        def run(self, x):
            self.eval()
            self.last = 2 * x
            self.seen = nnx.Intermediate(x + 1)
            return self

    model, x = Changing(), jnp.ones(2)
    assert timl.accelerate(model.run)(x) is timl.accelerate(functools.partial(model.run, x=2 * x))() is model
    assert model.dropout.deterministic
    assert_close([model.last, model.seen[...]], [4 * x, 3 * x])
    with refuses("cannot carry back"):
        timl.accelerate(lambda model: delattr(model, "dropout"))(model)

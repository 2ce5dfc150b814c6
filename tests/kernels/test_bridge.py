"""Kernels inside XLA: the interface, the threads, the names, and what happens when they cannot run."""

import concurrent.futures
import functools
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import timl_jax as timl
from tests import reference
from tests.helpers import assert_close, cpu_mesh, normal, tiny_net
from tests.nets import busy_weights
from timl_jax.kernels import _bridge, _threads
from timl_jax.kernels._kernel import Buffer, Kernel, Stage
from timl_jax.kernels._language import Type

HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device("cpu"):
        yield


def python(program, **environment):
    command = [sys.executable, "-c", f"import jax, numpy as np, timl_jax as timl\n{program}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return done


def kernels_in(lowered):
    return set(re.findall(r"@timl_(\w+)_[0-9a-f]{32}", lowered.as_text()))


def c_layout(name):
    """Give the byte offset of each field of a structure in the header, and its size, by the rules of 64-bit C."""
    text = re.sub(r"//.*", "", HEADER.read_text())
    body = re.search(rf"struct {name} \{{(.*?)\}}", text, re.DOTALL)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", body)
    offsets, end = {}, 0
    for kind, field in re.findall(r"(\w+\**) (\w+);", body):
        if kind.endswith("*") or kind in ("size_t", "int64_t"):
            size = 8
        else:
            size = c_layout(kind)[1] if re.search(rf"struct {kind} \{{", text) else 4
        offsets[field] = end + -end % min(size, 8)
        end = offsets[field] + size
    return offsets, end + -end % 8


@pytest.mark.parametrize("structure", _threads.FIELDS)
def test_the_offsets_are_those_of_the_header_that_jaxlib_ships(structure):
    offsets, size = c_layout(f"XLA_FFI_{structure}")
    ours = _threads.FIELDS[structure]
    assert {field: 8 * word for field, word in ours.items()} == {field: offsets[field] for field in ours}
    if structure.endswith("_Args"):  # we fill these in, so no field may be left out
        assert size == 8 * (len(ours) + 2)


def test_a_net_runs_on_kernels_and_only_where_they_may():
    net, x = tiny_net(), normal(4, 1, 8, 8)
    params, state = busy_weights(net)
    gradient = jax.jit(jax.grad(lambda params, x, **how: net.apply(params, state, x, train=True, **how)[0].sum()))
    expected = {"conv_y", "conv_x", "conv_w", "moments", "finish", "finish_backward"}
    assert kernels_in(gradient.lower(params, x)) == expected
    for platform in ("cuda", "tpu"):
        assert not kernels_in(gradient.trace(params, x).lower(lowering_platforms=(platform,)))
    mesh = cpu_mesh("batch", jax.sharding.AxisType.Auto)
    assert not kernels_in(gradient.lower(params, jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))))
    exported = jax.export.export(gradient)(params, x)
    assert "custom_call @timl" not in exported.mlir_module()
    assert_close(exported.call(params, x), gradient(params, x))


@pytest.mark.parametrize(("method", "generated"), [("lax", 0), ("im2col", 0), ("dft", 0), ("winograd", 1), ("auto", 1)])
def test_only_auto_and_winograd_are_generated_and_only_in_float32(method, generated):
    conv = jax.jit(functools.partial(timl.conv2d, method=method, layout="NHWC"))
    for dtype, count in [("float32", generated), ("bfloat16", 0)]:
        assert len(kernels_in(conv.lower(jnp.ones((2, 8, 8, 3), dtype), jnp.ones((4, 3, 3, 3), dtype)))) == count


def gradient_digest():
    net = timl.models.separable((3, 24, 24))
    net = timl.Net(net.input_shape, [timl.layers.Conv(24, 3), timl.layers.Conv(24, 3), *net.layers[:6]])
    (params, state), x = busy_weights(net), normal(24, 3, 24, 24)
    pull = jax.jit(lambda params: jax.vjp(lambda p: net.apply(p, state, x, train=True)[0], params))
    gradient = jax.jit(lambda params: (both := pull(params))[1](both[0]))

    def digest():
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(gradient(params)))).hexdigest()

    return digest


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_threads():
    digest = gradient_digest()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # they also race to compile
        found = set(pool.map(lambda _: jax.default_device("cpu")(digest)(), range(48)))
    program = "from tests.kernels.test_bridge import gradient_digest\nprint(gradient_digest()())"
    assert len(found | {python(program, PJRT_NPROC=count).stdout.strip() for count in ("1", "64")}) == 1


@pytest.mark.slow
def test_a_cached_program_runs_in_another_process(tmp_path):
    program = """
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
{}
conv = jax.jit(lambda x: timl.conv2d(x, x, method="auto"))
conv.lower(np.ones((1, 2, 3, 3), "f"))
hits.clear()
print(np.asarray(conv(np.ones((1, 2, 3, 3), "f"))).item(), sum(hits))
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    other_cpu = "from timl_jax.kernels import _machine\n_machine.host().identity += ' and one more feature'"
    setups = ["", "timl.remainder(np.ones(3, 'f'), 2)", other_cpu]
    assert [python(program.format(each), **cache).stdout.split() for each in setups] == [
        ["18.0", "0"],
        ["18.0", "1"],
        ["18.0", "0"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("import sys; sys.modules['llvmlite.binding'] = None", "llvmlite"),
        ("import llvmlite.binding as b; b.check_jit_execution = lambda: open('/no/executable/memory')", "executable"),
        ("from timl_jax.kernels import _threads; _threads.API_VERSION = 7, 0", "changed to version 0"),
    ],
)
def test_a_machine_that_cannot_run_kernels_uses_xla_and_warns_once(fault, reason):
    program = f"""{fault}
x = np.ones((2, 2, 3, 3), "f")
print(timl.conv2d(x, x, method="auto").sum(), timl.remainder(x, 0.75).sum(), timl.batch_norm_stats(x).mean.sum())
"""
    done = python(program, PYTHONWARNINGS="always:timl-jax")
    assert done.stdout.split() == ["72.0", "9.0", "2.0"]
    assert done.stderr.count("UserWarning") == 1 and reason in done.stderr


def test_a_kernel_with_an_unresolved_symbol_is_not_registered():
    def body(code, item, scratch, y):
        y.store(code.call("a_function_that_no_library_has", Type("float")))

    with pytest.warns(UserWarning, match="cannot use its CPU kernels"):
        assert _bridge.launcher(Kernel("unresolved", [], [Buffer((1,))], [Stage((1,), body)], 1)) is None
    assert not [name for name in _bridge._registered if "unresolved" in name]


def test_scratch_that_cannot_be_allocated_is_an_error_and_wrong_shapes_are_refused():
    stages = [Stage((1,), lambda code, item, scratch, x, y: y.store(x.scalar()))]
    launch = _bridge.launcher(Kernel("huge", [Buffer((1,))], [Buffer((1,))], stages, 1, private=2**58))
    with pytest.raises(jax.errors.JaxRuntimeError, match="could not allocate"):
        jax.block_until_ready(jax.jit(launch)(jnp.ones(1)))
    with pytest.raises(TypeError, match="takes"):
        launch(jnp.ones(2))


def test_empty_batches_run_no_kernel():
    x, w = np.zeros((0, 5, 5, 2), "f"), normal(3, 2, 3, 3)

    def total(x, w):
        y = timl.lrn(timl.conv2d(x, w, method="auto", layout="NHWC"), layout="NHWC")
        return timl.remainder(timl.max_pool(y, 2, layout="NHWC"), 3.0).sum()

    dx, dw = jax.grad(total, (0, 1))(x, w)
    assert dx.shape == x.shape and not np.asarray(dw).any()
    assert jax.vmap(lambda w: timl.conv2d(normal(1, 2, 3, 3), w, method="auto"))(np.zeros((0, *w.shape), "f")).size == 0


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((8, 16, 224, 224), (16, 16, 7, 7), 1),
        ((4, 32, 136, 136), (32, 1, 13, 13), 32),
        ((1, 128, 128, 128), (128, 128, 9, 9), 1),
        ((2, 512, 7, 7), (512, 512, 3, 3), 1),
    ],
)
def test_scratch_is_at_most_twice_that_of_lax(x, w, groups):
    def scratch(method):
        conv = functools.partial(timl.conv2d, padding="same", groups=groups, method=method)
        gradient = jax.jit(jax.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1)))
        arguments = (jax.ShapeDtypeStruct(shape, "float32") for shape in (x, w))
        return gradient.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert scratch("auto") <= 2 * scratch("lax")


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "side", "window", "stride"), [(3, 67, 7, 2), (96, 27, 5, 1), (256, 14, 3, 1)])
def test_the_largest_tiles_stay_accurate_on_raw_pixels(channels, side, window, stride):
    x, w = 128 + 60 * normal(8, channels, side, side), normal(32, channels, window, window, seed=1)
    y, pull = jax.vjp(functools.partial(timl.conv2d, stride=stride, method="auto"), x, w)
    g = normal(*y.shape, seed=2)
    expected = reference.conv2d(x, w, stride=(stride,) * 2), reference.conv2d(x, w, g, stride=(stride,) * 2)
    assert_close((y, pull(g)), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator",
    [
        lambda x: timl.max_pool(x, 3, stride=2, padding=1),
        lambda x: timl.mean_pool(x, (5, 4), stride=3, padding=2, count_padding=False),
        lambda x: timl.max_pool(x, 2, layout="NHWC"),
        lambda x: timl.lrn(x, size=4, alpha=0.5),
        lambda x: timl.batch_norm(x, *timl.batch_norm_stats(x, channel_axis=-1), channel_axis=-1),
        lambda x: timl.remainder(x, 0.37) * x,
    ],
)
def test_every_transformation_agrees_with_float64(operator):
    def transformed(x):
        def total(x):
            return jnp.sin(operator(x)).sum()

        y, pull = jax.vjp(operator, x[0])
        again = jax.linear_transpose(pull, y)((x[1],))
        nested = jax.vmap(jax.vmap(operator))(x[:, None]), jax.grad(lambda x: jax.vmap(total)(x).sum())(x)
        return (
            nested,
            again,
            jax.jvp(jax.grad(total), (x[0],), (x[1],)),
            jax.jacrev(lambda x: operator(x).sum((1, 2, 3)))(x[0]),
        )

    x = normal(2, 2, 3, 7, 9)
    with jax.enable_x64():
        expected = jax.jit(transformed)(reference.wide(x))
    compiled = jax.jit(transformed)
    assert kernels_in(compiled.lower(x))
    assert_close([compiled(x), jax.export.export(compiled)(x).call(x)], [expected] * 2, 2e-5)


def test_every_thread_treats_subnormal_numbers_alike():
    x, w = np.full((64, 8, 64, 64), 1e-39, "f"), np.full((8, 8, 1, 1), 1e30, "f")
    conv = jax.jit(functools.partial(timl.conv2d, method="auto"))
    assert len(np.unique([conv(x, w) for _ in range(4)])) == 1

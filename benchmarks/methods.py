"""Check "auto" on convolutions drawn from a seed, and fit its cost model: `python -m benchmarks.methods [SEED]`."""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.timing import race
from timl_jax.ops.conv import choose
from timl_jax.ops.conv.primitive import convolve
from timl_jax.ops.conv.problem import Problem
from timl_jax.ops.windows import Windows


def drawn(rng):
    while True:
        window, stride, batch = (
            int(rng.choice(each)) for each in ([1, 3, 3, 3, 3, 5, 5, 7], [1, 1, 1, 1, 2], [1, 1, 4, 8, 16, 32, 64, 100])
        )
        side, channels = int(5 * 16 ** rng.random()), int(np.exp(rng.uniform(0.5, 6.2)))
        filters = int(np.clip(channels * np.exp(rng.uniform(-0.3, 1)), 16, 512))
        problem = Problem(Windows.over((side, side), window, stride, window // 2), channels, filters)
        patches = batch * channels * window**2 * np.prod(problem.windows.out)
        if 1e7 < patches * filters < 1.5e9 and patches < 3e7 and channels * filters * side**2 < 3e7:
            yield problem, batch


def with_gradients(problem, method, x, w, y):
    output, pull = jax.vjp(functools.partial(convolve, result="y", problem=problem, method=method), x, w)
    return output, pull(y)


def contenders(problem, batch, encoded):
    """Give each method's output and gradients or, from weights that are encoded ahead, its output."""
    x, w, y = (jnp.ones(problem.array_shape(name, batch)) for name in "xwy")
    for method in ["lax", *choose.candidates(problem)]:
        kernels = choose.kernels(method, problem, batch)
        if not encoded:
            yield method, functools.partial(jax.jit(functools.partial(with_gradients, problem, method)), x, w, y)
        elif method == "lax":
            yield method, functools.partial(jax.jit(kernels.y), x, w)
        else:
            yield method, functools.partial(jax.jit(kernels.from_encoded), x, jax.jit(kernels.encode_w.apply)(w))


def main(seed):
    regrets, rows = {False: [], True: []}, []
    for problem, batch in itertools.islice(drawn(np.random.default_rng(seed)), 24):
        for encoded, passes in [(False, 3), (True, 1)]:
            timed = race(dict(contenders(problem, batch, encoded)), rounds=3, sample=0.01)
            times, chosen = {name: np.median(timed[name]) for name in timed}, choose.fastest(problem, batch, encoded)
            regrets[encoded].append(times[chosen] / min(times.values()))
            rows += [choose.work(m, problem, batch, encoded) * passes / times[m] / 1e9 for m in list(times)[1:]]
            shown = {name: round(1000 * float(each), 2) for name, each in times.items()}
            print(*(problem.array_shape(name, batch) for name in "xw"), shown, chosen, f"{regrets[encoded][-1]:.2f}")
    for name, each in zip(("training", "inference"), regrets.values(), strict=True):
        print(f"{name}, auto over the fastest: geometric mean {np.exp(np.log(each).mean()):.2f}, worst {max(each):.2f}")
    print("fitted nanoseconds:", scipy.optimize.nnls(np.array(rows), np.ones(len(rows)))[0].round(3))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)

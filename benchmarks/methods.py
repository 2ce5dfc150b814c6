"""Check "auto" on convolutions drawn from a seed, and fit its cost model: `python -m benchmarks.methods [SEED]`."""

import functools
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


def main(seed):
    regrets, rows = [], []
    for _, (problem, batch) in zip(range(24), drawn(np.random.default_rng(seed)), strict=False):
        arrays = [jnp.ones(shape if name == "w" else (*shape, batch)) for name, shape in problem.shapes.items()]
        methods = choose.candidates(problem)
        contenders = {
            m: functools.partial(jax.jit(functools.partial(with_gradients, problem, m)), *arrays)
            for m in ["lax", *methods]
        }
        times = {name: np.median(each) for name, each in race(contenders, rounds=3, sample=0.01).items()}
        regrets.append(times[chosen := choose.fastest(problem, batch)] / min(times.values()))
        rows += [choose.work(method, problem, batch) / (times[method] / 3 * 1e9) for method in methods]
        print(
            *(each.shape for each in arrays[:2]), {name: round(1000 * float(t), 1) for name, t in times.items()}, chosen
        )
    print(
        f"auto over the fastest method: geometric mean {np.exp(np.log(regrets).mean()):.2f}, worst {max(regrets):.2f}"
    )
    print("fitted nanoseconds:", scipy.optimize.nnls(np.array(rows), np.ones(len(rows)))[0].round(3))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)

"""Check the choice among XLA's convolution methods, and fit its costs: `python -m benchmarks.methods [SEED]`."""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.timing import race
from timl_jax._windows import Windows
from timl_jax.ops._conv import _methods
from timl_jax.ops._conv._problem import Problem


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


def with_gradients(kernels, x, w, y):
    return kernels.y(x, w), kernels.x(w, y), kernels.w(x, y)


def contenders(problem, batch):
    arrays = [jnp.ones(problem.array_shape(name, batch)) for name in "xwy"]
    for method in ["lax", *_methods.likely_methods(problem)]:
        compiled = jax.jit(functools.partial(with_gradients, _methods.xla_passes(method, problem, batch)))
        yield method, functools.partial(compiled, *arrays)


def main(seed):
    regrets, rows = [], []
    for problem, batch in itertools.islice(drawn(np.random.default_rng(seed)), 24):
        timed = race(dict(contenders(problem, batch)), rounds=3, sample=0.01)
        times, chosen = {name: np.median(timed[name]) for name in timed}, _methods.fastest_method(problem, batch)
        regrets.append(times[chosen] / min(times.values()))
        rows += [_methods.method_work(method, problem, batch) * 3 / times[method] / 1e9 for method in list(times)[1:]]
        shown = {name: round(1000 * float(each), 2) for name, each in times.items()}
        print(*(problem.array_shape(name, batch) for name in "xw"), shown, chosen, f"{regrets[-1]:.2f}")
    print(f"chosen over fastest: geometric mean {np.exp(np.log(regrets).mean()):.2f}, worst {max(regrets):.2f}")
    print("fitted nanoseconds:", scipy.optimize.nnls(np.array(rows), np.ones(len(rows)))[0].round(3))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)

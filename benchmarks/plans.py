"""Check the CPU kernels' plans for convolutions, and fit their costs: `python -m benchmarks.plans [SEED [COUNT]]`."""

import functools
import itertools
import sys

import jax
import numpy as np
import scipy.optimize

from benchmarks.timing import race
from timl_jax._windows import Windows
from timl_jax.kernels import _bridge
from timl_jax.kernels._conv import _planning
from timl_jax.kernels._conv._convolution import Convolution


def drawn(rng):
    while True:
        window, stride, batch = (
            int(rng.choice(each)) for each in ([1, 1, 2, 3, 3, 3, 3, 4, 5, 7], [1, 1, 1, 2], [1, 8, 16, 32, 64, 100])
        )
        side, channels = int(4 * 20 ** rng.random()), int(np.exp(rng.uniform(0.5, 6.5)))
        filters = int(np.clip(channels * np.exp(rng.uniform(-0.3, 1)), rng.integers(9, 64), 512))
        if rng.random() < 0.08:
            side, window, channels, filters = 1, 1, *rng.integers(300, 4096, 2).tolist()
        windows = Windows.over((side, side), window, stride, window // 2)
        pixels = batch * np.prod(windows.out)
        if 2e7 < pixels * channels * window**2 * filters < 2.5e9 and batch * side**2 * max(channels, filters) < 1e7:
            yield Convolution(str(rng.choice([*"wy", *"x" * (channels > 4)])), batch, windows, channels, filters, 1)


def timed_plans(convolution, rng, count=8):
    """Give the work and the seconds of the chosen plan, and then of others that are thought nearly as good."""
    options = [convolution.option(pair, _bridge.cpu_target()) for pair in convolution.tilings()]
    places = [(option, index) for option in options for index in range(len(option.plans.rows))]
    cycles = np.concatenate([_planning.cycles(option.work) for option in options])
    order = np.argsort(cycles)
    ranks = sorted({0, *(len(order) ** rng.uniform(0, 0.9, count - 1)).astype(int)})
    arrays = [jax.device_put(rng.standard_normal(buffer.shape, "f")) for buffer in convolution.buffers[0]]
    contenders, work, repeats = {}, [], int(np.clip(1e8 / cycles.min(), 4, 20))
    for option, index in (places[order[rank]] for rank in ranks):
        launch = _bridge.launcher(convolution.kernel(option, index))
        contenders[len(work)] = functools.partial(jax.jit(functools.partial(repeated, launch, repeats)), *arrays)
        work.append([counts[index] for counts in option.work.values()])
    return np.array(work), np.array([min(each) / repeats for each in race(contenders, 3, 0.001).values()])


def repeated(launch, count, *arrays):
    """Call a kernel in a loop, as `fit` does, so that its memory is paged in only once."""

    def step(_, carry):
        first = carry[0].at[0, 0, 0, 0].set(carry[2] * 0)
        return first, carry[1], launch(first, carry[1])[0][0, 0, 0, 0]

    return jax.lax.fori_loop(0, count, step, (*arrays, 0.0))[2]


def main(seed=0, count=40):
    rng, rows, regrets = np.random.default_rng(seed), [], []
    for convolution in itertools.islice(drawn(rng), count):
        work, seconds = timed_plans(convolution, rng)
        rows.append(work / seconds[:, None])
        regrets.append(seconds[0] / seconds.min())
        print(convolution.result, *convolution.shapes.values(), (1000 * seconds).round(2), flush=True)
    print(f"chosen over fastest: geometric mean {np.exp(np.log(regrets).mean()):.2f}, worst {max(regrets):.2f}")
    # Only the ratios within one convolution decide, so those count for more than the level.
    system = np.concatenate([*rows, *(3 * (each - each.mean(0)) for each in rows)])
    fitted = scipy.optimize.nnls(system, np.arange(len(system)) < len(system) / 2)[0]
    print(dict(zip(_planning.CYCLES, (fitted / fitted[0] / 2).round(2).tolist(), strict=True)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Interleaved timing, and tables of ratios."""

import time

import jax
import numpy as np


def seconds(fn, calls=1):
    """Time a call, waiting for its result. A pause first lets the last contender's threads stop spinning."""
    time.sleep(0.01)
    start = time.perf_counter()
    for _ in range(calls):
        result = fn()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def race(contenders, rounds=7, sample=0.04):
    """Warm each contender up, and then time them in turn, for about `sample` seconds a round."""
    for fn in contenders.values():
        seconds(fn)
    calls = {name: int(np.clip(sample / seconds(fn), 1, 500)) if rounds > 1 else 1 for name, fn in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, fn in contenders.items():
            times[name].append(seconds(fn, calls[name]))
    return times


class Report:
    """Prints a Markdown table: our median time, and the median and quartiles of each round's peer time over ours.

    With `wait`, it prints when it closes, so that several can be filled together.
    """

    def __init__(self, subject, peers, extras=(), wait=False):
        self.waiting = [] if wait else None
        self.peers, self.ratios = peers, {peer: [] for peer in peers}
        self.width = len(header := [subject, "ours, ms", *peers, *extras])
        self.show("")
        self.line(header)
        self.line(["---"] * self.width)

    def line(self, cells):
        self.show("| " + " | ".join([*cells, *[""] * (self.width - len(cells))]) + " |")

    def show(self, text):
        if self.waiting is None:
            print(text, flush=True)
        else:
            self.waiting.append(text)

    def row(self, name, times, *extras):
        ours, cells = np.array(times["ours"]), []
        for peer in self.peers:
            # A peer that runs in several ways, "PyTorch" and "PyTorch/compiled", counts at its fastest.
            ways = [times[way] for way in times if way.split("/")[0] == peer]
            if not ways:
                cells.append("")
                continue
            theirs = np.array(min(ways, key=np.median))
            low, ratio, high = np.quantile(theirs / ours, [0.25, 0.5, 0.75])
            self.ratios[peer].append(ratio)
            cells.append(f"{ratio:.2f} ({low:.2f}-{high:.2f})")
        self.line([name, f"{float(f'{1000 * np.median(ours):.3g}'):g}", *cells, *extras])

    def close(self):
        means = [f"**{np.exp(np.log(ratios).mean()):.2f}**" if ratios else "" for ratios in self.ratios.values()]
        self.line(["**geometric mean**", "", *means])
        if self.waiting:
            print(*self.waiting, sep="\n", flush=True)

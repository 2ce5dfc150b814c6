"""Draw docs/training.png from the training table in docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

table = (DOCS / "performance.md").read_text().split("## Training")[1].split("\n## ")[0]
rows = re.findall(r"^\| (.+?), \d+ \| [\d.]+ \| ([\d.]+) \S+ \| ([\d.]*)", table, re.MULTILINE)
names, *ratios = zip(*rows, strict=True)
figure = Figure((7, 5), layout="constrained")
axes, places = figure.subplots(), np.arange(len(names))
for offset, peer, values in zip((-0.2, 0.2), ("PyTorch", "plain JAX"), ratios, strict=True):
    axes.barh(
        places + offset, np.array([value or "nan" for value in values], float) - 1, 0.4, left=1, label=f"against {peer}"
    )
axes.set(xscale="log", xlabel="training speed of fit over the peer's (right of 1 is faster)")
axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
axes.set_yticks(places, names)
axes.minorticks_off()
axes.invert_yaxis()
axes.axvline(1, color="black", linewidth=0.8)
axes.legend()
figure.savefig(DOCS / "training.png", dpi=100)

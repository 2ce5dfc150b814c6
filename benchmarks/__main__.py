import argparse
import importlib
import os
import platform
from importlib.metadata import version

SECTIONS = ["training", "inference", "operators", "loops", "readers", "footprint"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print our times beside the peers'.")
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
parser.add_argument(
    "--only", nargs="+", default=[""], metavar="TEXT", help="run the rows whose names hold any of these"
)
parser.add_argument("--seed", type=int, default=0, help="for the nets and shapes that are drawn at random")
parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes a minute a net")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"unknown section {unknown.pop()}")
options.wants = lambda name: any(text in name for text in options.only)

packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "onnxruntime", "pillow"))
print(f"{os.cpu_count()} cores, {platform.machine()}, {packages}")
for section in options.sections or SECTIONS:
    print(f"\n### {section}")
    importlib.import_module(f"benchmarks.{section}").main(options)

import argparse
import importlib
import os
import platform
from importlib.metadata import distributions

import jax

SECTIONS = ["training", "inference", "files", "accelerate", "operators", "layers", "loops", "readers", "footprint"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print our times beside the peers'.")
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
parser.add_argument(
    "--only", nargs="+", default=[""], metavar="TEXT", help="run the rows whose names hold any of these"
)
parser.add_argument("--seed", type=int, default=0, help="for the nets and shapes that are drawn at random")
parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256], metavar="SIZE", help="of inference")
parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes a minute a net")
parser.add_argument("--bfloat16", action="store_true", help="train with every contender computing in bfloat16")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"unknown section {unknown.pop()}")
options.wants = lambda name: any(text in name for text in options.only)

# A GPU is shared with the peers, and float32 means float32 for all: no TF32.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_default_matmul_precision", "highest")

found = {each.name: each.version for each in distributions()}
peers = ("jax", "torch", "onnxruntime", "openvino", "flax", "equinox", "pillow")
packages = ", ".join(f"{name} {found[name]}" for name in peers if name in found)
print(f"{os.cpu_count()} cores, {platform.machine()}, {jax.devices()[0].device_kind}, {packages}")
for section in options.sections or SECTIONS:
    print(f"\n### {section}")
    importlib.import_module(f"benchmarks.{section}").main(options)

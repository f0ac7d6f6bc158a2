"""Run the benchmarks. Each checks its results against the reference before it prints them."""

import argparse
import compileall
import os
from importlib import import_module
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from benchmarks import loss_alone
from benchmarks.measure import describe_machine

ON_THE_CPU = (
    "memory",
    "evaluation",
    "start_up",
    "language_model",
    "pipeline",
    "harness",
    "baseline_memory",
    "small_calls",
    "scaling",
    "diagnosis",
    "mixed_precision",
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of speed, {', '.join(ON_THE_CPU)} (default: all)")
parser.add_argument("--provider", default="cpu", help="where `speed` runs; the other parts are for the CPU")
arguments = parser.parse_args()
allowed = ("speed", *ON_THE_CPU) if arguments.provider == "cpu" else ("speed",)
if not set(arguments.parts) <= set(allowed):
    parser.error(f"on {arguments.provider}, the parts are {', '.join(allowed)}")

compileall.compile_dir(Path(__file__).parent.parent / "onnxce", quiet=1)  # As installing does.
print(describe_machine())
for part in arguments.parts or allowed:
    if part == "speed":
        loss_alone.show_speed(arguments.provider)
    elif part == "memory":
        loss_alone.show_memory()
    else:
        import_module(f"benchmarks.{part}").show()

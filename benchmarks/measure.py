"""Timing, memory and tables for the benchmarks."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

MIB = 2**20

# A child's peak memory starts at its parent's, so the measured process is started by a small one.
_LAUNCHER = """
import json, os, subprocess, sys, time
started = time.perf_counter()
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
output = process.stdout.read()
_, status, usage = os.wait4(process.pid, 0)
unit = 1 if sys.platform == "darwin" else 1024
print(json.dumps([time.perf_counter() - started, usage.ru_maxrss * unit, output]))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    result: dict


def run_process(*arguments: object) -> Run:
    """Run `python ARGUMENTS`, which prints one JSON object, and measure the whole process."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    seconds, peak, output = json.loads(done.stdout)
    if done.returncode and not output:  # A negative verdict has status 1 too, but prints its result.
        done.check_returncode()
    return Run(seconds, peak / MIB, json.loads(output))


def command(*arguments: object) -> Run:
    return run_process("-m", "onnxce", *arguments, "--json")


def median_seconds(contenders: dict[str, Callable[[], object]], rounds: int = 3, runs: int = 3) -> dict[str, float]:
    """Contenders take turns, so that a noisy moment does not fall on one of them alone."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.3)  # The last contender's threads stop spinning.
            run()
            for _ in range(runs):
                started = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


def extra_peak_mib(action: Callable[[], object]) -> float:
    """How far this process's resident memory rises during `action`. Linux only."""

    def status(key: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SystemExit(otherwise)


def require_close(what: str, got: float, want: float, rtol: float) -> None:
    if not abs(got - want) <= rtol * (1 + abs(want)):
        raise SystemExit(f"{what} gave {got}, but the reference gives {want}")


def show_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def describe_machine() -> str:
    import onnxruntime

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "unknown CPU")
    return f"{processor}, {os.cpu_count()} cores, ONNX Runtime {onnxruntime.__version__}"

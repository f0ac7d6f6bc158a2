"""What the checks add to a long evaluation of ResNet-50 on each provider named, as whole processes.

python -m benchmarks.device_check openvino
"""

import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measure import require_close, run_process, show_table

MODEL = Path(__file__).parent.parent / "models" / "generated" / "resnet" / "onnx" / "model.onnx"
_IMAGES, _BATCH, _ROUNDS = 2048, 4, 3


def row(provider: str, data: Path) -> list[object]:
    job = "-m", "onnxce", "eval", MODEL, data, "--provider", provider, "--batch-size", _BATCH, "--json"
    rounds = [(run_process(*job, "--no-check"), run_process(*job)) for _ in range(_ROUNDS)]
    unchecked, checked = rounds[0]
    require_close("the checked run", checked.result["loss"], unchecked.result["loss"], 1e-4)
    plain, with_checks = (statistics.median(run.seconds for run in runs) for runs in zip(*rounds, strict=True))
    batches = f"{checked.result['checked_batches']} of {_IMAGES // _BATCH}"
    peaks = f"{unchecked.peak_mib:,.0f} MiB, {checked.peak_mib:,.0f} MiB"
    return [f"`{provider}`", batches, f"{plain:.0f} s, {with_checks:.0f} s", f"{with_checks / plain:.2f}x", peaks]


def main(providers: list[str]) -> None:
    random = np.random.default_rng(0)
    with TemporaryDirectory() as scratch:
        np.save(Path(scratch, "pixel_values.npy"), random.standard_normal((_IMAGES, 3, 224, 224), np.float32))
        np.save(Path(scratch, "label.npy"), random.integers(0, 1000, _IMAGES))
        headings = "Provider", "Batches checked", "Whole process", "Time", "Peak memory"
        show_table("With --no-check, and with the checks", headings, (row(each, Path(scratch)) for each in providers))


if __name__ == "__main__":
    main(sys.argv[1:])

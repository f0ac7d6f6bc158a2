"""Run the same small evaluations at two commits, and list the exit statuses and JSON keys that differ.

Times and versions are left out, and so are keys that only the later commit has. Numbers must agree to six digits.
"""

import io
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))  # Last, so that `--tree` supplies onnxce.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from tools.commits import parser_for_commits, results_at

VARYING = ("seconds", "rows_per_second", "versions")


def outcome(job: str) -> dict[str, Any]:
    from onnxce.cli import main

    status, output = 0, io.StringIO()
    with redirect_stdout(output), redirect_stderr(io.StringIO()):
        try:
            main([*job.split(), "--json"])
        except SystemExit as stop:
            status = int(stop.code or 0)
    return {"status": status} | json.loads(output.getvalue() or "{}")


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Each names a key, without the places in lists on the way to it."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in old if key not in VARYING):
            yield from differences(old[key], new.get(key, "missing"), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, path)
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9):
            yield path
    elif old != new:
        yield path


def describe(old: dict[str, Any], new: dict[str, Any]) -> str:
    if old["status"] != new["status"]:
        return f"status {old['status']} -> {new['status']}"
    return ", ".join(dict.fromkeys(differences(old, new)))


def main() -> None:
    arguments = parser_for_commits(__doc__).parse_args()
    if arguments.tree:
        sys.path.insert(0, os.path.abspath(arguments.tree))
        from tools.replay_jobs import JOBS, write_files

        with TemporaryDirectory() as folder, chdir(folder):
            write_files()
            outcomes = {job.strip(): outcome(job) for job in JOBS}
        print(json.dumps(outcomes))
        return
    before, after = results_at((arguments.before, arguments.after), __file__)
    changed = {job: change for job in before if (change := describe(before[job], after[job]))}
    for job, change in changed.items():
        print(f"{job}\n    {change}")
    refused = sum(each["status"] == 2 for each in before.values())
    print(f"{len(changed)} of {len(before)} evaluations changed ({len(before) - refused} results, {refused} refusals)")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()

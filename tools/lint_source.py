"""Rules about what the source may say, which ruff and import-linter cannot express. `make lint` runs this."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parent.parent / "onnxce"
TARGETS = "|".join(path.stem for path in (SOURCE / "targets").glob("*.toml") if path.stem != "onnx")
LOWERING_AND_SCORING = ("exporters", "rewrites", "models", "checks", "metrics", "evaluation")


class Rule(NamedTuple):
    says: str
    pattern: str
    banned_in: tuple[str, ...]
    at_home_in: str | None = None  # It is allowed here, and must be found: else the pattern has gone stale.


RULES = [
    Rule("exporters never test a target's name", f'"({TARGETS})"', ("exporters",), "runtime"),
    Rule("only ops asks about hazards", r"target\.(has\(|hazards)", LOWERING_AND_SCORING, "exporters/ops"),
    Rule("no probe knows a provider", r"(?i)qnn|webgpu|openvino|cuda|load_target|provider\.target", ("probing",)),
    Rule("no private name of onnxruntime is used", r"\bort\.(capi|_(?!_version__))|session\._\w", ("runtime",)),
]


def matches(pattern: str, folder: str) -> Iterator[tuple[Path, int]]:
    paths = sorted((SOURCE / folder).rglob("*.py"))
    if not paths:
        sys.exit(f"a rule names onnxce/{folder}, which has no source")
    for path in paths:
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if re.search(pattern, line):
                yield path, number


def breaches(rule: Rule) -> Iterator[str]:
    at_home = set(matches(rule.pattern, rule.at_home_in)) if rule.at_home_in else set()
    if rule.at_home_in and not at_home:
        yield f"onnxce/{rule.at_home_in}: nothing matches {rule.pattern}, so this is not checked: {rule.says}"
    for folder in rule.banned_in:
        for path, number in sorted(set(matches(rule.pattern, folder)) - at_home):
            yield f"{path.relative_to(SOURCE.parent)}:{number}: breaks the rule that {rule.says}"


if __name__ == "__main__":
    sys.exit("\n".join(breach for rule in RULES for breach in breaches(rule)) or 0)

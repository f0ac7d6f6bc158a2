"""A profile as a TOML file."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

from onnxce.targets import Target

_WIDTH = 120


def profile_text(target: Target, findings: Mapping[str, str]) -> str:
    """What each trial saw goes in a comment at the top."""
    fields = target.model_dump(exclude_defaults=True) | {"precision": target.precision}
    comments = (textwrap.wrap(f"{key}: {text}", _WIDTH - 2, subsequent_indent="  ") for key, text in findings.items())
    lines = [f"# {line}" for comment in comments for line in comment if line.isprintable()]
    lines += [_entry(key, value) for key, value in fields.items() if not isinstance(value, dict)]
    for name, table in fields.items():
        if isinstance(table, dict):
            lines += ["", f"[{name}]", *(_entry(key, value) for key, value in table.items())]
    return "\n".join([*lines, ""])


def _entry(key: str, value: Any) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, tuple) and len(f"{key} = {text}") > _WIDTH:
        text = "\n".join(
            ["[", *textwrap.wrap(text[1:-1], _WIDTH, initial_indent="    ", subsequent_indent="    "), "]"]
        )
    return f"{key} = {text}"

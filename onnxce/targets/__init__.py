"""What each device can run, and where its arithmetic goes wrong: one TOML profile a target."""

from onnxce.targets.catalogue import (
    TargetLike,
    built_in_names,
    is_built_in,
    load_target,
    profile_text,
    target_of_provider,
)
from onnxce.targets.target import LOWERINGS, Evidence, Target

__all__ = [
    "LOWERINGS",
    "Evidence",
    "Target",
    "TargetLike",
    "built_in_names",
    "is_built_in",
    "load_target",
    "profile_text",
    "target_of_provider",
]

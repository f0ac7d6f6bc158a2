"""What each device can run, and where its arithmetic goes wrong: one TOML profile a target."""

import os
from functools import cache
from pathlib import Path

from onnxce.errors import InputError, blaming, brief
from onnxce.files import PathLike, read_toml
from onnxce.targets.target import LOWERINGS as LOWERINGS
from onnxce.targets.target import Target as Target

TargetLike = Target | PathLike

_FOLDER = Path(__file__).parent


@cache
def built_in_names() -> tuple[str, ...]:
    return tuple(sorted(profile.stem for profile in _FOLDER.glob("*.toml")))


def load_target(target: TargetLike, folder: PathLike = "") -> Target:
    """The target of this name, or in this profile file; a relative path starts at `folder`."""
    if isinstance(target, Target):
        return target
    path = _locate(target, folder)
    return _read_built_in(path) if path.parent == _FOLDER else _read(path)


def is_built_in(target: Target) -> bool:
    """Not by its name alone, which a user's edited copy may keep."""
    return target.name in built_in_names() and target == load_target(target.name)


def profile_text(target: PathLike) -> str:
    """A valid profile as it is written, to copy and adapt."""
    load_target(target)
    return _locate(target, "").read_text(encoding="utf-8-sig")


def target_of_provider(full_name: str) -> Target | None:
    """The built-in target that describes an execution provider, if there is one."""
    targets = (load_target(name) for name in built_in_names())
    return next((target for target in targets if target.provider == full_name), None)


def _locate(target: object, folder: PathLike) -> Path:
    if isinstance(target, str) and target.strip().lower() in built_in_names():
        return _FOLDER / f"{target.strip().lower()}.toml"
    if isinstance(target, str | os.PathLike):
        path = Path(folder, target)
        if path.suffix.lower() == ".toml" or os.path.isfile(path):
            return path
    choices = f"{', '.join(built_in_names())}, or give the path of a .toml profile"
    raise InputError(f"unknown target {brief(target)}; choose from {choices}")


def _read(path: Path) -> Target:
    table = read_toml(path)
    with blaming(path):
        return Target.from_table(table)


_read_built_in = cache(_read)

"""Running a script on the onnxce of two commits, each in a process of its own."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def parser_for_commits(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("after", nargs="?", help="another commit (default: the working tree)")
    parser.add_argument("--tree", metavar="FOLDER", help="only print the results of the onnxce in this folder")
    return parser


def results_at(commits: tuple[str, str | None], script: str, *arguments: str) -> list[Any]:
    """The JSON that `script --tree FOLDER` prints for each commit. None stands for the working tree."""
    with TemporaryDirectory() as scratch:
        trees = [_tree(commit, Path(scratch, str(place))) for place, commit in enumerate(commits)]
        commands = ([sys.executable, script, "--tree", tree, *arguments] for tree in trees)
        runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        outputs = [run.communicate()[0] for run in runs]
    if any(run.returncode for run in runs):
        sys.exit(2)
    return list(map(json.loads, outputs))


def _tree(commit: str | None, folder: Path) -> Path:
    if commit is None:
        return ROOT
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit, "onnxce"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder

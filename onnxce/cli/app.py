"""The commands. Each imports its machinery when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from onnxce.cli import attach, compare, diff, evaluate, export, lower, perplexity, probe, providers, targets, verify
from onnxce.cli.help import add_command

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS = {
    "export": export,
    "verify": verify,
    "attach": attach,
    "lower": lower,
    "eval": evaluate,
    "perplexity": perplexity,
    "compare": compare,
    "diff": diff,
    "probe": probe,
    "targets": targets,
    "providers": providers,
}
for _name, _module in _COMMANDS.items():
    add_command(app, _name, _module.run)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onnxce {version('onnxce')}")
        raise typer.Exit


@app.callback()
def _overview(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Cross-entropy for ONNX: the right number on the device, or a clear refusal."""

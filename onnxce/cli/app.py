"""The commands. Each imports its machinery when it runs, so that `--help` is quick."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

from onnxce.cli.checking import diff, verify
from onnxce.cli.devices import probe, providers, targets
from onnxce.cli.evaluating import compare, evaluate, perplexity
from onnxce.cli.exporting import attach, export, lower
from onnxce.cli.repairing import repair
from onnxce.findings import collecting, exit_status


def add_command(app: Typer, name: str, command: Callable[..., bool | None]) -> None:
    """Show Typer each field of a dataclass argument as a flag, and hand the command the dataclass.

    A command that gives a verdict returns it.
    """
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    titles: dict[str, str] = {}
    for key, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[key] = group
            flat += inspect.signature(group).parameters.values()
            titles |= {flag: each.title for each in group.__mro__[:-1] for flag in inspect.get_annotations(each)}  # type: ignore[attr-defined]
        else:
            flat.append(parameter)

    def run(**flags: Any) -> None:
        strict = flags.get("strict", False)
        for key, group in groups.items():
            flags[key] = group(**{each.name: flags.pop(each.name) for each in fields(group)})
        with collecting() as findings:
            verdict = command(**flags)
        raise Exit(exit_status(findings, strict, passed=verdict is not False))

    class InSections(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:
            sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
            for each in self.get_params(ctx):
                if record := each.get_help_record(ctx):
                    title = "Arguments" if each.param_type_name == "argument" else titles.get(str(each.name), "Options")
                    sections.setdefault(title, []).append(record)
            for title in filter(sections.get, sections):
                with formatter.section(title):
                    formatter.write_dl(sections[title])

    run.__signature__ = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {item.name: item.annotation for item in flat}
    app.command(name, cls=InSections, help=command.__doc__)(run)


app = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command in (export, verify, attach, lower, evaluate, perplexity, compare, diff, repair, probe, targets, providers):
    add_command(app, "eval" if _command is evaluate else _command.__name__, _command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onnxce {version('onnxce')}")
        raise Exit


@app.callback()
def _overview(
    _: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Cross-entropy for ONNX: the right number on the device, or a clear refusal."""

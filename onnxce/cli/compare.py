from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from onnxce.cli import options
from onnxce.cli.options import Flags, RowLossFlags
from onnxce.cli.reading import ReadingFlags, ScoredLabelFlags, TextFlags
from onnxce.cli.scoring import ScoringFlags
from onnxce.errors import InputError, brief, flag_of


@dataclass
class GateFlags(Flags):
    title = "Gates, which give exit status 1"
    max_kl: Annotated[float | None, options.text("The most that the mean KL may be, in nats.", "X")] = None
    max_accuracy_drop: Annotated[str | None, options.text("The most that it may fall: 0.01 or 1%.", "X")] = None
    max_loss_increase: Annotated[float | None, options.text("The most that the mean loss may rise.", "X")] = None

    def given(self) -> dict[str, Any]:
        flags = super().given()
        if (drop := self.max_accuracy_drop) is not None:
            try:
                flags["max_accuracy_drop"] = float(drop.replace(" ", "").replace("%", "e-2"))
            except ValueError:
                raise InputError(f"--max-accuracy-drop takes a number, as in 0.01 or 1%, not {brief(drop)}") from None
        return flags


def run(
    *,
    baseline: Annotated[Path, Argument(help="The model to compare with, such as the float original.")],
    models: Annotated[list[Path], Argument(help="The candidates.")],
    data: Annotated[list[Path] | None, options.text("Labelled data, as for eval; repeatable.", "FILE")] = None,
    text: Annotated[list[Path] | None, options.text("Text, as for perplexity; repeatable.", "FILE")] = None,
    gates: GateFlags,
    reading: ReadingFlags,
    labelled: ScoredLabelFlags,
    loss: RowLossFlags,
    windows: TextFlags,
    scoring: ScoringFlags,
) -> bool:
    """Say which candidates are as good as their baseline, with 95% intervals."""
    from onnxce.evaluation.compare import compare

    if bool(data) == bool(text):
        raise InputError("give either --data, as for eval, or --text, as for perplexity")
    files = data or text or []
    for stray in (each for each in models if each.suffix == files[0].suffix != baseline.suffix):
        raise InputError(f"{stray} stands among the models; repeat {'--data' if data else '--text'} for each file")
    given, other, idle = (
        ("--data", "--text", windows.given()) if data else ("--text", "--data", labelled.given() | loss.given())
    )
    for flag in idle:
        raise InputError(f"{flag_of(flag)} goes with {other}, but {given} was given")
    keywords = {"data": data} | labelled.keywords(reading, loss) if data else {"text": text} | windows.keywords(reading)
    return scoring.run(
        lambda *opened, baseline, **rest: compare(baseline, *opened, **rest),
        models,
        baseline,
        files,
        keywords | gates.given(),
    )

from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxce.cli.options import Model
from onnxce.cli.reading import ReadingFlags, TextFlags
from onnxce.cli.scoring import Baseline, RowFlags, ScoringFlags


def run(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help="Text files, tables with a column of text, or token ids.")],
    baseline: Baseline = None,
    reading: ReadingFlags,
    windows: TextFlags,
    scoring: ScoringFlags,
    rows: RowFlags,
) -> None:
    """Measure a causal language model's perplexity."""
    from onnxce.evaluation.perplexity import perplexity

    scoring.run(perplexity, [model], baseline, data, {"data": data} | windows.keywords(reading) | rows.given())

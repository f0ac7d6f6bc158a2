from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxce.cli.options import Model, RowLossFlags
from onnxce.cli.reading import ReadingFlags, ScoredLabelFlags
from onnxce.cli.scoring import Baseline, RowFlags, ScoringFlags


def run(
    *,
    model: Model,
    data: Annotated[
        list[Path],
        Argument(help="CSV, JSON Lines, Parquet, .npz or .safetensors files, or folders of images, shards or .npy."),
    ],
    baseline: Baseline = None,
    reading: ReadingFlags,
    labelled: ScoredLabelFlags,
    loss: RowLossFlags,
    scoring: ScoringFlags,
    rows: RowFlags,
) -> None:
    """Report a model's loss, accuracy, F1 and calibration on labelled data."""
    from onnxce.evaluation.evaluate import evaluate

    scoring.run(evaluate, [model], baseline, data, {"data": data} | labelled.keywords(reading, loss) | rows.given())

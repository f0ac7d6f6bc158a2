from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxce.cli.options import Model, RowLossFlags, Shift, text
from onnxce.cli.quick_start import import_onnx_ir
from onnxce.cli.scoring import ScoringFlags


def run(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help=".npz, .safetensors or .parquet files, or folders of .npy.")],
    label: Annotated[str | None, text("The labels' array, if not `label` or `labels`.")] = None,
    shift: Shift = False,
    scoring: ScoringFlags,
    loss: RowLossFlags,
) -> None:
    """Report a model's loss, accuracy and calibration on labelled data."""
    import_onnx_ir()
    from onnxce.evaluation.evaluate import evaluate
    from onnxce.loss import Loss

    scoring.run(partial(evaluate, data=data, loss=Loss(**loss.given()), label=label, shift=shift), model, data)

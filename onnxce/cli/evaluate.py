from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxce.cli.options import Model, PadId, RowLossFlags, Shift, text
from onnxce.cli.quick_start import import_onnx_ir
from onnxce.cli.scoring import ScoringFlags


def run(
    *,
    model: Model,
    data: Annotated[
        list[Path],
        Argument(help="CSV, JSON Lines, Parquet, .npz or .safetensors files, or folders of images, shards or .npy."),
    ],
    label: Annotated[str | None, text("The labels' column, if not `label` or `labels`.")] = None,
    column: Annotated[list[str] | None, text("The text, a pair of texts, or the input's columns, as in a,b.")] = None,
    tokenizer: Annotated[str | None, text("A tokenizer.json or a hub name (default: beside the model).")] = None,
    preprocessor: Annotated[
        Path | None, text("A preprocessor_config.json (default: beside the model).", "FILE")
    ] = None,
    classes: Annotated[str | None, text("The classes in the model's order: a,b,c or a file.", "LIST")] = None,
    label_offset: Annotated[int, text("Add this to every label that is not ignored.", "N")] = 0,
    upsample: Annotated[bool, Option("--upsample", help="Enlarge segmentation logits to the mask.")] = False,
    batch_axis: Annotated[
        int | None, text("The axis along which the examples lie, where that is unclear.", "N")
    ] = None,
    shift: Shift = False,
    pad_id: PadId = None,
    scoring: ScoringFlags,
    loss: RowLossFlags,
) -> None:
    """Report a model's loss, accuracy, F1 and calibration on labelled data."""
    import_onnx_ir()
    from onnxce.evaluation.evaluate import evaluate
    from onnxce.loss import Loss

    job = partial(evaluate, data=data, loss=Loss(**loss.given()), label=label, shift=shift, upsample=upsample)
    job = partial(job, column=column, tokenizer=tokenizer, preprocessor=preprocessor, batch_axis=batch_axis)
    scoring.run(partial(job, classes=classes, label_offset=label_offset, pad_id=pad_id), model, data)

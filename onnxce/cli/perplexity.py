from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxce.cli.options import Model, text
from onnxce.cli.quick_start import import_onnx_ir
from onnxce.cli.scoring import ScoringFlags


def run(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help="Text, .jsonl or .parquet files, or .npy files of token ids.")],
    tokenizer: Annotated[str | None, text("A tokenizer.json or a hub name (default: beside the model).")] = None,
    context: Annotated[int | None, text("Tokens in a window (default 512, or the model's length).", "N")] = None,
    stride: Annotated[int | None, text("Tokens between windows (default: half the context).", "N")] = None,
    bos: Annotated[bool, Option("--bos", help="Begin each sequence with the BOS token.")] = False,
    bos_id: Annotated[int | None, text("Begin each sequence with this token.", "N")] = None,
    column: Annotated[str | None, text("The text column (default `text`).")] = None,
    scoring: ScoringFlags,
) -> None:
    """Measure a causal language model's perplexity."""
    import_onnx_ir()
    from onnxce.evaluation.perplexity import perplexity

    first = bos if bos_id is None else bos_id
    job = partial(perplexity, data=data, tokenizer=tokenizer, column=column, context=context, stride=stride, bos=first)
    scoring.run(job, model, [*data, Path(tokenizer or model.parent / "tokenizer.json")])

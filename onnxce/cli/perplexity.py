from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxce.cli.options import Model, PadId, text
from onnxce.cli.quick_start import import_onnx_ir
from onnxce.cli.scoring import ScoringFlags


def run(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help="Text files, tables with a column of text, or token ids.")],
    tokenizer: Annotated[str | None, text("A tokenizer.json or a hub name (default: beside the model).")] = None,
    context: Annotated[int | None, text("Tokens in a window (default 512, or the model's length).", "N")] = None,
    stride: Annotated[int | None, text("Tokens between windows (default: half the context).", "N")] = None,
    bos: Annotated[bool, Option("--bos", help="Begin each sequence with the BOS token.")] = False,
    bos_id: Annotated[int | None, text("Begin each sequence with this token.", "N")] = None,
    bos_each_window: Annotated[
        bool, Option("--bos-each-window", help="Begin every window with it, as Gemma needs.")
    ] = False,
    column: Annotated[str | None, text("The column of text or ids (default `text`, or `input_ids`).")] = None,
    documents: Annotated[bool, Option("--documents", help="Score each row alone, in place of joining them.")] = False,
    prompt: Annotated[
        str | None, text("Read this column before each row's text, without scoring it.", "COLUMN")
    ] = None,
    pad_id: PadId = None,
    scoring: ScoringFlags,
) -> None:
    """Measure a causal language model's perplexity."""
    import_onnx_ir()
    from onnxce.evaluation.perplexity import perplexity

    first = bos if bos_id is None else bos_id
    job = partial(perplexity, data=data, tokenizer=tokenizer, column=column, context=context, stride=stride, bos=first)
    job = partial(job, documents=documents, prompt=prompt, bos_each_window=bos_each_window, pad_id=pad_id)
    scoring.run(job, model, [*data, Path(tokenizer or model.parent / "tokenizer.json")])

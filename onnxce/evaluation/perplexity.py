"""Perplexity of a language model: causal, by Hugging Face's sliding-window recipe; masked; or encoder-decoder."""

from typing import Any

from onnxce.checks.behaviour import BOTH_WAYS, CAUSALITY
from onnxce.checks.cache import CACHE
from onnxce.checks.padding import FIXED_PADDING
from onnxce.configuration import LOSS_KEYS
from onnxce.data.assets import Assets
from onnxce.data.spec import TextOptions
from onnxce.data.text import TextData, open_text
from onnxce.errors import from_keywords
from onnxce.evaluation.opening import Openable, Sources, folder_of, one_model, open_models, signatures_of
from onnxce.evaluation.options import Options
from onnxce.evaluation.run import delivered, run
from onnxce.files import PathLike
from onnxce.findings import collecting
from onnxce.loss import Loss
from onnxce.metrics import usual_metrics
from onnxce.metrics.extremes import DisagreeingPassages, HardestPassages
from onnxce.metrics.loss import LossByPosition, Perplexity
from onnxce.results import Result

# Perplexity has one definition, whatever a model's own loss has. Only the kind of scores is left to the model.
NEXT_TOKEN_LOSS = Loss().with_defaults(**{key: getattr(Loss, key) for key in LOSS_KEYS if key != "input_kind"})


@collecting()
def perplexity(
    model: Openable,
    data: TextData,
    *,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    stride: int | None = None,
    bos: bool | int | None = None,
    column: str | None = None,
    documents: bool = False,
    prompt: str | None = None,
    bos_each_window: bool | None = None,
    pad_id: int | None = None,
    masked: bool = False,
    **options: Any,
) -> Result:
    """Score each token once, in the first window where it is not the first token.

    Args:
        model: An `onnx.ModelProto`, a path, or a folder of onnxruntime-genai or Optimum.
        data: Files of text, tables or token ids; or token ids, or a mapping of columns. Windows never span files.
        tokenizer: A tokenizer.json, its folder or a hub name; by default the one beside the model.
        context: Tokens in a window; by default the model's fixed length, or 512.
        stride: Tokens from one window's start to the next; by default half the context.
        bos: Put the beginning-of-sequence token, or the token with this id, before each sequence. By default that
            is done if the tokenizer adds one.
        column: A table's column of text, token ids or chats; by default `text`, `input_ids` or `messages`.
        documents: Score each row of text alone, in place of joining them.
        prompt: A column that is read before each row's text, or by an encoder. It implies `documents`.
        bos_each_window: Begin every window with the beginning-of-sequence token, or the one that `bos` names.
            By default that is done if the tokenizer adds one, unless `bos` is false.
        pad_id: The token that rows of ids are padded with; by default the one that the model's files name.
        masked: Hide each token in turn, for a masked language model's pseudo-perplexity.
        options: As for `evaluate`.
    """
    chosen = from_keywords(Options, options)
    reading = TextOptions(tokenizer, context, stride, bos, column, documents, prompt, bos_each_window, pad_id, masked)
    results = perplexity_of_all(one_model(model, chosen), data, reading, chosen)
    return delivered(results[-1], chosen.strict)


def perplexity_of_all(sources: Sources, data: TextData, reading: TextOptions, options: Options) -> list[Result]:
    models = open_models(sources, options, NEXT_TOKEN_LOSS, with_encoder=True)
    assets = Assets(folder_of(models), reading.tokenizer, pad_id=reading.pad_id)
    with open_text(data, signatures_of(models), reading, assets, options.is_static, options.check) as dataset:
        windows = dataset.spec.windows
        assert windows is not None
        metrics = [
            *usual_metrics(dataset.spec.unit, options.top_k, options.check),
            Perplexity(windows, dataset.spec.totals),
            LossByPosition(windows.context),
            HardestPassages(assets),
            DisagreeingPassages(assets),
        ]
        checks = [BOTH_WAYS] if reading.masked else [CACHE, CAUSALITY]
        return run(models, dataset, metrics, [FIXED_PADDING, *checks], options)

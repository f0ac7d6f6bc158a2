"""An ONNX language model for lm-evaluation-harness: its log-likelihood and multiple-choice tasks, on any provider."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from onnxce.errors import InputError, UnsupportedError, blaming, choose, import_extra
from onnxce.evaluation.likelihoods import Likelihoods, Request
from onnxce.evaluation.options import Options
from onnxce.files import PathLike
from onnxce.findings import as_keys, collecting, warn
from onnxce.graph.model_files import ModelLike
from onnxce.runtime.providers import ProviderLike

__all__ = ["Model"]

_SAMPLE = "A model is first tried on a few plain words like these, so that its faults show before the tasks begin. " * 2
_SAMPLE_TOKENS = 32

_LM: Any = import_extra("lm_eval.api.model", "lm-eval").LM


class Model(_LM):  # type: ignore[misc]
    """Text is tokenised, cut and scored as by the harness's `hf` back end.

    Args:
        model: An `onnx.ModelProto`, a path, or a folder of onnxruntime-genai.
        provider: Where to run. Nothing falls back to the CPU, unless a `Provider` allows it.
        tokenizer: A tokenizer.json, its folder or a hub name; by default the one beside the model.
        context: The most tokens that the model reads at once; by default its limit, or else 2,048.
        batch_size: The most requests in one run of the model.
        logits: The tensor that holds the scores, where the model has several candidates.
        check: False waives the checks of the device, and of whether the model is causal.
    """

    def __init__(
        self,
        model: ModelLike,
        provider: ProviderLike = "cpu",
        tokenizer: PathLike | None = None,
        context: int | None = None,
        *,
        batch_size: int | None = None,
        logits: str | None = None,
        check: bool = True,
    ) -> None:
        super().__init__()
        options = Options(provider, batch_size=batch_size, logits=logits, check=check)
        self._likelihoods = Likelihoods(model, options, tokenizer, context)
        assets, self.max_length = self._likelihoods.assets, self._likelihoods.context
        self._tokenizer, self._opening = assets.tokenizer, assets.opening_id
        self._template: str | None = None
        sample = []
        with suppress(InputError):  # Another script's tokenizer may not know these words.
            sample = self._with_bos(self._tokenizer.encode(_SAMPLE))
        self._likelihoods.prepare(sample[:_SAMPLE_TOKENS])

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """For each context and continuation: the latter's log-probability, and whether it is the greedy one."""
        pairs = []
        for number, request in enumerate(requests):
            with blaming(f"request {number}"):
                pairs.append(self._split(*request.args))
        return [(each.log_likelihood, each.is_greedy) for each in self._likelihoods.of(pairs)]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Each text's log-probability. Its windows do not overlap, but the last is filled up with earlier tokens."""
        windows, owners, size = [], [], self.max_length
        for number, request in enumerate(requests):
            tokens = [self._required_opening(), *self._with_bos(self._tokenizer.encode(request.args[0]))]
            for start in range(1, len(tokens), size):
                stop = min(start + size, len(tokens))
                windows.append(Request(tokens[max(stop - size - 1, 0) : start], tokens[start:stop]))
                owners.append(number)
        if self._tokenizer.added_bos is not None:
            with collecting(self._likelihoods.findings):
                warn(
                    "bos",
                    "as in the harness's own back end, a text begins with two BOS tokens, and its later windows with "
                    "none, which some models suffer from; `onnxce perplexity` gives each window one",
                )
        results = [0.0] * len(requests)
        for number, likelihood in zip(owners, self._likelihoods.of(windows), strict=True):
            results[number] += likelihood.log_likelihood
        return results

    def generate_until(self, requests: Sequence[Any]) -> NoReturn:
        tasks = sorted({str(request.task_name) for request in requests if getattr(request, "task_name", None)})
        found = f"onnxce scores text and does not generate it, which {', '.join(tasks) or 'this task'} needs"
        runs = "it runs the tasks whose output_type is loglikelihood, loglikelihood_rolling or multiple_choice"
        raise UnsupportedError(f"{found}; {runs}")

    def chat_template(self, chat_template: bool | str = False) -> object:
        """The harness records it. A name chooses among a tokenizer's several."""
        self._template = chat_template if isinstance(chat_template, str) else None
        if not chat_template:
            return None
        own = self._tokenizer.with_template.chat_template
        if not isinstance(own, dict):
            self._template = None
            return own
        return own[choose("chat template", self._template or "default", own)]

    def apply_chat_template(self, chat_history: Sequence[Any], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self._tokenizer.chat(chat_history, chat_template=self._template, **ending)

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps the requests that it has built under this name, so it changes with the template."""
        template = repr((self._tokenizer.with_template.chat_template, self._template))
        return hashlib.sha256(f"{self._tokenizer.behaviour}{template}".encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to the `config` of its results."""
        facts = {"context": self.max_length} | as_keys(self._likelihoods.findings)
        return {"onnxce": self._likelihoods.run_info | facts}

    def _split(self, context: str, continuation: str) -> Request:
        if not continuation:
            return Request([], [])
        if not context.strip():
            return Request(*self._tokenizer.split(context, continuation, self._required_opening()))
        given, scored = self._tokenizer.split(context, continuation, None)
        return Request(self._with_bos(given), scored)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._tokenizer.added_bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def _required_opening(self) -> int:
        if self._opening is None:
            raise InputError(
                "a text without a context needs a BOS or EOS token before it, and neither the tokenizer nor the files "
                "beside it name one; add bos_token to a tokenizer_config.json there"
            )
        return self._opening

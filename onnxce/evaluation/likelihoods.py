"""The log-likelihoods of continuations, where those that share a context run it once, through the model's cache."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxce.checks.behaviour import CAUSALITY
from onnxce.checks.cache import CACHE
from onnxce.checks.check import gap, tolerance_of
from onnxce.checks.device import UNCHECKED, DeviceCheck
from onnxce.data.assets import Assets
from onnxce.data.infer.text import infer_windows
from onnxce.data.spec import MAX_LENGTH, TextOptions, fixed_size
from onnxce.data.windows import MAX_PADDING, Window, batch_of, of_like_length
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.batching import choose_batch_size
from onnxce.evaluation.opening import one_model, open_models, settled
from onnxce.evaluation.options import Options
from onnxce.evaluation.perplexity import NEXT_TOKEN_LOSS
from onnxce.evaluation.worker import Threads
from onnxce.files import PathLike
from onnxce.findings import WAIVED, Finding, collecting, note, report, warn
from onnxce.graph.model_files import ModelLike
from onnxce.models.cache import CACHE_SWITCH
from onnxce.models.measurements import prediction
from onnxce.models.model import Model
from onnxce.models.runner import Runner
from onnxce.models.scores import Scores
from onnxce.runtime.providers import find_backend

_CONTEXT_IF_UNSTATED = 2048  # As in lm-evaluation-harness.
_USUAL_BATCH, _MOST_THREADS = 16, 4
_TOKENS_A_BATCH = {True: 512, False: 2048}  # On the CPU, and on a device.
_LEAST_TOKENS_SAVED = 24  # Fewer do not repay another run of the model.
_MOST_CACHED_TOKENS = 2**13  # Each continuation in a batch has a copy of the cache.
_CHECKED_SPREAD = 4
_LENGTH_STEP, _TRIED_CONTINUATION = 32, 5


class Request(NamedTuple):
    context: Sequence[int]
    continuation: Sequence[int]


class Likelihood(NamedTuple):
    """`is_greedy` says that every token is the model's likeliest."""

    log_likelihood: float
    is_greedy: bool


class _Work(NamedTuple):
    """Windows whose first `shared` tokens go through the cache."""

    windows: list[Window]
    shared: int = 0


class Likelihoods:
    """`run_info` says where and how the model ran, and `assets` has the files beside it."""

    def __init__(
        self, source: ModelLike, options: Options, tokenizer: PathLike | None = None, context: int | None = None
    ) -> None:
        self._options, provider = options, options.providers[0]
        with collecting() as self.findings:
            (model,) = open_models(one_model(source, options), options, NEXT_TOKEN_LOSS)
            self._is_checked = options.check and not provider.is_cpu
            self._batch_size = choose_batch_size([model], options, _USUAL_BATCH)
            if not options.check:
                report(Finding(WAIVED if provider.is_cpu else UNCHECKED, "unverified", "check=False waived the checks"))
        self.assets = assets = Assets(model.signature.folder, tokenizer)
        limit = min(assets.most_positions or assets.most_tokens or _CONTEXT_IF_UNSTATED, MAX_LENGTH)
        self._inputs = infer_windows([model.signature], assets, TextOptions(context=context), options.is_static, limit)
        self.context = self._inputs.context
        find_backend(provider)
        with collecting(self.findings):
            (model,) = settled([model], lambda: batch_of([self._window(0, [0, 1], [0])], self._inputs), 1)
        self._model = model
        self._threads = partial(Threads, provider, _MOST_THREADS)
        with closing(self._threads()) as threads:
            scoring = replace(options.scoring(model.loss), provider=threads.provider)

        def runner(model: Model) -> Runner:
            checked = [model] if self._is_checked else []
            return Runner([model], scoring, [(prediction,)], self._batch_size, None, checked)

        takes_any_length = not options.is_static and not model.fixed_length
        takes_parts = takes_any_length and (model.fixed_batch_size or 1) == 1 and not model.mixes_examples
        # How many continuations run at once after the cache, if it is used. The first that could use it settle that.
        cache = model.cache
        self._after_cache = self._batch_size if cache.presents and takes_parts and not model.why_apart else 0
        self._tried_past, self._tried_lengths = 0, set[int | None]()

        first, later = copy(model), copy(model)
        first.kept = frozenset(cache.presents.values()) if self._after_cache else model.kept
        later.has_past = True
        self._runner, self._device_check = runner(first), DeviceCheck(first)
        self._scorer = self._runner.scorers[0]
        self._later = runner(later).scorers[0] if CACHE_SWITCH in model.feeder.specs else self._scorer
        self.run_info: dict[str, Any] = self._device_check.coverage.as_keys() | {"uses_cache": False}

    def of(self, requests: Sequence[Request]) -> list[Likelihood]:
        """A context that is too long loses its start."""
        windows = [self._window(row, *request) for row, request in enumerate(requests) if request.continuation]
        windows.sort(key=lambda window: -len(window.tokens))  # So a check has the longest, and memory fails early.
        results = dict.fromkeys(range(len(requests)), Likelihood(0.0, True))
        if windows and self._options.is_static and fixed_size(self._model.signature.inputs, 1) is None:
            longest = math.ceil(len(windows[0].tokens) / _LENGTH_STEP) * _LENGTH_STEP
            self._inputs = replace(self._inputs, padded_length=min(longest, self.context))
        with collecting(self.findings):
            if cut := sum(len(context) + len(rest) > self.context + 1 for context, rest in requests):
                warn("cut", f"{cut:,} of the contexts lose their start, to fit in the model's {self.context:,} tokens")
            if windows:
                self._try_model(windows)
                results |= self._all(windows)
                self._check_more(windows, results)
                self.run_info |= self._scorer.run_info | self._device_check.coverage.as_keys()
                self.run_info["uses_cache"] = bool(self._after_cache and self._tried_past)
        return list(results.values())

    def prepare(self, text: Sequence[int]) -> None:
        """Load and try the model on a few tokens, where they show as much as the first requests would."""
        text = text[: self.context]
        if self._runner.is_on_cpu and self._runner.takes_any_length and len(text) > _TRIED_CONTINUATION:
            context, rest = text[:-_TRIED_CONTINUATION], text[-_TRIED_CONTINUATION:]
            self.of([Request(context, rest), Request(context, rest[-2::-1])])

    def _all(self, windows: list[Window]) -> dict[int, Likelihood]:
        """A cache may go wrong at some length, as with a sliding window, so its longest use is run whole too."""
        works, results = list(self._planned(windows)), dict[int, Likelihood]()
        longest = max(works, key=lambda work: work.shared)
        again = [_Work(longest.windows[:1])] if longest.shared > self._tried_past else []
        with closing(self._threads()) as threads:
            done = threads.map(self._score, again + works)
            whole = next(done) if again else None
            for work, batches in zip(works, done, strict=True):
                if whole and work is longest and (fault := self._fault(batches, whole)):
                    self._give_up_cache(fault)
                    break
                results.update(each for scores in batches for each in _likelihoods(scores))
            else:
                self._tried_past = max(self._tried_past, longest.shared)
                return results
        return self._all(windows)

    def _window(self, row: int, context: Sequence[int], continuation: Sequence[int]) -> Window:
        if len(continuation) > self.context:
            found = f"request {row} has a continuation of {len(continuation):,} tokens"
            raise InputError(f"{found}, more than the context of {self.context:,}")
        tokens = np.array([*context, *continuation][-self.context - 1 :], np.int64)
        valid = np.arange(1, len(tokens)) >= len(tokens) - len(continuation)
        return Window(tokens[:-1], tokens[1:], valid, row, len(context) + len(continuation) - len(valid))

    def _planned(self, windows: list[Window]) -> Iterator[_Work]:
        by_context, alone = defaultdict(list), []
        for window in windows:
            # The context's last token predicts the first of each continuation, so it runs with each.
            by_context[window.tokens[: np.count_nonzero(~window.valid)].tobytes()].append(window)
        for group in by_context.values():
            # A lone token takes other kernels, whose rounding a quantised model magnifies, so two at least are left.
            shared = min(int(np.count_nonzero(~group[0].valid)), len(group[-1].tokens) - 2)
            repays = (len(group) - 1) * shared >= _LEAST_TOKENS_SAVED
            if repays and self._model.cache.has_room(len(group[0].tokens)) and self._cache_works(_Work(group, shared)):
                yield _Work(group, shared)
            else:
                alone += group
        alone.sort(key=lambda window: -len(window.tokens))
        yield from map(_Work, self._batched(alone))

    def _batched(self, windows: list[Window]) -> Iterator[list[Window]]:
        is_rigid = self._options.is_static or self._model.fixed_batch_size or self._options.batch_size
        most_tokens = math.inf if is_rigid else _TOKENS_A_BATCH[self._runner.is_on_cpu]
        most_padding = math.inf if self._inputs.padded_length else MAX_PADDING
        return of_like_length(windows, self._batch_size, most_tokens, most_padding)

    def _score(self, work: _Work) -> list[Scores]:
        windows, shared = work
        if not shared:
            return [self._scorer.score(batch_of(windows, self._inputs))]
        opening = windows[0].cut(0, shared)
        past = self._scorer.past_after(batch_of([opening], self._inputs))
        rests = [each.cut(shared) for each in windows]
        size = max(min(self._after_cache, _MOST_CACHED_TOKENS // shared), 1)
        batches = (batch_of(rests[start : start + size], self._inputs, past) for start in range(0, len(rests), size))
        return [self._later.score(batch) for batch in batches]

    def _try_model(self, windows: list[Window]) -> None:
        """Once, or on a static target once for each shape."""
        if not self._options.check or self._inputs.padded_length in self._tried_lengths:
            return
        scores = self._checked(windows)
        for check in (CACHE, CAUSALITY):
            if check.suits is None or check.suits(scores.batch):
                report(*check.run([scores], self._runner))
        self._tried_lengths.add(self._inputs.padded_length)

    def _check_more(self, windows: list[Window], results: dict[int, Likelihood]) -> None:
        """On a device, batches from the longest window to the shortest, and the one of highest loss."""
        if self._is_checked:
            worst = min(range(len(windows)), key=lambda place: results[windows[place].row].log_likelihood)
            spread = ((len(windows) - 1) * step // _CHECKED_SPREAD for step in range(_CHECKED_SPREAD + 1))
            for place in sorted({worst, *spread}):
                self._checked(windows[place:])

    def _checked(self, windows: list[Window]) -> Scores:
        """The first batch of these, which a device runs beside the CPU."""
        batch = batch_of(next(self._batched(windows)), self._inputs)
        (scores,) = self._runner.score(batch, keeps_logits=True)
        report(*scores.findings)
        if self._is_checked:
            report(*self._device_check([scores], self._runner))
        return scores

    def _cache_works(self, work: _Work) -> bool:
        """Some exports go on from a cache with one example alone, some with one token alone, and some wrongly."""
        if self._tried_past or not self._after_cache:
            return bool(self._after_cache)
        work = work._replace(windows=[work.windows[0], work.windows[-1]])
        whole = [self._scorer.score(batch_of([window], self._inputs)) for window in work.windows]
        for size in dict.fromkeys([self._after_cache, 1]):
            self._after_cache = size
            try:
                fault = self._fault(self._score(work), whole)
            except (InputError, ProviderError) as error:
                fault = f"it fails: {error}"
            if fault is None:
                self._tried_past = work.shared
                return True
        self._give_up_cache(str(fault))
        return False

    def _fault(self, cached: list[Scores], whole: list[Scores]) -> str | None:
        examples = ((scores, example) for scores in cached for example in range(len(scores.valid)))
        tolerance = tolerance_of(self._model, self._runner.is_on_cpu)
        pairs = zip(examples, whole, strict=False)
        gaps = (gap(scores, example, alone, 0, tolerance) for (scores, example), alone in pairs)
        return next((f"a loss of {losses[1]:.4g} becomes {losses[0]:.4g}" for losses in gaps if losses), None)

    def _give_up_cache(self, fault: str) -> None:
        taken = "every continuation runs from the start of its context"
        note("no_cache", f"{taken}, since through the model's cache {fault}")
        self._after_cache = 0


def _likelihoods(scores: Scores) -> Iterator[tuple[int, Likelihood]]:
    is_right = scores.outputs[prediction.__name__] == scores.outputs["label"]
    for example, (row, valid) in enumerate(zip(scores.batch.rows.tolist(), scores.valid, strict=True)):
        total = scores.outputs["loss"][example][valid].sum(dtype=np.float64)
        yield row, Likelihood(-float(total), bool(is_right[example][valid].all()))

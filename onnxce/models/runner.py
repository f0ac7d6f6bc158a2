"""All the models of a run on one batch, with the baseline first."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import HALF_TYPES
from onnxce.errors import InputError, ProviderError
from onnxce.exporters.losses.categorical import Measurement
from onnxce.exporters.schedule.plan import head_rows
from onnxce.models.measurements import log_prob
from onnxce.models.model import Model
from onnxce.models.scorer import LOG_PROB, Run, Scorer
from onnxce.models.scores import Scores
from onnxce.models.scoring_graph import Scoring
from onnxce.runtime.engine import renew_shared_arena
from onnxce.runtime.providers import Provider


class Runner:
    """Each model measures what it `needs`. A baseline runs on `baseline_provider` if there is one.

    The graph that is checked must be the very one that gives the figures, so those `with_logits` always give them.
    Models that are compared on `token_labels` run in tiles where they can. That is chosen here, once.
    """

    def __init__(
        self,
        models: Sequence[Model],
        scoring: Scoring,
        needs: Sequence[tuple[Measurement, ...]],
        batch_size: int,
        baseline_provider: Provider | None = None,
        with_logits: Collection[Model] = (),
        token_labels: bool = False,
    ) -> None:
        # A device that computes in 16 bits has more noise than the KL of a well quantised model.
        kl_on_host = baseline_provider is not None or scoring.device.precision in HALF_TYPES
        may_tile = token_labels and len(models) > 1 and scoring.provider.is_cpu and not kl_on_host
        self._in_tiles = may_tile and all(_suits_tiles(model, scoring) for model in models)
        scoring = replace(scoring, in_tiles=self._in_tiles, kl_on_host=kl_on_host)
        self.scorers: list[Scorer] = []
        for model, measurements in zip(models, needs, strict=True):
            own = replace(scoring, measurements=measurements, gives_logits=model in with_logits)
            if model.role.is_baseline:
                own = replace(own, measurements=(*measurements, log_prob))
                own = own if baseline_provider is None else own.on(baseline_provider)
            self.scorers.append(Scorer(model, own, batch_size, models[0].input_kind if model.index else None))
        self.models = [model for model in models if not model.is_copy]
        self.is_on_cpu = all(scorer.provider.is_cpu for scorer in self.scorers)
        is_static = any(scorer.scoring.is_static for scorer in self.scorers)
        self.takes_any_length = not is_static and not any(model.fixed_length for model in models)
        self.takes_two = not (is_static and batch_size == 1) and all(model.fixed_batch_size != 1 for model in models)
        self.close()

    def score(self, batch: Batch, keeps_logits: bool = False) -> list[Scores]:
        """Each model's scores, by its index."""
        runs, log_p = [], None
        for scorer in self.scorers:
            with scorer.model.role.blamed():
                runs.append(scorer.run(batch, log_p, keeps_logits))
            if LOG_PROB in runs[-1].outputs:
                log_p = runs[-1].outputs[LOG_PROB][: len(batch)]
        if self._in_tiles:
            self._run_tails(batch, runs)
        scores: list[Scores] = []
        for scorer, run in zip(self.scorers, runs, strict=True):
            with scorer.model.role.blamed():
                scores.append(scorer.scores(run, scores[0] if scores else None))
        return scores

    def attempt(self, batch: Batch) -> list[Scores] | None:
        """For a batch that a check made up, which a model need not take."""
        try:
            return self.score(batch)
        except (InputError, ProviderError):
            return None

    def _run_tails(self, batch: Batch, runs: Sequence[Run]) -> None:
        """A tile of positions at a time through every model's tail, so that no log-probabilities are ever whole."""
        places = np.flatnonzero(batch.valid) if batch.valid.any() else np.zeros(1, np.int64)
        tiles = -(-len(places) // head_rows(runs[0].shape[-1]))
        for tile in np.array_split(places, tiles):
            at = np.unravel_index(tile, batch.valid.shape)
            log_p = self.scorers[0].run_tile(runs[0], at, None)
            for scorer, run in zip(self.scorers[1:], runs[1:], strict=True):
                with scorer.model.role.blamed():
                    scorer.run_tile(run, at, log_p)

    def run_info(self, model: Model) -> dict[str, Any]:
        """Where and how a model and its baseline last ran."""
        info = dict(self.scorers[model.index].run_info)
        if model.index:
            info |= {f"baseline_{key}": self.scorers[0].run_info[key] for key in ("provider", "device")}
        return info

    def close(self) -> None:
        """Sessions that run in tiles share their memory, which must not outlast them."""
        if self._in_tiles:
            renew_shared_arena()


def _suits_tiles(model: Model, scoring: Scoring) -> bool:
    loss = scoring.loss
    is_plain = loss.axis in (-1, 2) and not (loss.soft_label or loss.binary or scoring.upsample or scoring.is_static)
    has_token_logits = model.input_kind == "logits" and len(model.declared_logits or ()) == 3
    return is_plain and has_token_logits and not (model.why_apart or model.own_label)

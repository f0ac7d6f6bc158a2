"""A model's own label output as its prediction. An SVM's or a tuned threshold's need not be the top score."""

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.model.measurements import confidence, prediction, rank
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import Scored
from onnxce.findings import Finding
from onnxce.models.score_kind import places_of

OWN_LABEL = "own_label"


def take_own_answers(scored: Scored, answers: Array, scores: Array, model: Model) -> None:
    """Rank and confidence follow: the model's answer comes first, and has the probability of its class."""
    figures, places = scored.figures, places_of(answers, model.signature.classes)
    if places.shape != scored.counts.shape or not ((places >= 0) & (places < scored.classes)).all():
        raise InputError(f"the output {model.own_label!r} does not hold one of {scored.classes} classes for each row")
    top, rows = scores.argmax(-1), np.arange(len(places))
    if not (differs := (places != top) & scored.counts).any():
        return
    figures[prediction.__name__] = places
    if rank.__name__ in figures:
        label = np.where(scored.counts, figures["label"], 0)
        comes_forward = differs & (scores[rows, places] < scores[rows, label])
        figures[rank.__name__] = np.where(places == label, 0, np.maximum(figures[rank.__name__] + comes_forward, 1))
    if confidence.__name__ in figures:
        own, highest = scores[rows, places].astype(np.float64), scores[rows, top]
        ratio = own / highest if model.input_kind == "probs" else np.exp(own - highest)
        figures[confidence.__name__] = figures[confidence.__name__] * ratio
    taken = f"{model.name}'s output {model.own_label!r} is its prediction, also where another class has the top score"
    scored.findings.append(Finding(OWN_LABEL, "note", taken, model.index))

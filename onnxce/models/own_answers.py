"""A model's own label output as its prediction. An SVM's or a tuned threshold's need not be the top score."""

from dataclasses import replace

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.models.measurements import confidence, prediction, rank
from onnxce.models.model import Model
from onnxce.models.score_kind import places_of
from onnxce.models.scores import LABEL, Scores

OWN_LABEL = "own_label"


def with_own_answers(scores: Scores, answers: Array, model: Model) -> Scores:
    """Rank and confidence follow: the model's answer comes first, and has the probability of its class."""
    assert scores.logits is not None
    outputs, logits = dict(scores.outputs), scores.logits[: len(scores.batch)]
    places = places_of(answers, model.signature.classes)
    if places.shape != scores.valid.shape or not ((places >= 0) & (places < scores.classes)).all():
        raise InputError(f"the output {model.own_label!r} does not hold one of {scores.classes} classes for each row")
    top, rows = logits.argmax(-1), np.arange(len(places))
    if not (differs := (places != top) & scores.valid).any():
        return scores
    outputs[prediction.__name__] = places
    if rank.__name__ in outputs:
        label = np.where(scores.valid, outputs[LABEL], 0)
        comes_forward = differs & (logits[rows, places] < logits[rows, label])
        outputs[rank.__name__] = np.where(places == label, 0, np.maximum(outputs[rank.__name__] + comes_forward, 1))
    if confidence.__name__ in outputs:
        own, highest = logits[rows, places].astype(np.float64), logits[rows, top]
        ratio = own / highest if model.input_kind == "probs" else np.exp(own - highest)
        outputs[confidence.__name__] = outputs[confidence.__name__] * ratio
    taken = f"{model.name}'s output {model.own_label!r} is its prediction, also where another class has the top score"
    return replace(scores, outputs=outputs, findings=[*scores.findings, model.finding(OWN_LABEL, "note", taken)])

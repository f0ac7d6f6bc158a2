import threading

import numpy as np
import pytest

import onnxce
from onnxce.runtime.engine import Engine
from tests.support import assert_close
from tests.tiny_models import VOCABULARY, classifier, language_model

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 3000)
DATA = {"x": np.random.default_rng(0).normal(size=(100_000, 6)).astype("f4"), "label": np.arange(100_000) % 5}
JOBS = {
    "windows": (3, lambda **options: onnxce.perplexity(language_model(), TOKENS, baseline=language_model(), **options)),
    "batches": (2, lambda **options: onnxce.evaluate(classifier(), DATA, **options)),
}


@pytest.mark.parametrize("name", JOBS)
def test_threads_wanted_run_at_once_and_change_no_figure(name, monkeypatch):
    threads_wanted, job = JOBS[name]
    alone = job(provider=onnxce.Provider(threads=1))
    together, seen, run = threading.Barrier(threads_wanted, timeout=30), set(), Engine.run

    def run_once_all_threads_wanted_are_here(*arguments):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait()
        return run(*arguments)

    monkeypatch.setattr(Engine, "run", run_once_all_threads_wanted_are_here)
    side_by_side = job(provider=onnxce.Provider(threads=3))
    assert len(seen) == threads_wanted
    assert_close(side_by_side.loss, alone.loss)
    assert (side_by_side.correct, side_by_side.count) == (alone.correct, alone.count)
    assert [(each["row"], each["position"]) for each in side_by_side.worst_rows] == [
        (each["row"], each["position"]) for each in alone.worst_rows
    ]

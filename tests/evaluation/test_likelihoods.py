"""What `onnxce.lm_eval.Model` runs, without the harness; `test_harness.py` compares the two."""

import numpy as np
import pytest

import onnxce
from onnxce.evaluation.likelihoods import Likelihoods, Request
from onnxce.evaluation.options import Options
from onnxce.runtime.engine import Engine
from tests.decoders import PAST, body, decoder, log_probs, losses, merged_decoder
from tests.support import assert_close
from tests.tiny_models import VOCABULARY, node

RANDOM = np.random.default_rng(0)
CONTEXTS = [RANDOM.integers(0, VOCABULARY, length).tolist() for length in (20, 60, 1, 40)]
REQUESTS = [
    Request(context, RANDOM.integers(0, VOCABULARY, length).tolist()) for length in (3, 1, 8) for context in CONTEXTS
]
REQUESTS.append(Request(CONTEXTS[1], [int(log_probs(CONTEXTS[1])[-1].argmax())]))


def assert_right(results, context=512):
    want = [-losses([*given, *rest][-context - 1 :])[-len(rest) :].sum() for given, rest in REQUESTS]
    assert_close([each.log_likelihood for each in results], want)


def with_earlier(*nodes, **weights):
    """The nodes make `earlier` of `sum`, which is what it should be."""
    others = body(True)
    others[5].output[0] = "sum"
    return decoder(nodes=[*others[:6], *nodes, *others[6:]], **weights)


@pytest.fixture
def tokens_run(monkeypatch):
    sizes, run = [], Engine.run
    monkeypatch.setattr(
        Engine,
        "run",
        lambda *call: sizes.append(call[2]["input_ids"].size) or run(*call),
    )
    return sizes


@pytest.mark.parametrize("model", [decoder(), merged_decoder()], ids=["plain", "merged"])
def test_a_shared_context_runs_once(model, tokens_run):
    scorer = Likelihoods(model, Options())
    results = scorer.of(REQUESTS)
    assert_right(results)
    assert [each.is_greedy for each in results] == [False] * 12 + [True]
    tokens_run.clear()
    assert scorer.of(REQUESTS) == results and scorer.run_info["uses_cache"] and scorer.run_info["fused"]
    assert sum(tokens_run) <= sum(map(len, CONTEXTS)) + 9 * len(REQUESTS)


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"context": 30}], ids=str)
@pytest.mark.parametrize("cache", [True, False])
def test_the_same_in_any_arrangement(cache, options):
    scorer = Likelihoods(decoder(cache), Options(batch_size=options.get("batch_size")), context=options.get("context"))
    assert_right(scorer.of(REQUESTS), options.get("context", 512))
    assert any(each.is_warning for each in scorer.findings) == ("context" in options)


def test_a_fixed_batch_and_length():
    model = decoder(cache=False, logits=[2, 70, VOCABULARY])
    for given in model.graph.input:
        given.type.tensor_type.shape.dim[0].dim_value, given.type.tensor_type.shape.dim[1].dim_value = 2, 70
    assert_right(Likelihoods(model, Options()).of(REQUESTS))


FAULTY_CACHES = {
    "forgetful": with_earlier(node("Sub", "sum sum", "earlier")),
    # Right for the words that it is first tried on.
    "short-sighted": with_earlier(
        node("Slice", f"{PAST} back end second", "recent"),
        node("ReduceSum", "recent second", "earlier", keepdims=0),
        back=[-50],
        end=[999],
    ),
}


@pytest.mark.parametrize("fault", FAULTY_CACHES)
def test_a_cache_that_gives_other_answers_is_not_used(fault):
    scorer = Likelihoods(FAULTY_CACHES[fault], Options())
    with pytest.warns(onnxce.OnnxceNote, match="through the model's cache a loss of"):
        scorer.prepare(CONTEXTS[3])
        assert_right(scorer.of(REQUESTS))
    assert not scorer.run_info["uses_cache"]


def test_empty_and_overlong_continuations():
    scorer = Likelihoods(decoder(), Options(), context=4)
    assert scorer.of([Request([1], [])]) == [(0, True)] and scorer.of([]) == []
    with pytest.raises(onnxce.InputError, match="request 1 has a continuation of 5 tokens"):
        scorer.of([Request([1], [2]), Request([1], [2] * 5)])

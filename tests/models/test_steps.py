"""Pipelines, and single models that read a row in steps."""

import json

import numpy as np
import onnx
import pytest

import onnxce
from onnxce.errors import InputError
from onnxce.evaluation.likelihoods import Likelihoods, Request
from onnxce.evaluation.options import Options
from onnxce.runtime.engine import Engine
from tests import stepped
from tests.decoders import TEXT
from tests.stepped import CONTEXT, LAYOUTS, losses, saved, single
from tests.tiny_models import VOCABULARY, node

pytestmark = pytest.mark.filterwarnings("ignore::onnxce.errors.OnnxceNote")

ROWS = [np.random.default_rng(length).integers(0, VOCABULARY, length) for length in (CONTEXT, 2, 9, 17, 8, 23)]
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70)


def tolerance(reference):
    """A value near the middle of two steps of a quantised cache may round either way."""
    return 5e-3 if reference.get("is_quantised") else 2e-5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_token_has_its_loss(tmp_path, layout):
    make, reference = LAYOUTS[layout]
    result = onnxce.perplexity(make(tmp_path), ROWS, save_rows=tmp_path / "rows.npy")
    want = np.concatenate([losses(row, **reference) for row in ROWS])
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), want, atol=tolerance(reference))
    assert result.warnings == [] and result.context == (512 if layout == "growing by one" else CONTEXT)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_requests_of_the_harness(tmp_path, layout):
    make, reference = LAYOUTS[layout]
    ids = IDS.tolist()
    requests = [Request(ids[:13], ids[20 + n : 22 + n + n % 3]) for n in range(4)] + [Request(ids[:20], ids[20:24])]
    model = Likelihoods(make(tmp_path), Options())
    want = [-losses(np.array(context + rest), **reference)[-len(rest) :].sum() for context, rest in requests]
    np.testing.assert_allclose([each[0] for each in model.of(requests)], want, atol=3 * tolerance(reference))
    assert model.run_info["uses_cache"] == (layout != "sliding by one")  # That one has a fixed batch of two.


@pytest.fixture
def ordinary(tmp_path):
    """The same model, reading a whole row at once."""
    nodes = [*stepped.EMBED, *stepped.PLACE, *stepped.PROJECT, *stepped.AS_HEADS, node("Identity", "k4", "all_keys")]
    nodes += [node("Identity", "v4", "values"), stepped.TURN, node("Shape", "input_ids", "length", start=1)]
    nodes += [node("Concat", "length length", "square", axis=0), node("Expand", "far square", "all_far")]
    nodes += [node("Trilu", "all_far above", "bias"), *stepped.ATTEND, *stepped.HIDDEN, *stepped.HEAD]
    inputs = [stepped.tensor(name, "i8", ["batch", "sequence"]) for name in ("input_ids", "position_ids")]
    logits = stepped.tensor("logits", "f4", ["batch", "sequence", VOCABULARY])
    return saved(tmp_path / "ordinary", stepped.model_of(nodes, inputs, [logits], above=np.int64(1)))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_comparison_of_layouts_over_several_windows(tmp_path, ordinary, fuse):
    models = [LAYOUTS[name][0](tmp_path / name) for name in ("plain pipeline", "growing by one", "ai hub bundle")]
    result = onnxce.compare(ordinary, *models, text=IDS, fuse=fuse)
    assert result.baseline.loss == pytest.approx(onnxce.perplexity(ordinary, IDS, context=CONTEXT).loss)
    exact, by_one, quantised = result.candidates
    assert max(exact.kl, by_one.kl, abs(exact.loss_change), abs(by_one.loss_change)) < 1e-6 < quantised.kl < 1e-3
    assert exact.model_bytes == sum(
        file.stat().st_size for file in models[0].glob("*") if file.name != "tokenizer.json"
    )
    assert onnxce.perplexity(ordinary, IDS, baseline=models[0]).kl < 1e-6


def test_a_baseline_that_cannot_run_in_tiles(tmp_path, ordinary):
    """Its logits have no axis for their one token."""
    model = single(1, "batch")
    model.graph.node.append(node("Squeeze", "logits first", "next_token_logits"))
    model.graph.output[0].CopyFrom(stepped.tensor("next_token_logits", "f4", ["batch", VOCABULARY]))
    path = saved(tmp_path, model)
    for result in onnxce.perplexity(ordinary, ROWS, baseline=path), onnxce.perplexity(path, ROWS, baseline=ordinary):
        assert result.kl < 1e-6 and abs(result.loss_change) < 1e-5


def test_diff_takes_the_first_step_beside_another_layout_and_else_the_last(tmp_path, ordinary):
    folder = stepped.plain_pipeline(tmp_path / "pipeline")
    result = onnxce.diff(folder, {"input_ids": IDS}, baseline=ordinary)
    assert result and result.kl < 1e-6 and {"x", "logits"} <= {each["tensor"] for each in result.tensors}
    forgetful = single(8)
    forgetful.graph.node.insert(0, node("Neg", stepped.PAST["value"], "negated"))
    next(each for each in forgetful.graph.node if each.output == ["values"]).input[0] = "negated"
    result = onnxce.diff(saved(tmp_path / "forgetful", forgetful), {"input_ids": IDS}, baseline=folder)
    assert not result and result.first["tensor"] == "values"


def test_the_cache_is_written_in_place(tmp_path, monkeypatch):
    buffers, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *call: buffers.append(call[3].get("present.0.key")) or run(*call))
    onnxce.perplexity(stepped.olive(tmp_path), ROWS[0], check=False)
    first, *later = [each for each in buffers if each is not None]
    assert first.all() and len(later) == 2 and all(each is first for each in later)


def test_eval_takes_saved_tokens_with_their_padding(tmp_path):
    ids = np.stack([np.pad(ROWS[2], (0, 8)), ROWS[3], np.pad(ROWS[2], (8, 0))])
    mask = np.stack([np.arange(17) < 9, np.ones(17), np.arange(17) >= 8]).astype(int)
    data = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    result = onnxce.evaluate(saved(tmp_path, single(6, "batch")), data, shift=True, check=False)
    assert result.loss == pytest.approx(np.concatenate([losses(ROWS[n]) for n in (2, 3, 2)]).mean(), rel=1e-5)
    mask[1, 4] = 0
    with pytest.raises(InputError, match="inside a row"):
        onnxce.evaluate(tmp_path, data, shift=True)


def test_a_checkpoint_knows_the_rotations(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    onnxce.perplexity(stepped.ai_hub_model(tmp_path), tmp_path / "ids.npy", checkpoint=tmp_path / "run.json")
    with pytest.raises(InputError, match="way of scoring"):
        model = stepped.ai_hub_model(tmp_path, rope_theta=7)
        onnxce.perplexity(model, tmp_path / "ids.npy", checkpoint=tmp_path / "run.json")


def test_a_cache_that_is_not_given_back_ends_the_context(tmp_path):
    model = single(6)
    del model.graph.output[1:]
    with pytest.warns(onnxce.OnnxceWarning, match="reads 6 tokens at most"):
        assert onnxce.perplexity(saved(tmp_path, model), IDS).context == 6


@pytest.mark.slow
def test_workers_and_a_checkpoint(tmp_path):
    folder, text = stepped.olive(tmp_path / "pipeline"), tmp_path / "book.txt"
    text.write_text(TEXT * 9)
    want = onnxce.perplexity(folder, text)
    assert onnxce.perplexity(folder, text, workers=2, checkpoint=tmp_path / "run.json").loss == want.loss
    assert onnxce.perplexity(folder, text, checkpoint=tmp_path / "run.json").resumed_rows == want.count
    stepped.olive(folder, width=4)
    with pytest.raises(InputError, match="model"):
        onnxce.perplexity(folder, text, checkpoint=tmp_path / "run.json")


@pytest.mark.parametrize("width", [1, 6])
def test_a_model_that_reads_its_empty_slots_is_refused(tmp_path, width):
    with pytest.raises(InputError, match="empty slots of its cache"):
        onnxce.perplexity(saved(tmp_path, single(width, has_mask=False)), IDS)


def test_a_model_that_counts_positions_from_each_step_is_refused(tmp_path):
    model = single(6)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(6)[None], "position_ids"))
    del model.graph.input[1]
    with pytest.raises(InputError, match="by where its steps begin"):
        onnxce.perplexity(saved(tmp_path, model), IDS)


def test_refusals(cli, tmp_path):
    def refused(model, *words, flags=()):
        np.save("ids.npy", IDS)
        return cli("perplexity", model, "ids.npy", *flags).refused(*words)

    assert refused(stepped.olive(tmp_path / "olive"), "more than the 24 positions", flags=["--context", 25])
    assert refused(stepped.ai_hub_model(tmp_path / "scaled", rope_scaling={"rope_type": "llama3"}), "no rope scaling")
    assert refused(LAYOUTS["growing by one"][0](tmp_path / "growing"), "cache grows", flags=["--target", "qnn"])
    assert refused("olive", "24 positions", flags=["--length", 32])
    assert cli("diff", "olive", "ids.npy", "--baseline", saved(tmp_path / "six", single(6))).refused(
        "6 tokens in a step"
    )
    assert cli("repair", "olive", "ids.npy", "-o", "mended.onnx", "--provider", "qnn").refused("one .onnx file")
    (tmp_path / "olive/context.onnx").unlink()
    assert refused("olive", "context.onnx: no such file")
    bad = {"last token's logits": {"type": "genie_model"}, "filename or pipeline": {}}
    for words, settings in (bad | {"leaves the model's folder": {"decoder": {"filename": "../a.onnx"}}}).items():
        (tmp_path / "olive/genai_config.json").write_text(json.dumps({"model": settings}))
        assert refused("olive", "genai_config.json", words)
    (tmp_path / "olive/genai_config.json").unlink()
    assert refused("olive", "several models", "lm_head.onnx")


def test_a_folder_with_one_model_is_that_model(tmp_path, ordinary):
    want = onnxce.perplexity(ordinary, IDS).loss
    assert onnxce.perplexity(ordinary.parent, IDS).loss == want
    (tmp_path / "ordinary/other.onnx").write_bytes(ordinary.read_bytes())
    ordinary.write_bytes(single(6).SerializeToString())
    (tmp_path / "ordinary/genai_config.json").write_text('{"model": {"decoder": {"filename": "other.onnx"}}}')
    assert onnxce.perplexity(ordinary.parent, IDS).loss == want


def test_an_output_that_is_only_named_like_a_cache_holds_scores():
    ends = ([stepped.tensor(name, "f4", ["n", 3])] for name in ("x", "past_due"))
    model = stepped.model_of([node("Max", "x x", "past_due")], *ends)
    assert onnxce.evaluate(model, {"x": 4 * np.eye(3, dtype="f4"), "label": np.arange(3)}).logits == "past_due"

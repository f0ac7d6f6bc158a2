"""`onnxce.lm_eval.Model` and `perplexity` against lm-evaluation-harness's own `hf` back end."""

import json
from types import SimpleNamespace

import pytest

import onnxce
from benchmarks.language_model import FOLDER, TEXT
from tests.decoders import BOS, body, decoder, losses, saved
from tests.support import assert_close
from tests.tiny_models import node

pytestmark = pytest.mark.models

CONTEXT = 96  # Short, so that some contexts are cut and some documents take several windows.
METRICS = {
    "multiple_choice": ["acc", "acc_norm"],
    "loglikelihood": ["perplexity", "acc"],
    "loglikelihood_rolling": ["word_perplexity", "byte_perplexity", "bits_per_byte"],
    "generate_until": ["exact_match"],
}


def asked(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def task(folder, name, kind, rows, **settings):
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(path)}, "cache_dir": str(folder / "cache")}
    metrics = [{"metric": metric} for metric in METRICS[kind]]
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "metric_list": metrics}
    return {"task": name, "output_type": kind, "doc_to_text": "prompt", "doc_to_target": "text"} | common | settings


def run_harness(model, *tasks, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)  # Listing its own thousands takes ten seconds.
    return lm_eval.simple_evaluate(model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def evaluate(folder):
    """Paragraphs of the GPL-3, to be told from other paragraphs' endings, to be finished, and to be read."""
    paragraphs = [each for each in TEXT.read_text().split("\n\n") if 20 < len(each.split()) < 120][:12]
    words = [each.split() for each in paragraphs]
    endings = [" ".join(each[-1 - number % 5 :]) for number, each in enumerate(words)]
    prompts = [" ".join(each[: -1 - number % 5]) for number, each in enumerate(words)]
    choices = [
        {"prompt": prompt, "choices": [endings[(number - answer + each) % 12] for each in range(4)], "text": answer}
        for number, prompt in enumerate(prompts)
        for answer in [number % 4]
    ]
    finished = [
        {"prompt": prompt + " " * (number % 2), "text": " " * (1 - number % 2) + ending}
        for number, (prompt, ending) in enumerate(zip(prompts, endings, strict=True))
    ]
    finished.append({"prompt": "", "text": "Preamble"})
    documents = [{"prompt": "", "text": each} for each in paragraphs]
    rows = {"long": documents[:6], "short": [each | {"text": each["text"][:150]} for each in documents[:6]]}

    def run(model):
        tasks = [
            task(folder, "choose", "multiple_choice", choices, doc_to_choice="choices"),
            task(folder, "finish", "loglikelihood", finished, target_delimiter=""),
            *(task(folder, name, "loglikelihood_rolling", each) for name, each in rows.items()),
        ]
        return run_harness(model, *tasks)

    return run


@pytest.fixture(scope="module")
def theirs(evaluate):
    from lm_eval.models.huggingface import HFLM

    return evaluate(HFLM("distilbert/distilgpt2", device="cpu", dtype="float32", max_length=CONTEXT))


def responses(outcome, name):
    return [answer for sample in outcome["samples"][name] for answer in sample["filtered_resps"]]


@pytest.mark.parametrize(("name", "uses_cache"), [("distilgpt2", False), ("distilgpt2-cache", True)])
@pytest.mark.in_ci("distilgpt2-False")
def test_the_figures_of_the_hf_back_end(evaluate, theirs, name, uses_cache):
    ours = evaluate(onnxce.lm_eval.Model(FOLDER.with_name(name) / "model.onnx", context=CONTEXT))
    facts = ours["config"]["onnxce"]
    assert facts["fused"] and facts["uses_cache"] == uses_cache and "lose their start" in facts["warnings"][0]
    for name, figures in theirs["results"].items():
        for key in (f"{metric},none" for metric in METRICS[theirs["configs"][name]["output_type"]]):
            assert ours["results"][name][key] == pytest.approx(figures[key], rel=0 if "acc" in key else 1e-4)
    for name in ("choose", "finish"):
        (our_sums, our_greedy), (sums, greedy) = (zip(*responses(each, name), strict=True) for each in (ours, theirs))
        assert our_sums == pytest.approx(sums, abs=1e-3) and our_greedy == greedy
    assert 0 < theirs["results"]["finish"]["acc,none"] < theirs["results"]["choose"]["acc,none"]


def test_documents_and_prompts_give_the_harness_its_own_figures(folder, theirs):
    model = FOLDER / "model.onnx"
    result = onnxce.perplexity(model, folder / "short.jsonl", documents=True, bos=True)
    for key in ("word_perplexity", "bits_per_byte"):
        assert result[key] == pytest.approx(theirs["results"]["short"][f"{key},none"], rel=1e-4)
    result = onnxce.perplexity(model, folder / "finish.jsonl", prompt="prompt", context=CONTEXT)
    assert -result.loss * result.count == pytest.approx(sum(each[0] for each in responses(theirs, "finish")), rel=1e-5)


@pytest.mark.extended
def test_smollm2_gives_the_same_through_its_cache():
    model, context = onnxce.lm_eval.Model(FOLDER.with_name("smollm2-int4") / "model.onnx"), TEXT.read_text()[:700]
    requests = asked(*((context, ending) for ending in (" of the program", " it", " and of all its works, too")))
    together, alone = model.loglikelihood(requests), [model.loglikelihood([each])[0] for each in requests]
    assert model.get_model_info()["onnxce"]["uses_cache"]
    assert [each[0] for each in together] == pytest.approx([each[0] for each in alone], abs=1e-3)


def test_a_tokenizer_that_adds_bos(tmp_path):
    from onnxce.data.tokenizer import load_tokenizer

    model = onnxce.lm_eval.Model(saved(tmp_path, adds_bos=True))
    encode = load_tokenizer(tmp_path / "tokenizer.json").encode
    all_losses, given = losses([BOS, *encode("The right number")]), len(encode("The right"))
    results = model.loglikelihood(asked(("The right ", "number"), ("", "The right number"), ("The", "")))
    assert_close([each[0] for each in results], [-all_losses[given:].sum(), -all_losses.sum(), 0])
    with pytest.warns(onnxce.OnnxceWarning, match="two BOS"):
        assert_close(model.loglikelihood_rolling(asked(["The"])), [-losses([BOS, BOS, *encode("The")]).sum()])


def test_refusals(tmp_path):
    model, rows = onnxce.lm_eval.Model(saved(tmp_path)), [{"prompt": "a", "text": "b"}]
    with pytest.raises(onnxce.UnsupportedError, match="does not generate it, which write needs"):
        run_harness(model, task(tmp_path, "write", "generate_until", rows))
    with pytest.raises(onnxce.InputError, match="no chat template"):
        run_harness(model, task(tmp_path, "read", "loglikelihood", rows), apply_chat_template=True)
    with pytest.raises(onnxce.ProviderError, match="cuda"):
        onnxce.lm_eval.Model(saved(tmp_path), provider="cuda")
    nodes = body()
    nodes[2] = node("CumSum", "embedded one", "so_far", reverse=1)
    with pytest.raises(onnxce.InputError, match="not causal"):
        onnxce.lm_eval.Model(saved(tmp_path, decoder(False, nodes)))


@pytest.mark.extended
def test_a_pipeline_with_a_chat_template_gives_what_the_harness_does(tmp_path):
    from lm_eval.models.huggingface import HFLM

    rows = [
        {"prompt": "Which of these is a colour?", "choices": ["Seven", "Blue is one", "A chair"], "text": 1},
        {"prompt": "What do bees make?", "choices": ["Honey", "Trains and boats", "Snow"], "text": 0},
    ]
    pipeline = onnxce.lm_eval.Model(FOLDER.with_name("smollm2-pipeline"))
    answers = []
    for model in pipeline, HFLM(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", dtype="float32"):
        choose = task(tmp_path, "choose", "multiple_choice", rows, doc_to_choice="choices")
        samples = run_harness(model, choose, apply_chat_template=True)["samples"]["choose"]
        assert samples[0]["arguments"][0][0].endswith("<|im_start|>assistant\n")
        answers.append([answer[0] for each in samples for answer in each["filtered_resps"]])
    assert answers[0] == pytest.approx(answers[1], rel=1e-4) and pipeline.get_model_info()["onnxce"]["uses_cache"]

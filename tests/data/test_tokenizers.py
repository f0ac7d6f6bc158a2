"""A tokenizer's settings, with transformers and without it."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import onnxce
from tests.classifiers import WORDS, assert_figures, encoded, encoder, fed, save_word_tokenizer, write_json_lines

needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")

ROWS = [[4, 5, 6, 7, 8, 9], [9], [6, 7, 4]]
DATA = {"text": [" ".join(WORDS[token] for token in row) for row in ROWS], "label": [0, 1, 2]}


@pytest.fixture
def settings(cli):
    save_word_tokenizer(".")
    return lambda **values: Path("tokenizer_config.json").write_text(json.dumps(values))


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def logits(cut):
    return [encoded([2, *row[cut], 3]) for row in ROWS]


def test_tokenizer_json_serves_alone_where_nothing_says_otherwise(settings, without_transformers):
    special = {"pad_token": {"content": "[PAD]"}, "unk_token": "[UNK]", "added_tokens_decoder": {}}
    settings(model_max_length=4, truncation_side="right", do_lower_case=False, strip_accents=None, **special)
    assert_figures(onnxce.evaluate(encoder("m.onnx"), DATA), logits(slice(2)), DATA["label"])


@pytest.mark.parametrize(
    "setting",
    [
        {"truncation_side": "left"},
        {"do_lower_case": True},
        {"pad_token": "<new>"},
        {"extra_special_tokens": ["film"]},
        {"mecab_kwargs": {"a": 1}},
    ],
)
def test_else_the_extra_is_named(settings, without_transformers, setting):
    settings(**setting)
    with pytest.raises(onnxce.OnnxceError, match=f"sets {next(iter(setting))}.*'transformers' extra"):
        onnxce.evaluate(encoder("m.onnx"), DATA)


def test_positions_that_may_count_from_the_pad_token_need_the_extra(settings, without_transformers):
    assert_figures(
        onnxce.evaluate(encoder("m.onnx", model_type="bert", max_position_embeddings=12), DATA),
        logits(slice(9)),
        DATA["label"],
    )
    with pytest.raises(onnxce.OnnxceError, match="'transformers' extra"):
        onnxce.evaluate(encoder("m.onnx", model_type="roberta", pad_token_id=1, max_position_embeddings=10), DATA)
    with pytest.raises(onnxce.OnnxceError, match=r"type 'roberta' may count.*'transformers' extra"):
        onnxce.evaluate(encoder("m.onnx", model_type="roberta", pad_token_id=1, max_position_embeddings=12), DATA)
    settings(model_max_length=10)
    want = [encoded([2, *row, 3], first_position=2) for row in ROWS]
    assert_figures(onnxce.evaluate("m.onnx", DATA), want, DATA["label"])


def test_the_side_that_tokenizer_json_itself_cuts(settings):
    truncation = {"direction": "Left", "max_length": 99, "strategy": "LongestFirst", "stride": 0}
    definition = json.loads(Path("tokenizer.json").read_text()) | {"truncation": truncation}
    Path("tokenizer.json").write_text(json.dumps(definition))
    result = onnxce.evaluate(encoder("m.onnx", max_position_embeddings=4), DATA)
    assert_figures(result, logits(slice(-2, None)), DATA["label"])


@needs_transformers
def test_a_limit_that_only_transformers_knows_the_name_of(settings):
    assert onnxce.evaluate(encoder("m.onnx", model_type="dbrx", max_seq_len=5), DATA).max_tokens == 5


@needs_transformers
def test_settings_without_their_vocabulary_are_refused(settings):
    settings(tokenizer_class="BertTokenizer")
    Path("tokenizer.json").unlink()
    with pytest.raises(onnxce.InputError, match=r"none of the tokenizer's files, vocab\.txt"):
        onnxce.evaluate(encoder("m.onnx"), DATA)


@needs_transformers
def test_left_padding_at_a_fixed_length_is_scored(settings):
    settings(padding_side="left", pad_token="[PAD]")
    model = encoder("m.onnx", length=9)
    assert fed(model, DATA)["input_ids"][1].tolist() == [0] * 6 + [2, 9, 3]
    assert_figures(onnxce.evaluate(model, DATA), logits(slice(9)), DATA["label"])


@needs_transformers
def test_a_checkpoint_and_a_baseline_know_the_settings(cli, settings):
    arguments = ["eval", encoder("m.onnx"), write_json_lines("d.jsonl", **DATA), "--checkpoint", "state", "--json"]
    assert cli(*arguments).status == 0
    settings(pad_token=None)
    assert cli(*arguments).json["resumed_rows"] == 3
    settings(truncation_side="left")
    assert cli(*arguments).refused("another tokenizer setting")
    save_word_tokenizer(encoder("other/m.onnx").parent)
    Path("other/tokenizer_config.json").write_text("{}")
    assert cli(*arguments[:3], "--baseline", "other/m.onnx").refused("another tokenizer")


@needs_transformers
@pytest.mark.slow
@pytest.mark.parametrize(("processor", "needs_torch"), [(None, False), ("ViT", False), ("MaskFormer", True)])
def test_the_command_imports_torch_only_for_a_class_that_needs_it(settings, processor, needs_torch):
    from PIL import Image

    from tests.tiny_models import build, node, save, tensor

    settings(truncation_side="left")
    model, data = encoder("m.onnx"), write_json_lines("d.jsonl", **DATA)
    if processor:
        nodes = [node("ReduceMean", "pixels", "logits", axes=[2, 3], keepdims=0)]
        save(build(nodes, [tensor("pixels", "f4", ["n", 3, "h", "w"])], [tensor("logits", "f4", ["n", 3])], {}), model)
        Path("preprocessor_config.json").write_text(json.dumps({"image_processor_type": f"{processor}ImageProcessor"}))
        Image.fromarray(np.full((9, 9, 3), 7, "u1")).save("a.png")
        write_json_lines(data, file=["a.png"], label=[0])
    code = "import atexit, sys, onnxce.cli; atexit.register(lambda: print('torch' in sys.modules)); onnxce.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "eval", model, data], capture_output=True, text=True, check=True)
    assert done.stdout.endswith(f"{needs_torch}\n") and "transformers" not in done.stderr


@needs_transformers
def test_a_checkpoint_knows_the_settings_of_a_vocabulary(cli, settings):
    Path("tokenizer.json").unlink()
    Path("vocab.txt").write_text("\n".join([*WORDS, "the"]))
    arguments = ["eval", encoder("m.onnx"), write_json_lines("d.jsonl", **DATA), "--checkpoint", "state"]
    settings(tokenizer_class="BertTokenizer", do_lower_case=True)
    assert cli(*arguments).status == cli(*arguments).status == 0
    settings(tokenizer_class="BertTokenizer", do_lower_case=False)
    assert cli(*arguments).refused("another tokenizer setting")


@needs_transformers
def test_a_class_of_the_repository_is_never_run(cli, settings):
    settings(tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    Path("own.py").write_text("open('ran', 'w')")
    outcome = cli("eval", encoder("m.onnx"), write_json_lines("d.jsonl", **DATA))
    assert outcome.refused("sets auto_map", "a folder that has it alone") and not Path("ran").exists()

"""Over seeded settings, our tokens, pixels, rows and labels are those that the libraries themselves give."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce.data.pretrained import counts_positions_from_pad
from onnxce.data.readers import delimited, rows, sources_of
from onnxce.data.readers.frames import as_frames
from onnxce.data.readers.parquet import split_of
from onnxce.data.table import Table
from tests.classifiers import SPECIES, WEIGHTS, X, Y, assert_figures, encoder, fed, id2label, linear
from tests.tiny_models import identity, save, save_tokenizer

transformers, datasets, pd = map(pytest.importorskip, ["transformers", "datasets", "pandas"])
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")

WORDS = ["Good", "good", "film", "Café", "cafe", "not", "dull", "文", "字", "very", "a", ",", '"so"']


def texts(random, count=12):
    return [" " * random.integers(2) + " ".join(random.choice(WORDS, random.integers(1, 9))) for _ in range(count)]


def word_pieces(random):
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]), encoding="utf-8")
    if random.integers(2):  # Then the settings contradict a tokenizer.json.
        transformers.BertTokenizer.from_pretrained(".").backend_tokenizer.save("tokenizer.json")
    flags = {key: bool(random.integers(2)) for key in ("do_lower_case", "strip_accents", "tokenize_chinese_chars")}
    return {"tokenizer_class": "BertTokenizer", **flags}


def byte_pairs(random):
    save_tokenizer(Path(), " ".join(WORDS) * 9)
    return {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": bool(random.integers(2))}


def in_python(_):
    return {"tokenizer_class": "ByT5Tokenizer"}


def sentence_pieces(random):
    import sentencepiece

    with open("spiece.model", "wb") as file:
        sizes = {"vocab_size": 40, "hard_vocab_limit": False, "pad_id": 3, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts(random, 99)), model_writer=file, **sizes)
    return {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [word_pieces, byte_pairs, in_python, sentence_pieces])
def test_tokens(cli, kind, seed):
    random = np.random.default_rng(seed)
    sides = {"padding_side": ["left", "right"][seed % 2], "truncation_side": str(random.choice(["left", "right"]))}
    settings = kind(random) | sides | {"model_max_length": int(random.integers(7, 12))}
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    frame = pd.DataFrame({"text": texts(random), "text_pair": texts(random)}).iloc[:, : random.integers(1, 3)]
    frame.assign(label=0).to_csv("d.csv", index=False)
    tokenizer, columns = transformers.AutoTokenizer.from_pretrained("."), frame.to_numpy().T.tolist()
    options = {"truncation": True, "return_token_type_ids": True}

    got = fed(encoder("fixed.onnx", length=12), Path("d.csv"))
    want = tokenizer(*columns, padding="max_length", max_length=12, **options)
    assert got["input_ids"].tolist() == want["input_ids"] and got["attention_mask"].tolist() == want["attention_mask"]
    got, want = fed(encoder("free.onnx"), Path("d.csv")), tokenizer(*columns, **options)
    for name in ("input_ids", "token_type_ids"):
        assert [row[mask > 0].tolist() for row, mask in zip(got[name], got["attention_mask"], strict=True)] == want[
            name
        ]


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "roberta", "xlm-roberta-xl", "mpnet", "data2vec-text", "esm"])
def test_positions_count_from_the_pad_token_where_the_model_keeps_one_for_it(model_type):
    import torch

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(model_type, vocab_size=9, pad_token_id=1, num_hidden_layers=1)
        )
    tables = [module for name, module in model.named_modules() if name.endswith(("position_embeddings", "wpe"))]
    assert counts_positions_from_pad(model_type) == (tables[0].padding_idx is not None)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model_type", ["vit", "convnext", "deit", "mobilenet_v2"])
def test_pixels(cli, model_type, seed):
    from PIL import Image

    random = np.random.default_rng(seed)
    settings = {"size": int(random.integers(16, 24)), "crop_size": 14, "resample": int(random.integers(4))}
    settings |= {"image_mean": random.random(3).tolist(), "do_normalize": bool(seed), "crop_pct": 0.8}
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    for number in range(3):
        pixels = random.integers(0, 256, (*random.integers(20, 50, 2), 3), np.uint8)
        Image.fromarray(pixels).save(f"{number}.png")
    paths = {"image": [f"{number}.png" for number in range(3)]}
    dataset = datasets.Dataset.from_dict(paths).cast_column("image", datasets.Image())
    processor = transformers.AutoImageProcessor.from_pretrained(".", backend="pil")
    want = processor(list(dataset["image"]), return_tensors="np")["pixel_values"]
    embedded = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths["image"]]
    model = save(identity(["n", 3, "height", "width"]), Path("m.onnx"))
    for data in dataset, pd.DataFrame(paths), pa.table({"image": embedded}), dataset[:], dataset.with_transform(dict):
        np.testing.assert_array_equal(*fed(model, as_frames(data)).values(), want)


@pytest.mark.parametrize("seed", range(12))
def test_rows_of_a_csv_file(cli, monkeypatch, seed):
    monkeypatch.setattr(rows, "_PIECE_BYTES", 300)
    monkeypatch.setattr(delimited, "_LEAST_CELLS_FOR_ARROW", 0)
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(0, 9, (200, 4)).round(3), columns=list("abcd")).mask(
        random.random((200, 4)) < 0.02
    )
    odd = ['say "hi", twice', "two\nlines", "a;b\tc|d", " spaced ", "", '"', '" , so']
    frame["text"] = [str(random.choice(odd)) if random.random() < 0.05 else "café" for _ in range(200)]
    layout = [{"sep": ","}, {"sep": ";", "decimal": ","}, {"sep": "\t"}][seed % 3]
    quoting, end = (
        [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL][seed % 4],
        ["\n", "\r\n"][seed // 6],
    )
    frame.to_csv("d.csv", index=False, quoting=quoting, lineterminator=end, na_rep=["", "NA"][seed % 2], **layout)
    want, model = pd.read_csv("d.csv", **layout), linear("m.onnx")
    batches = [fed(model, Path("d.csv"), column="a,b,c,d", batch_size=8, row=row)["X"] for row in range(0, 200, 8)]
    np.testing.assert_array_equal(np.concatenate(batches), want[list("abcd")].to_numpy("f4"))
    table = Table(Path("d.csv"))
    assert table.column("text").stored.rows(0, 200).tolist() == want["text"].fillna("").tolist()
    table.close()


@pytest.mark.parametrize("seed", range(4))
def test_rows_of_a_parquet_folder(cli, seed):
    random = np.random.default_rng(seed)
    table = pa.table({"X": list(X), "label": np.array(SPECIES)[Y] if seed % 2 else Y, "day": random.integers(0, 3, 90)})
    pq.write_to_dataset(table, "set", [["label"], ["day", "label"], ["day"], None][seed])
    for left_behind in ("_temporary/0", ".spark-staging"):
        Path("set", left_behind).mkdir(parents=True)
        shutil.copy(sources_of(Path("set"))[0], Path("set", left_behind))
    Path("set/_SUCCESS").touch()
    want = pq.read_table("set").to_pydict()
    label = [SPECIES.index(each) if seed % 2 else each for each in want["label"]]
    assert_figures(onnxce.evaluate(linear(), "set", classes=SPECIES), np.array(want["X"]) @ WEIGHTS, label)


@pytest.mark.parametrize(
    "name",
    [
        *("train", "val", "dev-1", "iris_test", "my.training.set", "eval/0", "valid2/part", "testing set", "contest"),
        *("data/validation_matched-00000-of-00002", "data/unsupervised-00001-of-00002", "device/part-0", "0test"),
    ],
)
def test_the_split_that_a_file_is_of(tmp_path, name):
    file = tmp_path / f"{name}.parquet"
    file.parent.mkdir(exist_ok=True)
    file.touch()
    ((split, patterns),) = datasets.data_files.get_data_patterns(str(tmp_path)).items()
    assert split_of(file.relative_to(tmp_path)) == ("" if patterns == ["**"] else split)


@pytest.mark.parametrize("seed", range(4))
def test_labels(cli, seed):
    random = np.random.default_rng(seed)
    names = random.permutation(SPECIES).tolist()
    features = datasets.Features(X=datasets.List(datasets.Value("float32")), label=datasets.ClassLabel(names=names))
    dataset = datasets.Dataset.from_dict({"X": X, "label": [SPECIES[each] for each in Y]}, features)
    dataset = dataset.shuffle(seed).select(range(10, 80))
    aligned = dataset.align_labels_with_mapping({name: place for place, name in enumerate(SPECIES)}, "label")
    dataset.to_parquet("d.parquet")
    model, logits = linear("m.onnx", id2label=id2label(SPECIES)), np.array(aligned["X"]) @ WEIGHTS
    forms = "d.parquet", pq.read_table("d.parquet"), dataset.to_iterable_dataset(), dataset.with_transform(dict)
    for data in dataset, dataset.with_format("torch"), *forms:
        assert_figures(onnxce.evaluate(model, data, batch_size=16), logits, np.array(aligned["label"]))


def test_the_words_for_a_missing_value(cli):
    from pyarrow.csv import ConvertOptions

    words = [*ConvertOptions().null_values, "None", "<NA>"]
    Path("d.csv").write_text("a,b\n" + "".join(f"{word},1\n" for word in words))
    assert pd.read_csv("d.csv")["a"].isna().all()
    assert np.isnan(fed(linear("m.onnx", WEIGHTS[:2]), Path("d.csv"))["X"][:, 0]).all()

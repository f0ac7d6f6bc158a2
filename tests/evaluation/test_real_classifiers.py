"""Real exports, made by models/make_classifiers.py, against the libraries that they came from."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.language_model import FOLDER, TEXT
from tests.classifiers import losses, write_json_lines

pytestmark = pytest.mark.models

SST2, NER, RESNET, VIT = (FOLDER.with_name(name) / "onnx/model.onnx" for name in ("sst2", "ner", "resnet", "vit"))

# Written and labelled by a model, with some that the classifier gets wrong.
REVIEWS = [
    ("A warm, funny film that earns its tears.", "positive"),
    ('Two hours of people saying "run", and then running.', "Negative"),
    ("I expected to hate it.\nI did not.", "POSITIVE"),
    ("The café scene alone is worth the ticket; the rest is filler.", "negative"),
    ("Dull.", "negative"),
    ("So bad that I have watched it five times.", "positive"),
    ("A triumph of marketing.", "negative"),
    ("The acting is superb, and the score lingers for days.", "positive"),
    ("It goes on and on and on. " * 90, "negative"),
]
SENTENCES = [
    "Ada Lovelace worked with Charles Babbage in London .",
    "The Free Software Foundation is in Boston , Massachusetts .",
    "Nothing happened .",
    "Wanjiru Kamau flew from Nairobi to Reykjavik for a meeting of the United Nations on Icelandic fisheries .",
]
TAGS = [
    "B-PER I-PER O O B-PER I-PER O B-LOC O",
    "O B-ORG I-ORG I-ORG O O B-LOC O B-LOC O",
    "O O O",
    "B-PER I-PER O O B-LOC O B-LOC O O O O O B-ORG I-ORG O B-MISC O O",
]


def original(name, kind):
    import transformers

    return getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(name).eval().requires_grad_(False)


def assert_agrees(result, logits, label):
    from sklearn import metrics

    pair = label, np.argmax(logits, -1)
    assert (result["count"], result["warnings"]) == (len(label), [])
    assert result["loss"] == pytest.approx(losses(logits, label).mean(), rel=1e-4)
    assert result["accuracy"] == metrics.accuracy_score(*pair)
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))


@pytest.mark.parametrize("kind", ["pipeline", "forest"])
def test_iris_from_skl2onnx(cli, kind):
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, linear_model, metrics, pipeline, preprocessing

    iris = datasets.load_iris(as_frame=True)
    x, species = iris.data.to_numpy("f4"), iris.target_names[iris.target]
    estimator = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    estimator = (estimator if kind == "pipeline" else ensemble.RandomForestClassifier(random_state=0)).fit(
        x[::2], species[::2]
    )
    Path("iris.onnx").write_bytes(to_onnx(estimator, x[:1]).SerializeToString())
    iris.data.assign(species=species).to_csv("iris.csv")
    result = cli("eval", "iris.onnx", "iris.csv", "--label", "species", "--json").json
    assert_agrees(result, np.log(estimator.predict_proba(x).clip(1e-30)), iris.target.to_numpy())
    assert result["loss"] == pytest.approx(metrics.log_loss(species, estimator.predict_proba(x)), rel=1e-4)
    assert result["confusion"] == metrics.confusion_matrix(species, estimator.predict(x)).tolist()
    assert result["classes"] == list(iris.target_names)


@pytest.mark.extended
def test_sentiment_from_a_csv_of_sentences(cli):
    from sklearn import metrics
    from transformers import AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with open("reviews.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("idx", "sentence", "label"), *((n, *row) for n, row in enumerate(REVIEWS))])
    model, tokenizer = original(name, "Sequence"), AutoTokenizer.from_pretrained(name)
    inputs = (tokenizer(text, truncation=True, return_token_type_ids=False, return_tensors="pt") for text, _ in REVIEWS)
    logits = np.concatenate([model(**each).logits for each in inputs])
    label = [model.config.label2id[word.upper()] for _, word in REVIEWS]
    result = cli("eval", SST2, "reviews.csv", "--column", "sentence", "--json").json
    assert_agrees(result, logits, label)
    assert result["auroc"] == pytest.approx(metrics.roc_auc_score(label, logits[:, 1] - logits[:, 0]), abs=1e-3)
    assert (result["truncated"], result["classes"]) == (1, ["NEGATIVE", "POSITIVE"])
    by_name = cli("eval", SST2, "reviews.csv", "--column", "sentence", "--tokenizer", name, "--json").json
    assert by_name["loss"] == result["loss"]


@pytest.mark.extended
@pytest.mark.parametrize(("name", "file"), [("microsoft/resnet-50", RESNET), ("google/vit-base-patch16-224", VIT)])
def test_a_folder_of_photos(cli, name, file):
    from PIL import Image
    from sklearn.datasets import load_sample_image
    from transformers import AutoImageProcessor
    from transformers.image_utils import load_image

    temple, flower = (Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg"))
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [Path("photos", each) for each in ("Palace/a.jpg", "Palace/b.JPG", "daisy/c.png", "daisy/d.jpeg")]
    for each in files:
        each.parent.mkdir(parents=True, exist_ok=True)
    temple.save(files[0])
    temple.rotate(90, expand=True).save(files[1], exif=turned)
    flower.convert("RGBA").save(files[2])
    flower.convert("L").save(files[3])
    model, processor = original(name, "Image"), AutoImageProcessor.from_pretrained(name)
    logits = model(**processor([load_image(str(file)) for file in files], return_tensors="pt")).logits.numpy()
    result = cli("eval", file, "photos/", "--json", "--save-predictions", "p.parquet").json
    assert_agrees(result, logits, [model.config.label2id[file.parent.name.lower()] for file in files])
    assert pq.read_table("p.parquet")["prediction"].to_pylist() == [model.config.id2label[n] for n in logits.argmax(1)]
    assert cli("eval", file, "photos/", "--json", "--preprocessor", name).json["loss"] == result["loss"]


@pytest.mark.extended
def test_a_resnet_of_timm(cli):
    from PIL import Image
    from sklearn.datasets import load_sample_image

    temple, flower = (Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg"))
    files, label = ["photos/n03877845/a.jpg", "photos/n03877845/b.png", "photos/daisy/c.png"], [698, 698, 985]
    for file, image in zip(files, [temple, temple.crop((90, 0, 391, 427)), flower], strict=True):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        image.save(file)
    model = FOLDER.with_name("timm") / "model.onnx"
    command = [sys.executable, "-m", "tools.timm_reference", model, "photos", *files]
    want = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(FOLDER.parents[2])}))
    result = cli("eval", model, write_json_lines("d.jsonl", image=files, label=label), "--json").json
    assert_agrees(result, np.array(want["logits"]), label)
    assert want["largest_gap"] < 1e-6 and want["by_name"] == pytest.approx(result["loss"], rel=1e-6)


@pytest.mark.extended
def test_named_entities_from_unpadded_parquet(cli):
    import datasets
    import torch
    from transformers import AutoTokenizer

    model, tokenizer = original("dslim/bert-base-NER", "Token"), AutoTokenizer.from_pretrained("dslim/bert-base-NER")
    rows = []
    for sentence, tags in zip(SENTENCES, TAGS, strict=True):
        encoded = tokenizer(sentence.split(), is_split_into_words=True)
        words, of_word = encoded.word_ids(), [model.config.label2id[tag] for tag in tags.split()]
        labels = [-100 if word in (None, words[n - 1]) else of_word[word] for n, word in enumerate(words)]
        rows.append({"tokens": sentence.split(), "input_ids": encoded["input_ids"], "labels": labels})
    datasets.Dataset.from_list(rows).to_parquet("test.parquet")
    logits = np.concatenate([model(torch.tensor([row["input_ids"]])).logits[0] for row in rows])
    label = np.concatenate([row["labels"] for row in rows])
    assert_agrees(cli("eval", NER, "test.parquet", "--json").json, logits[label >= 0], label[label >= 0])


def test_array_columns_with_datasets_imported(cli):
    import datasets

    import onnxce
    from tests.tiny_models import identity

    x = np.random.default_rng(0).normal(size=(9, 2, 3)).astype("f4")
    features = datasets.Features(x=datasets.Array2D((2, 3), "float32"), label=datasets.List(datasets.Value("int64")))
    datasets.Dataset.from_dict({"x": x, "label": x.argmax(-1)}, features).to_parquet("d.parquet")
    assert_agrees(onnxce.evaluate(identity(["n", 2, 3]), "d.parquet"), x.reshape(-1, 3), x.argmax(-1).ravel())


@pytest.mark.extended
def test_dynamic_quantisation_of_a_real_model_runs_each_example_alone(cli):
    quantise = f"from onnxruntime.quantization import quantize_dynamic as q; q({str(SST2)!r}, 'int8.onnx')"
    subprocess.run([sys.executable, "-c", quantise], check=True, capture_output=True)
    lines = [json.dumps({"text": line, "label": 0}) for line in TEXT.read_text().split(".")[20:36]]
    Path("d.jsonl").write_text("\n".join(lines))
    arguments = ["eval", "int8.onnx", "d.jsonl", "--tokenizer", SST2.parent.parent, "--json"]
    result, alone = cli(*arguments).json, cli(*arguments, "--batch-size", 1).json
    assert (result["loss"], result["batch_size"], result["warnings"]) == (alone["loss"], 1, [])

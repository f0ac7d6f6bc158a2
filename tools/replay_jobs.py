"""The small evaluations that replay.py runs, and the seeded files that they read."""

import json
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from tests import classifiers, decoders
from tests.classifiers import SPECIES, WEIGHTS, WORDS, X, Y, write_json_lines, write_lines
from tests.support import DIGITS
from tests.tiny_models import build, identity, language_model, node, save, save_tokenizer, tensor

HEADS = ("matmul", "bias", "tied", "int8", "float16", "nbits", "dynamic", "capped")

_DIGITS = "digits/model.onnx digits/test.npz"
_CANDIDATES = "digits/model.onnx digits/int8.onnx digits/int4.onnx --data digits/test.npz"
_LOSS_FLAGS = (
    *("", "--batch-size 7", "--batch-size 1", "--no-fuse", "--no-check", "--top-k 2", "--target portable"),
    *("--label-smoothing 0.1", "--ignore-index 3", "--temperature 2", "--weight 1,2,3,4,5,6,7,8,9,10", "--strict"),
    "--weight 1,2,3,4,5,6,7,8,9,10 --label-smoothing 0.2 --convention torch",
)
_WINDOW_FLAGS = (
    *("--context 16", "--context 16 --stride 16", "--context 32 --stride 5", "--bos", "--bos-id 7 --context 16"),
    *("--bos-each-window --context 16", "--batch-size 1 --context 16", "--target portable --context 16"),
)
JOBS = [
    *(f"eval {_DIGITS} {flags}" for flags in _LOSS_FLAGS),
    *(f"eval digits/{name}.onnx digits/test.npz --baseline digits/model.onnx" for name in ("int8", "int4")),
    *(f"eval linear/model.onnx {data}" for data in ("iris.npz", "iris.csv", "iris.tsv", "iris.jsonl", "iris.parquet")),
    "eval linear/model.onnx iris.npz iris.npz",
    "eval linear/model.onnx from_one.npz --label-offset -1",
    "eval linear/model.onnx from_one.npz --classes 1,2,3",
    "eval linear/model.onnx shuffled.npz",
    "eval linear/model.onnx soft.npz --soft-label",
    "eval linear/model.onnx soft.npz --soft-label --ignore-index 0",
    "eval linear/model.onnx many.npz --binary",
    "eval linear/model.onnx many.npz --binary --pos-weight 1,2,3",
    "eval rare.onnx rare.npz --binary",
    "eval background.onnx iris.npz",
    "eval background.onnx iris.npz --label-offset 1",
    *(f"eval {name}.onnx iris.npz" for name in ("softmax", "ensemble", "own_loss", "per_batch", "training")),
    "eval ensemble.onnx iris.npz --input-kind probs",
    "eval per_batch.onnx iris.npz --batch-size 90",
    "eval own_loss.onnx iris.npz --ignore-index 0 --weight 1,2,4",
    "eval quantised_input.onnx iris.npz",
    *(f"eval {name}.onnx iris.npz" for name in ("logistic", "tree", "svc")),
    *(f"eval {name}.onnx two.npz" for name in ("logistic_2", "raw_2", "svc_2")),
    "eval segmenter.onnx masks.npz --axis 1 --ignore-index 255",
    "eval segmenter.onnx large_masks.npz --axis 1 --upsample",
    "eval segmenter.onnx masks.npz",
    *(f"eval {name}/model.onnx reviews.csv" for name in ("encoder", "unmasked")),
    "eval encoder/model.onnx reviews.csv --batch-size 3 --target portable",
    "eval encoder/model.onnx ids.jsonl",
    "eval tagger/model.onnx tags.jsonl",
    *(f"eval lm/model.onnx {data}" for data in ("same.npz --shift", "same.npz", "next.npz", "next.npz --shift")),
    *(f"eval lm/model.onnx {side}.npz --shift" for side in ("left", "right")),
    *(f"perplexity {head}/model.onnx book.txt --context 32" for head in HEADS),
    *(f"perplexity lm/model.onnx book.txt {flags}" for flags in _WINDOW_FLAGS),
    *(f"perplexity bos/model.onnx book.txt --context 16 {flags}" for flags in ("", "--bos", "--bos-each-window")),
    *(f"perplexity lm/model.onnx rows.jsonl {flags}" for flags in ("", "--documents", "--documents --bos")),
    "perplexity lm/model.onnx rows.jsonl --prompt question --column answer",
    *(f"perplexity lm/model.onnx {data}" for data in ("stream.npy", "left.npz", "padded.npy", "padded.npy --pad-id 0")),
    "perplexity merged/model.onnx book.txt --context 32",
    "perplexity int8/model.onnx book.txt --context 32 --baseline matmul/model.onnx",
    *(f"compare {_CANDIDATES} {flags}" for flags in ("", "--max-kl 0.001", "--max-accuracy-drop 1%")),
    "compare linear/model.onnx softmax.onnx --data iris.npz --max-loss-increase 0.01",
    "compare linear/model.onnx per_batch.onnx --data iris.npz",
    "compare linear/model.onnx renamed/model.onnx --data iris.npz",
    "compare encoder/model.onnx unmasked/model.onnx --data reviews.csv",
    "compare matmul/model.onnx int8/model.onnx float16/model.onnx --text book.txt --context 32 --max-kl 0.01",
    "compare matmul/model.onnx int8/model.onnx --text rows.jsonl --documents",
    *(f"diff per_batch.onnx {data} --baseline linear/model.onnx" for data in ("iris.npz", "iris.csv --row 7")),
    "diff digits/int4.onnx digits/test.npz --baseline digits/model.onnx --batch-size 16",
    "diff own_loss.onnx iris.npz --baseline linear/model.onnx",
    "diff unmasked/model.onnx reviews.csv --baseline encoder/model.onnx",
    *(
        f"diff int8/model.onnx {data} --baseline matmul/model.onnx"
        for data in ("book.txt --context 32", "rows.jsonl", "stream.npy", "same.npz")
    ),
]


def write_files() -> None:
    """Into the working folder."""
    Path("digits").symlink_to(DIGITS)
    random = np.random.default_rng(0)
    _tables(random)
    _small_classifiers()
    with warnings.catch_warnings(action="ignore"):
        _classical_models()
    _segmentation(random)
    _text_classifiers(random)
    _language_models(random)


def _tables(random: np.random.Generator) -> None:
    labels = {"iris": Y, "from_one": Y + 1, "shuffled": random.permutation(Y), "two": np.minimum(Y, 1)}
    labels |= {"soft": 0.7 * np.eye(3)[Y] + 0.1, "many": (X @ WEIGHTS + random.normal(size=(90, 3)) > 0).astype(int)}
    labels["rare"] = labels["many"] * [1, 1, 0]
    for name, label in labels.items():
        np.savez(f"{name}.npz", X=X, label=label)
    write_lines("iris.csv", classifiers.csv_lines())
    write_lines("iris.tsv", classifiers.csv_lines(separator="\t"))
    write_json_lines("iris.jsonl", X=X, label=Y)
    pq.write_table(pa.table({"X": X.tolist(), "label": Y}), "iris.parquet")


def _small_classifiers() -> None:
    def write(name, nodes, inputs=(), dtype="f4", output=("n", 3), **weights):
        inputs = [tensor("X", dtype, ["n", 4]), *inputs]
        save(build(nodes, inputs, [tensor("out", "f4", output)], {"w": WEIGHTS} | weights), Path(f"{name}.onnx"))

    classifiers.linear("linear/model.onnx", id2label=classifiers.id2label(SPECIES))
    classifiers.linear("renamed/model.onnx", id2label=classifiers.id2label(["oak", "ash", "elm"]))
    classifiers.linear("background.onnx", np.c_[np.zeros(4, "f4"), WEIGHTS])
    logits, head, ones = node("MatMul", "X w", "z"), node("MatMul", "h w", "out"), np.ones(4, "f4")
    write("softmax", [logits, node("Softmax", "z", "out")])
    write("rare", [logits, node("Add", "z bias", "out")], bias=np.float32([0, 0, -99]))
    members = [node("Softmax", "z", "p"), node("Add", "z z", "sharp"), node("Softmax", "sharp", "q")]
    write("ensemble", [logits, *members, node("Mean", "p q", "out")])
    loss = node("SoftmaxCrossEntropyLoss", "z label weight", "out", ignore_index=0)
    write("own_loss", [logits, loss], [tensor("label", "i8", ["n"])], output=[], weight=np.float32([1, 2, 4]))
    write("per_batch", [node("DynamicQuantizeLinear", "X", "q s p"), node("DequantizeLinear", "q s p", "h"), head])
    write("training", [node("BatchNormalization", "X a b b a", "h m v", training_mode=1), head], a=ones, b=0 * ones)
    write("quantised_input", [node("DequantizeLinear", "X s", "h"), head], dtype="i1", s=np.float32(0.04))


def _classical_models() -> None:
    two = np.minimum(Y, 1)
    estimators = {
        "logistic": LogisticRegression().fit(X, Y),
        "tree": DecisionTreeClassifier(max_depth=3, random_state=0).fit(X[:45], Y[:45]),
        "svc": SVC().fit(X, Y),
        "logistic_2": LogisticRegression().fit(X, two),
        "raw_2": LogisticRegression().fit(X, two),
        "svc_2": SVC().fit(X, two),
    }
    for name, estimator in estimators.items():
        options = {"raw_2": {"raw_scores": True}, "tree": {"zipmap": False}}.get(name)
        save(to_onnx(estimator, X[:1].astype("f4"), name, options=options), Path(f"{name}.onnx"))


def _segmentation(random: np.random.Generator) -> None:
    save(identity(["n", 4, 6, 6]), Path("segmenter.onnx"))
    x = random.normal(0, 2, (10, 4, 6, 6)).astype("f4")
    label = (x + random.normal(size=x.shape)).argmax(1)
    np.savez("masks.npz", x=x, label=np.where(random.random(label.shape) < 0.1, 255, label))
    np.savez("large_masks.npz", x=x, label=label.repeat(2, 1).repeat(2, 2))


def _text_classifiers(random: np.random.Generator) -> None:
    for name, options in {"encoder": {}, "unmasked": {"masked": False}, "tagger": {"pooled": False}}.items():
        classifiers.save_word_tokenizer(classifiers.encoder(f"{name}/model.onnx", **options).parent)
    rows = [random.integers(4, len(WORDS), length) for length in random.integers(1, 9, 40)]
    labels = [int(classifiers.encoded([2, *row, 3]).argmax()) for row in rows]
    texts = (" ".join(WORDS[token] for token in row) for row in rows)
    write_lines("reviews.csv", ["text,label", *(f"{text},{label}" for text, label in zip(texts, labels, strict=True))])
    write_json_lines("ids.jsonl", input_ids=[[2, *row.tolist(), 3] for row in rows], label=labels)
    tags = [classifiers.encoded(row, pooled=False).argmax(1) for row in rows]
    write_json_lines("tags.jsonl", input_ids=rows, labels=tags)


def _language_models(random: np.random.Generator) -> None:
    words = decoders.TEXT.split()
    lines = [" ".join(random.choice(words, length)) for length in random.integers(2, 14, 12)]
    Path("book.txt").write_text("\n".join(lines), encoding="utf-8")
    write_lines("rows.jsonl", (json.dumps({"text": line, "question": line, "answer": " right"}) for line in lines))
    for head in HEADS:
        save_tokenizer(save(language_model(head), Path(head, "model.onnx")).parent, decoders.TEXT)
    decoders.saved(Path("lm"))
    decoders.saved(Path("bos"), adds_bos=True)
    decoders.saved(Path("merged"), decoders.merged_decoder())
    ids = random.integers(1, 256, (8, 20))
    np.save("stream.npy", ids.ravel())
    np.savez("same.npz", input_ids=ids, labels=ids)
    np.savez("next.npz", input_ids=ids[:, :-1], labels=ids[:, 1:])
    right = ids * (np.arange(20) < random.integers(4, 14, (8, 1)))
    np.save("padded.npy", right)
    for side, padded in {"right": right, "left": right[:, ::-1]}.items():
        np.savez(f"{side}.npz", input_ids=padded, attention_mask=padded > 0, labels=padded)

"""Folders of images, with the pixels that the preprocessor's settings call for."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import onnxce
from onnxce.data.readers.images import list_images
from tests.classifiers import assert_figures, id2label, write_json_lines, write_lines
from tests.tiny_models import build, node, save, tensor

pytest.importorskip("transformers")

WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (48, 2)).astype("f4")
PIXELS = np.random.default_rng(1).integers(0, 256, (6, 4, 4, 3), "u1")
SETTINGS = {"image_processor_type": "ViTImageProcessor", "size": {"height": 4, "width": 4}}
SETTINGS |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
LABEL = [1, 1, 1, 0, 0, 0]


def model(path, shape):
    nodes = [node("Flatten", "pixels", "flat"), node("MatMul", "flat w", "logits")]
    weights = {"w": WEIGHTS[: np.prod(shape)]}
    return save(
        build(nodes, [tensor("pixels", "f4", ["n", *shape])], [tensor("logits", "f4", ["n", 2])], weights), Path(path)
    )


@pytest.fixture
def prepared(cli):
    """Photos of each usual kind, and their pixels as a viewer shows them, normalised, with channels last."""
    model("onnx/m.onnx", (3, 4, 4))
    Path("preprocessor_config.json").write_text(json.dumps(SETTINGS))
    Path("config.json").write_text(json.dumps({"id2label": id2label(["sea lion, otary", "cat"])}))
    Path("photos/Cat").mkdir(parents=True)
    Path("photos/sea_lion/2019").mkdir(parents=True)
    shown, turned = PIXELS.copy(), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(PIXELS[0]).save("photos/Cat/a.PNG")
    Image.fromarray(PIXELS[1, ..., 0]).save("photos/Cat/b grey.png")
    Image.fromarray(np.rot90(PIXELS[2])).save("photos/Cat/c turned.png", exif=turned)
    Image.fromarray(np.dstack([PIXELS[3], PIXELS[0, ..., 0]])).save("photos/sea_lion/d clear.png")
    Image.fromarray(PIXELS[4, ..., 0].astype("u2") * 257).save("photos/sea_lion/e deep.png")
    Image.fromarray(PIXELS[5]).quantize(16).save("photos/sea_lion/2019/f.gif", transparency=0)
    shown[[1, 4]] = PIXELS[[1, 4], ..., :1]
    return (shown / 255 - SETTINGS["image_mean"]) / SETTINGS["image_std"]


def logits(pixels):
    return pixels.reshape(6, -1) @ WEIGHTS


def test_ordinary_photos_among_stray_files(cli, prepared):
    for stray in ("photos/.DS_Store", "photos/Cat/._a.png", "photos/Cat/Thumbs.db", "photos/means.npy"):
        Path(stray).write_text("stray")
    outcome = cli("eval", "onnx/m.onnx", "photos", "--json", "--save-predictions", "p.parquet")
    assert_figures(outcome.json, logits(prepared.transpose(0, 3, 1, 2)), LABEL)
    assert outcome.err.count("\n") == 1 and "'Cat/Thumbs.db', 2 in all" in outcome.err
    saved, worst = pq.read_table("p.parquet").to_pylist(), outcome.json["worst_rows"][0]
    assert (saved[0]["image"], saved[0]["label"], saved[worst["row"]]["image"]) == ("Cat/a.PNG", "cat", worst["image"])
    assert worst["image"] in cli("eval", "onnx/m.onnx", "photos", "--report", "page.html").out
    assert worst["image"] in Path("page.html").read_text(encoding="utf-8")


def test_channels_go_where_the_model_has_them(cli, prepared):
    assert_figures(cli("eval", model("last.onnx", (4, 4, 3)), "photos", "--json").json, logits(prepared), LABEL)
    Path("grey.json").write_text(json.dumps(SETTINGS | {"do_normalize": False}))
    result = cli("eval", model("grey.onnx", (1, 4, 4)), "photos", "--preprocessor", "grey.json", "--json").json
    grey = [Image.fromarray(each).convert("L") for each in PIXELS]
    grey[1], grey[4] = PIXELS[[1, 4], ..., 0]
    assert_figures(result, np.reshape(grey, (6, -1)) / 255 @ WEIGHTS[:16], LABEL)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("<html>"), ["cannot be read as an image"]),
        (lambda path: path.write_bytes(Path("photos/Cat/a.PNG").read_bytes()[:60]), ["truncated"]),
        (lambda path: path.touch(), ["empty"]),
        (lambda path: Image.new("1", (12_500, 12_500)).save(path), ["limit of 150,000,000 pixels"]),
        (lambda path: Image.new("1", (20_000, 20_000)).save(path), ["limit of 150,000,000 pixels"]),
        (lambda path: Image.new("1", (1, 9000)).save(path), ["200 to 1"]),
    ],
)
def test_a_broken_or_enormous_image_is_named(cli, prepared, make, words):
    make(Path("photos/Cat/odd.png"))
    assert cli("eval", "onnx/m.onnx", "photos").refused("odd.png", *words)


def test_what_is_missing_is_named(cli, prepared):
    Path("photos/sea_lion").rename("photos/walrus")
    assert cli("eval", "onnx/m.onnx", "photos").refused("'walrus'", "--classes")
    Path("preprocessor_config.json").write_text("{")
    assert cli("eval", "onnx/m.onnx", "photos").refused("preprocessor_config.json")
    Path("preprocessor_config.json").unlink()
    assert cli("eval", "onnx/m.onnx", "photos").refused("--preprocessor")


@pytest.mark.slow
def test_workers_and_checkpoints(cli, prepared):
    arguments = ["eval", "onnx/m.onnx", "photos", "--checkpoint", "state", "--json"]
    assert_figures(cli(*arguments, "--workers", 2).json, logits(prepared.transpose(0, 3, 1, 2)), LABEL)
    assert cli(*arguments).json["resumed_rows"] == 6
    Path("photos/Cat/c turned.png").rename("photos/sea_lion/c turned.png")  # The order and the bytes stay.
    assert cli(*arguments).refused("another array names")


def test_a_linked_folder_is_not_left_out_in_silence(cli, prepared):
    Path("photos/Cat/more").symlink_to("..")
    assert "'Cat/more'" in cli("eval", "onnx/m.onnx", "photos").err


def test_an_image_that_changes_stops_the_run_before_it_counts(prepared):
    for number in range(20):
        Path(f"photos/sea_lion/z{number:02}.png").write_bytes(Path("photos/Cat/a.PNG").read_bytes())
    done = []

    def change_one(examples, _):
        done.append(examples)
        Image.fromarray(PIXELS[1]).save("photos/sea_lion/z12.png")

    with pytest.raises(onnxce.InputError, match=r"z12\.png changed during the run"):
        onnxce.evaluate("onnx/m.onnx", "photos", batch_size=1, progress=change_one)
    assert done == [0, 8, 16]


def test_linked_folders_count_and_those_of_tools_do_not(cli, prepared):
    Path("photos/sea_lion/2019").rename("elsewhere")
    Path("photos/sea_lion/2019").symlink_to(Path("elsewhere").absolute())
    for folder in ("photos/Cat/@eaDir", "photos/.ipynb_checkpoints", "photos/__MACOSX/Cat", "photos/__pycache__"):
        Path(folder).mkdir(parents=True)
        Image.fromarray(PIXELS[0]).save(f"{folder}/a.png")
    outcome = cli("eval", "onnx/m.onnx", "photos", "--json")
    assert_figures(outcome.json, logits(prepared.transpose(0, 3, 1, 2)), LABEL)
    assert outcome.err == ""


def test_a_table_of_paths_or_of_the_files_themselves(cli, prepared):
    paths = list_images(Path("photos")).images
    images = [{"bytes": Path("photos", path).read_bytes(), "path": path} for path in paths]
    pq.write_table(pa.table({"file": paths, "image": images, "label": LABEL}), "d.parquet")
    write_lines("photos/d.csv", ["id,file_name,label", *(f"7,{path},{path.split('/')[0]}" for path in paths)])
    write_json_lines("onnx/d.jsonl", file=[f"photos/{path}" for path in paths], label=LABEL)
    for data in ("d.parquet", "photos/d.csv", "onnx/d.jsonl"):
        result = cli(
            "eval", "onnx/m.onnx", data, "--json", "--report", "page.html", "--checkpoint", f"{data}.state"
        ).json
        assert_figures(result, logits(prepared.transpose(0, 3, 1, 2)), LABEL)
        assert result["worst_rows"][0]["image"].endswith(paths[result["worst_rows"][0]["row"]])
        assert Path("page.html").read_text(encoding="utf-8").count("data:image/png") >= 6

    Image.fromarray(PIXELS[1]).save("photos/Cat/a.PNG")
    assert cli("eval", "onnx/m.onnx", "photos/d.csv", "--checkpoint", "photos/d.csv.state").refused("another data")
    Path("photos/Cat/a.PNG").unlink()
    assert cli("eval", "onnx/m.onnx", "photos/d.csv").refused("line 2", "a.PNG", "no such file")
    for broken, words in ({"bytes": b"<html>", "path": None}, "cannot be read as an image"), (None, "not an image"):
        pq.write_table(pa.table({"image": [*images[:5], broken], "label": LABEL}), "d.parquet")
        assert cli("eval", "onnx/m.onnx", "d.parquet").refused("row 5", words)


def test_the_configuration_of_timm(cli, prepared):
    Path("preprocessor_config.json").unlink()
    settings = {"input_size": [3, 4, 4], "crop_pct": 1.0, "mean": SETTINGS["image_mean"], "std": SETTINGS["image_std"]}
    config = {"label_names": ["sea lion", "cat"], "pretrained_cfg": settings}
    Path("config.json").write_text(json.dumps(config))
    assert_figures(cli("eval", "onnx/m.onnx", "photos", "--json").json, logits(prepared.transpose(0, 3, 1, 2)), LABEL)
    Path("config.json").write_text(json.dumps(config | {"pretrained_cfg": settings | {"crop_mode": "border"}}))
    assert cli("eval", "onnx/m.onnx", "photos").refused("crop_mode 'border'")


def test_the_metadata_of_a_folder_has_its_labels(cli, prepared):
    write_json_lines("photos/metadata.jsonl", file_name=list_images(Path("photos")).images, label=LABEL[::-1])
    result = cli("eval", "onnx/m.onnx", "photos", "--json").json
    assert_figures(result, logits(prepared.transpose(0, 3, 1, 2)), LABEL[::-1])


@pytest.mark.slow
def test_workers_read_a_table_of_paths(cli, prepared):
    data = write_json_lines("photos/d.jsonl", file=list_images(Path("photos")).images, label=LABEL)
    result = cli("eval", "onnx/m.onnx", data, "--workers", 1, "--json").json
    assert_figures(result, logits(prepared.transpose(0, 3, 1, 2)), LABEL)

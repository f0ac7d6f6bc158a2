"""Across every command: one message, exit status 2, and no partial file."""

import io
import pickle
import resource

import numpy as np
import onnx
import pytest

from tests.support import DIGITS, limited, run_command
from tests.tiny_models import classifier, language_model, save

MODEL, DATA, CONFIG = DIGITS / "model.onnx", DIGITS / "test.npz", DIGITS / "loss.toml"
USES = {
    "bad.onnx": [
        ["verify", "bad.onnx"],
        ["attach", "bad.onnx", "-o", "out.onnx"],
        ["eval", "bad.onnx", DATA],
        ["eval", MODEL, DATA, "--baseline", "bad.onnx"],
        ["perplexity", "bad.onnx", "ids.npy"],
    ],
    "bad.npz": [["verify", CONFIG, "--data", "bad.npz"], ["eval", MODEL, "bad.npz"]],
    "bad.toml": [
        ["export", "bad.toml", "-o", "out.onnx"],
        ["verify", "bad.toml"],
        ["verify", CONFIG, "--target", "bad.toml"],
    ],
    "bad.parquet": [["eval", MODEL, "bad.parquet"]],
    "bad.safetensors": [["eval", MODEL, "bad.safetensors"]],
    "bad.npy": [["perplexity", "lm.onnx", "bad.npy"]],
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("damage", ["missing", "folder", "empty", "truncated", "pickle", "other kind"])
def test_damaged_files(cli, tmp_path, name, damage):
    save(language_model(), tmp_path / "lm.onnx")
    np.save("ids.npy", np.arange(99))
    whole = {"bad.onnx": MODEL, "bad.toml": CONFIG, "bad.npy": tmp_path / "ids.npy"}.get(name, DATA).read_bytes()
    other = (DATA if name == "bad.onnx" else MODEL).read_bytes()
    contents = {
        "empty": b"",
        "truncated": whole[: len(whole) // 2],
        "pickle": pickle.dumps([1]),
        "other kind": other,
    }
    if damage == "folder":
        (tmp_path / name).mkdir()
    elif damage != "missing":
        (tmp_path / name).write_bytes(contents[damage])
    before = set(tmp_path.iterdir())
    for arguments in USES[name]:
        assert cli(*arguments).refused(name)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("gone.bin", "missing"),
        ("short.bin", "truncated"),
        ("../outside.bin", "leaves"),
        ("link.bin", "leaves"),
        (None, "leaves"),
    ],
)
def test_external_weights(cli, tmp_path, location, words):
    folder = save(classifier(), tmp_path / "model" / "bad.onnx", external=True).parent
    outside = (folder / "weights.bin").rename(tmp_path / "outside.bin")
    (folder / "short.bin").write_bytes(b"1234")
    (folder / "link.bin").symlink_to(outside)
    model = onnx.load(folder / "bad.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location or str(outside)
    (folder / "bad.onnx").write_bytes(model.SerializeToString())
    for arguments in USES["bad.onnx"]:
        assert cli(*(folder / item if item == "bad.onnx" else item for item in arguments)).refused(words)


def test_an_array_that_claims_a_huge_shape(cli, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": (10**15,)})
    (tmp_path / "ids.npy").write_bytes(header.getvalue())
    assert cli("perplexity", save(language_model(), tmp_path / "lm.onnx"), "ids.npy").refused("ids.npy", "truncated")


def test_an_output_that_is_an_input(cli, tmp_path):
    for source in (MODEL, DATA, CONFIG):
        (tmp_path / source.name).write_bytes(source.read_bytes())
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    for arguments in [
        ["export", "loss.toml", "-o", "loss.toml"],
        ["attach", "model.onnx", "-o", "./model.onnx"],
        ["attach", "model.onnx", "-o", "link.onnx"],
        ["verify", "loss.toml", "--report", "loss.toml"],
        ["eval", "model.onnx", "test.npz", "--report", "test.npz"],
        ["eval", "model.onnx", "test.npz", "--checkpoint", "model.onnx"],
    ]:
        assert cli(*arguments).refused("same file")
    assert cli("eval", "model.onnx", "test.npz", "--checkpoint", "a.html", "--report", "a.html").refused(
        "two different outputs"
    )
    assert all((tmp_path / source.name).read_bytes() == source.read_bytes() for source in (MODEL, DATA, CONFIG))


WRITERS = [
    ["export", CONFIG, "-o"],
    ["attach", MODEL, "-o"],
    ["eval", MODEL, DATA, "--save-rows"],
    ["eval", MODEL, DATA, "--checkpoint"],
    ["eval", MODEL, DATA, "--report"],
    ["export", "--shape", "4,300", "-o", "other.onnx", "--test-data"],
]


def output_for(arguments):
    return "out.html" if "--report" in arguments else "out.npy"


@pytest.mark.parametrize("arguments", WRITERS)
def test_an_unwritable_output(cli, tmp_path, arguments):
    assert cli(*arguments, f"no/such/{output_for(arguments)}").refused("cannot write", "no/such")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", WRITERS)
def test_a_full_disk(tmp_path, arguments):
    """The system refuses writes past 1,000 bytes, as it refuses them on a full disk."""
    done = run_command(*arguments, output_for(arguments), cwd=tmp_path, preexec_fn=limited(resource.RLIMIT_FSIZE, 1000))
    assert done.returncode == 2 and done.stderr.splitlines()[-1].startswith("error: cannot write out.")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["export", "--shape", "1000000000,1000000000", "-o", "out.onnx"],
        ["export", "--shape", "batch,1000000000", "--target", "ipu", "-o", "out.onnx"],
        ["export", "--shape", "100000,100000", "--test-data", "board", "-o", "out.onnx"],
        ["verify", "--shape", "1000000,100000"],
        ["eval", MODEL, DATA, "--batch-size", "1000000000"],
    ],
)
def test_absurd_sizes_under_a_cap_on_memory(tmp_path, arguments):
    done = run_command(*arguments, cwd=tmp_path, preexec_fn=limited(resource.RLIMIT_DATA, 2**31))
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and "out of memory" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_configuration_as_people_type_it(cli, tmp_path):
    text = '\ufeffShape = "batch, 10"\r\nDTYPE = "FP16"\r\n\r\n[Loss]\r\nreduction = " Mean "\r\n'
    (tmp_path / "messy.toml").write_bytes(text.encode())
    cli("export", "messy.toml", "-o", "messy.onnx")
    cli("export", CONFIG, "-o", "clean.onnx")
    cli("export", CONFIG, "--dtype", "float32", "--no-keepdims", "-o", "overridden.onnx")
    messy, clean, overridden = (onnx.load(f"{name}.onnx") for name in ("messy", "clean", "overridden"))
    assert messy == clean and overridden.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("shap = [2, 3]", ["'shap'", "shape, dtype"]),
        ("shape = [2, 3]\n[loss]\nsmoothing = 0.1", ["'smoothing'", "label_smoothing"]),
        ('shape = [2, 3]\n[loss]\nreduction = "avg"', ["'avg'", "mean, sum, none"]),
        ('shape = [2, 3]\nreduction = "sum"', ["under [loss]"]),
        ("[loss]\nshape = [2, 3]", ["top of the file"]),
        ("shape = [2, 3]\nShape = [4, 5]", ["twice"]),
        ("shape = [2.5, 3]", ["2.5"]),
        ("shape = [2, 3]\nloss = 3", ["table"]),
        ('dtype = "float16"', ["no shape"]),
    ],
)
def test_a_bad_configuration(cli, tmp_path, text, words):
    (tmp_path / "loss.toml").write_text(text)
    assert cli("export", "loss.toml", "-o", "out.onnx").refused(*words)


def test_flags_are_never_ignored(cli):
    cli("export", "--shape", "4,3", "-o", "loss.onnx")
    assert cli("verify", "loss.onnx", "--lowering", "nll").refused("--lowering")
    assert cli("verify", "loss.onnx", "--label-smoothing", 0.2).status == 1
    assert cli("verify", "loss.onnx", "--provider-option", "fast").refused("KEY=VALUE")
    assert cli("export", CONFIG, "--provider", "qnn", "--target", "cpu", "-o", "out.onnx").refused("give one")
    assert cli("verify", "loss.onnx", "--report", "tokenizer.json").refused(".html")
    assert cli("attach", MODEL, "--config", CONFIG, "-o", "out.onnx").refused("dtype and shape")

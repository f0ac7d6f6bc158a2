"""A folder opened as one model: onnxruntime-genai's, Optimum's encoder and decoder, or one with a single model."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxce.data.collate import DECODER_TOKENS
from onnxce.data.model_folder import GENAI, read_json
from onnxce.errors import InputError, brief
from onnxce.files import reading
from onnxce.graph.host import drop_unused_inputs, take_branch
from onnxce.graph.model_files import ModelLike, read_model, weight_files
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.stages import StageFile, joined
from onnxce.models.cache import CACHE_SWITCH, LAST_SLOT, SLOTS

ENCODED = "encoder_hidden_states"

# For each key of genai's `inputs` and `outputs`, the usual name of that tensor.
_USUAL_NAMES = {
    **{name: name for name in ("input_ids", "attention_mask", "position_ids", "logits")},
    "past_sequence_length": LAST_SLOT,
    "total_sequence_length": SLOTS,
    **{f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")},
    **{f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")},
}
_OF_DECODER = {"input_ids": DECODER_TOKENS, ENCODED: "last_hidden_state", "encoder_attention_mask": "attention_mask"}
_PREFERRED = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")


def open_model(source: ModelLike, with_encoder: bool = False) -> tuple[ir.Model, list[Path]]:
    """With all the files that it is read from. A folder's decoder always comes `with_encoder`, if it needs one."""
    if not isinstance(source, str | os.PathLike):
        return read_model(source), []
    path = Path(source)
    if (path / GENAI).is_file():
        model, files = _of_genai(path / GENAI)
    else:
        files = [_main_file(path) if path.is_dir() else path]
        model = read_model(files[0])
        if (with_encoder or path.is_dir()) and needs_encoder(model):
            files.append(_encoder_beside(files[0]))
            model = _with_encoder(model, read_model(files[1]))
    return model, [*files, *weight_files(model)]


def needs_encoder(model: ir.Model) -> bool:
    return any(value.name == ENCODED for value in model.graph.inputs)


def _main_file(folder: Path) -> Path:
    """A hub repository has its models in onnx/."""
    files = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    mains = [file for file in files if not file.name.startswith(("encoder_model", "decoder_with_past"))] or files
    preferred = [file for name in _PREFERRED for file in mains if file.name == name][:1]
    # Optimum writes its one decoder twice, merged and not.
    chosen = preferred or [file for file in mains if not _has_merged_twin(file)]
    if not chosen:
        raise InputError(f"{folder}: not a regular file, and no {GENAI} or .onnx file is in it; expected an ONNX model")
    if len(chosen) > 1:
        raise InputError(f"{folder} has several models, {brief([file.name for file in chosen])}; name one of the files")
    return chosen[0]


def _has_merged_twin(file: Path) -> bool:
    twin = file.with_name(file.name.replace("decoder_model", "decoder_model_merged"))
    return twin != file and twin.is_file()


def _encoder_beside(decoder: Path) -> Path:
    """Optimum ends the names of the two alike, as in `_quantized`."""
    encoder = decoder.with_name(re.sub(r"^decoder_model(_merged)?", "encoder_model", decoder.name))
    if encoder == decoder or not encoder.is_file():
        wanted = "encoder_model.onnx and decoder_model.onnx, or decoder_model_merged.onnx"
        raise InputError(f"{decoder} takes {ENCODED}, but its encoder is not beside it; give a folder with {wanted}")
    return encoder


def _with_encoder(decoder: ir.Model, encoder: ir.Model) -> ir.Model:
    """One pass over the whole target needs no cache."""
    take_branch(decoder, CACHE_SWITCH, False)
    for value in [value for value in decoder.graph.outputs if str(value.name).startswith("present")]:
        decoder.graph.outputs.remove(value)
    drop_unused_inputs(decoder)
    outputs, encoded = {value.name for value in decoder.graph.outputs}, encoder.graph.outputs[0].name
    first = StageFile("encoder", encoder, gives=lambda name: _OF_DECODER[ENCODED] if name == encoded else name)
    second = StageFile("decoder", decoder, takes=lambda name: _OF_DECODER.get(name, name))
    return joined([first, second], outputs.__contains__)


def _of_genai(config: Path) -> tuple[ir.Model, list[Path]]:
    settings = read_json(config)
    with reading(config, "onnxruntime-genai's settings, with a decoder's filename or pipeline"):
        if settings["model"].get("type") == "genie_model":
            raise InputError(f"{config}: a genie_model gives only its last token's logits, so it cannot score a text")
        decoder = settings["model"]["decoder"]
        if not decoder.get("pipeline"):
            return read_model(path := _file_of(decoder, config)), [path]
        stages = {name: stage for group in decoder["pipeline"] for name, stage in group.items()}
        stages = {name: stage for name, stage in stages.items() if stage.get("run_on_prompt", True)}
        paths = {name: _file_of(stage, config) for name, stage in stages.items()}
        models = {name: read_model(path) for name, path in paths.items()}
        on_device = [name for name in stages if compiled_parts(models[name]) or _names_device(stages[name], decoder)]
        usual, files = _to_usual_names(decoder), []
        for name, stage in stages.items():
            gives = _forwarded(stage.get("output_names_forwarder", {}), usual)
            files.append(StageFile(name, models[name], usual, gives, on_cpu=bool(on_device) and name not in on_device))
        model = joined(files, lambda name: name == "logits" or name.startswith("present."))
        if not any(value.name == "logits" for value in model.graph.outputs):
            raise InputError(f"{config}: none of the stages that run on a prompt, {list(stages)}, gives the logits")
        # The first stages often leave the window open, though the others have fixed it.
        window = decoder.get("sliding_window", {}).get("window_size")
        for value in model.graph.inputs:
            if window and value.name in ("input_ids", "position_ids") and len(value.shape or ()) == 2:
                value.shape = ir.Shape([1, window])
    return model, [config, *paths.values()]


def _file_of(stage: Mapping[str, Any], config: Path) -> Path:
    if (name := Path(stage["filename"])).is_absolute() or ".." in name.parts:
        raise InputError(f"{config}: the filename {str(name)!r} leaves the model's folder")
    return config.parent / name


def _names_device(stage: Mapping[str, Any], decoder: Mapping[str, Any]) -> bool:
    providers = stage.get("session_options", decoder.get("session_options", {})).get("provider_options", ())
    return any(name.lower() != "cpu" for provider in providers for name in provider)


def _to_usual_names(decoder: Mapping[str, Any]) -> Callable[[str], str]:
    stated = {**decoder.get("inputs", {}), **decoder.get("outputs", {})}
    patterns = {re.escape(stated.get(key, usual)).replace("%d", r"(\d+)"): usual for key, usual in _USUAL_NAMES.items()}

    def usual(name: str) -> str:
        for pattern, meant in patterns.items():
            if match := re.fullmatch(pattern, name):
                return meant % tuple(map(int, match.groups()))
        return f"{name}/inner" if name in _USUAL_NAMES.values() else name

    return usual


def _forwarded(names: Mapping[str, str], usual: Callable[[str], str]) -> Callable[[str], str]:
    return lambda name: usual(names.get(name, name))

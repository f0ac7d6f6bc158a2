"""Verify seeded random configurations on a provider, until the time is up or the count is reached.

A configuration depends on the seed, its number and the provider alone, so a failure can be replayed by itself.
Those that the target refuses to export are drawn again, and not counted. The exit status is 1 after any failure.
"""

import argparse
import itertools
import math
import os
import random
import sys
import time
import warnings
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

import onnxce
from onnxce.configuration import Configuration
from onnxce.dtypes import TOLERANCES, largest
from onnxce.probing.device import Child
from onnxce.rounding import cancellation, cancellation_weight
from onnxce.verification.comparison import Check, unit_of

# Few classes, both sides of each block size, a prime, and a vocabulary.
CLASSES = {1: 1, 2: 6, 3: 6, 5: 6, 10: 8, 19: 6, 31: 3, 33: 3, 100: 4, 129: 3, 257: 3, 1002: 1, 1031: 1, 70001: 0.1}
WEIGHTS = ((0.5, 1, 2), (0, 1, 1.5), (1, 1, 37), (1e-3, 0.01, 0.1), (1, 40, 300))
MOST_ELEMENTS = 2**14
# An NPU pads each axis, from the last, to these. Its simulator takes minutes over what that makes of some shapes.
NPU_TILE, MOST_PADDED_ELEMENTS = (32, 8, 8, 1, 1), 2**16

Settings = dict[str, Any]


def draw_shape(draw: random.Random, rank: int, axis: int, target: onnxce.Target) -> list[int]:
    while True:
        shape = [draw.choice([1, 2, 3, 4, 7, 8, 33, 64]) for _ in range(rank)]
        shape[axis] = 1
        classes = draw.choices(list(CLASSES), list(CLASSES.values()))[0]
        while math.prod(shape) > max(MOST_ELEMENTS // classes, 2):
            shape[shape.index(max(shape))] //= 2
        shape[axis] = classes
        padded = math.prod(-(-size // step) * step for size, step in zip(shape[::-1], NPU_TILE, strict=False))
        if not target.row_stacks or rank < 3 or padded <= MOST_PADDED_ELEMENTS:
            return shape


def draw_weight(draw: random.Random, classes: int) -> list[float] | str | None:
    return draw.choice([None, None, "input", draw.choices(draw.choice(WEIGHTS), k=classes)])


def draw_export(draw: random.Random, target: onnxce.Target) -> tuple[onnx.ModelProto, Settings]:
    is_binary, is_soft = draw.random() < 0.25, draw.random() < 0.25
    rank = draw.choice([1] * is_binary + [2, 2, 2, 3, 3, 4, 5])
    axis, kind = draw.randrange(-rank, rank), draw.choice(["logits"] * 4 + ["probs"] + ["log_probs"] * (not is_binary))
    shape = draw_shape(draw, rank, axis, target)
    loss = onnxce.Loss(
        kind,
        axis,
        soft_label=is_soft,
        weight=draw_weight(draw, shape[axis]),
        ignore_index=-100 if is_soft else draw.choice([-100, -100, -1, 0, 255]),
        label_smoothing=draw.choice([0, 0, 0, 0.1, 0.1, 1]),
        reduction=draw.choice(["mean", "mean", "sum", "none"]),
        temperature=draw.choice([1, 1, 1, 0.5, 4]) if kind == "logits" else 1,
    )
    if is_binary:
        loss = replace(loss, binary=True, pos_weight=draw_weight(draw, shape[axis]))
    else:
        loss = replace(loss, keepdims=draw.random() < 0.2, convention=draw.choice(["paddle", "torch"]))
    outputs = draw.choice([["loss"], ["loss", "grad"], draw.sample(loss.outputs, 2), list(loss.outputs)])
    settings = {"dtype": draw_dtype(draw, target), "outputs": outputs}
    if "grad" in outputs:  # Enough to keep a mean's small values in float16, as `export` would advise.
        values = math.prod(shape) if loss.reduction == "mean" else shape[axis]
        settings["grad_scale"] = draw.choice([1, 1, 16]) * 2 ** max(values.bit_length() - 8, 0)
    if not is_soft:
        settings["label_dtype"] = draw.choice([each for each in target.types if each.startswith("int")])
    lowering = draw.choice([each for each in ("auto", "auto", "sce", "nll") if each not in target.wrong_lowerings])
    opset = draw.choice([None, draw.randint(target.opsets[0], min(target.opsets[1], 23))])
    model = onnxce.export(
        loss, declared(draw, shape, target), target=target, lowering=lowering, opset=opset, **settings
    )
    return model, asdict(loss) | settings | {"shape": shape}


def draw_lowered(draw: random.Random, target: onnxce.Target) -> tuple[onnx.ModelProto, Settings]:
    """A graph as another exporter writes it, after `lower`."""
    shape, dtype = (
        draw_shape(draw, draw.choice([2, 2, 3, 4]), 1, target),
        draw_dtype(draw, target, ("float16", "float32")),
    )
    before = draw.choice([None, None, [], ["LogSoftmax"], ["LogSoftmax"], ["Softmax", "Log"]])
    options = {"ignore_index": draw.choice([-100, 0, 255]), "reduction": draw.choice(["mean", "mean", "sum", "none"])}
    weight = draw.choice([None, "input"])
    loss = onnxce.Loss("log_probs" if before == [] else "logits", 1, weight=weight, convention="torch", **options)
    names = ["input", *(before or ())]
    nodes = [
        helper.make_node(name, [source], [name], **({} if name == "Log" else {"axis": 1}))
        for source, name in itertools.pairwise(names)
    ]
    operator = "SoftmaxCrossEntropyLoss" if before is None else "NegativeLogLikelihoodLoss"
    nodes.append(helper.make_node(operator, [names[-1], "label", *loss.weight_inputs], ["loss"], **options))
    sizes = declared(draw, shape, target)
    positions = [sizes[0], *sizes[2:]]
    ports = {"input": sizes, "label": positions, "weight": sizes[1:2], "loss": positions * (loss.reduction == "none")}

    def port(name: str) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(np.dtype("int64" if name == "label" else dtype))
        return helper.make_tensor_value_info(name, element, ports[name])

    graph = helper.make_graph(nodes, "theirs", list(map(port, ["input", "label", *loss.weight_inputs])), [port("loss")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", draw.choice([13, 17, 20]))], ir_version=9)
    return onnxce.lower(model, target=target), asdict(loss) | {"shape": shape, "dtype": dtype}


def draw_dtype(draw: random.Random, target: onnxce.Target, among: tuple[str, ...] | None = None) -> str:
    return draw.choice([each for each in among or target.types if "float" in each] + ["float32"])


def declared(draw: random.Random, shape: list[int], target: onnxce.Target) -> list[int | str]:
    return [size if target.static_shapes or draw.random() < 0.7 else f"d{axis}" for axis, size in enumerate(shape)]


def draw_target(draw: random.Random, provider: onnxce.Provider) -> onnxce.Target:
    """Small tiles let small inputs take the paths that large ones do."""
    if not provider.is_cpu:
        return provider.target if draw.random() < 0.85 else onnxce.load_target("portable")
    target = onnxce.load_target(draw.choice(["cpu"] * 5 + ["onnx"] * 2 + ["cuda", "openvino", "ipu", "portable"]))
    return target.model_copy(update={"tile_bytes": draw.choice([64, 1024, 2**21])}) if target.tile_bytes else target


def overflows_visibly(check: Check, precision: str) -> bool:
    """`verify` fails a result that the type cannot hold, but an infinity in its place is no plausible number."""
    if check.got is None or check.want is None:
        return False
    return abs(check.want) > largest(precision) * 0.99 and check.got * np.sign(check.want) >= largest(precision)


def is_as_warned(check: Check, config: Configuration, precision: str) -> bool:
    """`export` warns that heavy weights multiply the rounding of some gradients. They must do no more than that."""
    most = TOLERANCES[precision].atol * unit_of(config, "grad") * cancellation_weight(config)
    return check.output == "grad" and check.error is not None and check.error <= most


def verify_one(provider: str, seed: int, number: int) -> tuple[str, str, list[str]]:
    """The kind of configuration, its description, and its failures."""
    chosen, draw = onnxce.Provider(provider, threads=1), random.Random(f"{seed} {number}")
    make = draw_lowered if draw.random() < 0.15 else draw_export
    with warnings.catch_warnings(action="ignore"):
        while True:
            target = draw_target(draw, chosen)
            try:
                model, settings = make(draw, target)
                break
            except onnxce.UnsupportedError:
                continue
        kind = "lowered" if make is draw_lowered else "binary" if settings["binary"] else "categorical"
        changed = {key: value for key, value in settings.items() if value != getattr(onnxce.Loss, key, None)}
        described = f"{kind}, for {target.name}: " + ", ".join(f"{key}={value!s:.80}" for key, value in changed.items())
        try:
            report = onnxce.verify(model, chosen, config=settings, seed=number)
        except onnxce.ProviderError as error:
            return kind, described, [str(error)]
    failures = [check for check in report.failures if not overflows_visibly(check, report.precision)]
    config = Configuration.from_settings(settings | {"target": target})
    if any(cancellation(config)) and failures:
        kind, failures = "as warned", [check for check in failures if not is_as_warned(check, config, report.precision)]
    return kind, described, [f"{c.family}, {c.output}: got {c.got}, want {c.want} {c.note}" for c in failures]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument("--provider", default="cpu")
    parser.add_argument("--minutes", type=float, help="stop after this long (default: 5, unless --count is given)")
    parser.add_argument("--count", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first configuration")
    asked = parser.parse_args(arguments)
    from tools.soak import verify_one  # By a name that the child can import.

    onnxce.Session(onnxce.export(onnxce.Loss(), (2, 3), target=onnxce.Provider(asked.provider).target), asked.provider)
    minutes = asked.minutes or (5 if asked.count is None else math.inf)
    started, child, kinds, failed = time.monotonic(), Child(seconds=600), Counter[str](), 0
    for number in itertools.islice(itertools.count(asked.first), asked.count):
        if time.monotonic() - started > 60 * minutes:
            break
        try:
            kind, described, failures = child.call(verify_one, asked.provider, asked.seed, number)
        except onnxce.OnnxceError as error:
            kind, described, failures = "unfinished", "not finished", [str(error)]
        kinds[kind] += 1
        if failures:
            failed += 1
            replay = f'make soak ARGS="--provider {asked.provider} --seed {asked.seed} --first {number} --count 1"'
            replay += " ON_LAVAPIPE=1" * (
                "lvp_icd" in os.environ.get("VK_ICD_FILENAMES", "") and asked.provider == "webgpu"
            )
            print(f"FAIL {number}, {described}", *failures, f"replay: {replay}", sep="\n  ", flush=True)
    child.close()
    counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items()))
    seconds = time.monotonic() - started
    print(f"{kinds.total():,} configurations on {asked.provider} in {seconds:.0f} s ({counts}): {failed:,} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Tiny float models with the weak spots of real ones, their data, and ONNX Runtime's quantised copies of them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from tests.support import log_softmax
from tests.tiny_models import build, node, tensor

LENGTH, WIDTH, WORDS = 8, 32, 50


def normal(random, *shape, scale=1.0):
    return (random.normal(size=shape) * scale).astype("f4")


def attention(mask=-3.4e38, form="where", outlier=0.0, opset=17):
    """One layer of a transformer. An `outlier` is added to one channel of its residual stream, and never read."""
    random = np.random.default_rng(0)
    weights = {name: normal(random, WIDTH, WIDTH, scale=0.2) for name in ("wq", "wk", "wv", "w1")}
    weights |= {"table": normal(random, WORDS, WIDTH), "head": normal(random, WIDTH, 4, scale=0.4)}
    weights |= {"loud": np.eye(WIDTH, dtype="f4")[0] * np.float32(outlier), "b1": normal(random, WIDTH, scale=0.3)}
    weights["w1"][0] = 0
    weights |= {"zero": np.float32(0), "one": np.float32(1), "least": np.float32(mask), "second": [1], "first": 0}
    nodes = [node("Gather", "table input_ids", "embedded"), node("Unsqueeze", "attention_mask second", "seen")]
    nodes += [node("MatMul", f"embedded w{name}", name) for name in "qkv"]
    nodes += [node("Transpose", "k", "keys", perm=[0, 2, 1]), node("MatMul", "q keys", "scores")]
    nodes += {
        "where": [node("Cast", "seen", "kept", to=9), node("Where", "kept zero least", "mask")],
        "product": [
            node("Cast", "seen", "ones", to=1),
            node("Sub", "one ones", "hid"),
            node("Mul", "hid least", "mask"),
        ],
        "fill": [node("Cast", "seen", "kept", to=9), node("Where", "kept scores least", "masked")],
    }[form]
    nodes += [node("Add", "scores mask", "masked")] * (form != "fill")
    nodes += [node("Softmax", "masked", "attention"), node("MatMul", "attention v", "mixed")]
    nodes += [node("Add", "mixed loud", "stream"), node("Gather", "stream first", "pooled", axis=1)]
    nodes += [
        node("Gemm", "pooled w1 b1", "raw"),
        node("Relu", "raw", "hidden"),
        node("MatMul", "hidden head", "logits"),
    ]
    inputs = [tensor(name, "i8", ["n", LENGTH]) for name in ("input_ids", "attention_mask")]
    used = {name for each in nodes for name in each.input}
    return build(
        nodes, inputs, [tensor("logits", "f4", ["n", 4])], {k: v for k, v in weights.items() if k in used}, opset
    )


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    mask = (np.arange(LENGTH) < random.integers(4, LENGTH + 1, (count, 1))).astype("i8")
    return {"input_ids": random.integers(1, WORDS, (count, LENGTH)) * mask, "attention_mask": mask}


def layers(clip=None, loud_column=1.0, last="logits", head_scale=0.4):
    """Three matrices. A `loud_column` of the second, which nothing reads, spoils a scale that all of it shares."""
    random = np.random.default_rng(0)
    weights = {"w0": normal(random, WIDTH, WIDTH, scale=0.3), "w1": normal(random, WIDTH, WIDTH, scale=0.3)}
    weights |= {"b1": normal(random, WIDTH), "head": normal(random, WIDTH, 8, scale=head_scale)}
    weights["w1"][:, 0] *= loud_column
    weights["head"][0] = 0
    nodes = [
        node("MatMul", "x w0", "sum0"),
        node("Clip", "sum0 low high", "h0") if clip else node("Relu", "sum0", "h0"),
    ]
    nodes += [node("Gemm", "h0 w1 b1", "sum1"), node("Tanh", "sum1", "h1"), node("MatMul", "h1 head", "logits")]
    nodes += [node("Softmax", "logits", last)] * (last != "logits")
    weights |= {"low": np.float32(0), "high": np.float32(clip)} if clip else {}
    return build(nodes, [tensor("x", "f4", ["n", WIDTH])], [tensor(last, "f4", ["n", 8])], weights)


def features(count, seed=0):
    return {"x": normal(np.random.default_rng(seed), count, WIDTH)}


def copy_of(model):
    return onnx.load_model_from_string(model.SerializeToString())


def static(model, calibration, path="quantised.onnx", **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([calibration])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(copy_of(model), path, Reader(), **options)
    return Path(path)


def dynamic(model, path="quantised.onnx", **options):
    # Unsigned weights, since a CPU without VNNI saturates the others.
    quantization.quantize_dynamic(copy_of(model), path, **{"weight_type": quantization.QuantType.QUInt8} | options)
    return Path(path)


def four_bits(model, path="quantised.onnx", **options):
    quantiser = MatMulNBitsQuantizer(copy_of(model), **{"block_size": 32} | options)
    quantiser.process()
    onnx.save(quantiser.model.model, path)
    return Path(path)


def outputs_of(model, data, alone=False):
    """In plain ONNX Runtime."""
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    count = len(next(iter(data.values())))
    rows = [slice(at, at + 1) for at in range(count)] if alone else [slice(None)]
    return np.concatenate([session.run(None, {name: each[at] for name, each in data.items()})[0] for at in rows])


def kl_between(baseline, model, data, alone=False):
    log_p, log_q = (log_softmax(outputs_of(each, data, alone).astype(float)) for each in (baseline, model))
    return (np.exp(log_p) * (log_p - log_q)).sum(-1).mean()

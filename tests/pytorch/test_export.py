"""`onnxce.torch.export`, and `lower` on what PyTorch's own exporters write, against PyTorch itself."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnxce
from tests.pytorch.modules import CRITERIA, Calling, classifier, gpt2, halved, run
from tests.support import assert_close

REPLACED = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "LogSoftmax", "ReduceLogSumExp", "MarkedLoss"}


def assert_lowered(model):
    onnx.checker.check_model(model, full_check=True)
    assert not REPLACED & {node.op_type for node in model.graph.node}
    assert [each.domain for each in model.opset_import] == [""]


def every_option(x, label, soft, weight, wide):
    flat, first = x[:, :, 0], label[:, 0]
    return (
        functional.cross_entropy(x, label, weight, ignore_index=2, label_smoothing=0.1),
        functional.cross_entropy(x, label, reduction="none"),
        functional.cross_entropy(x, soft, weight, label_smoothing=0.3),
        functional.cross_entropy(flat, soft[:, :, 0], reduction="sum"),
        functional.cross_entropy(flat[0], first[0], reduction="none"),
        functional.nll_loss(x, label, weight, reduction="sum"),
        functional.nll_loss(functional.log_softmax(flat, 1), first, ignore_index=1),
        functional.nll_loss(functional.log_softmax(x, 2), label),
        functional.binary_cross_entropy(soft, x.sigmoid(), wide),
        functional.binary_cross_entropy(x.sigmoid(), soft, reduction="none"),
        functional.binary_cross_entropy_with_logits(x, soft, weight[:, None], pos_weight=wide, reduction="sum"),
        functional.binary_cross_entropy_with_logits(x[0, 0, 0], soft[0, 0, 0]),
        functional.kl_div(x.log_softmax(1), soft, reduction="sum") + x.logsumexp((1, 2)).sum(),
    )


@pytest.mark.parametrize("target", ["onnx", "portable"])
def test_every_option_is_kept(target):
    torch.manual_seed(1)
    inputs = torch.randn(4, 5, 3), torch.randint(5, (4, 3)), torch.rand(4, 5, 3), torch.rand(5), torch.rand(3)
    model = onnxce.torch.export(Calling(every_option).eval(), inputs, target=target)
    assert_lowered(model)
    for got, want in zip(run(model, inputs), every_option(*inputs), strict=True):
        assert_close(got, want.numpy())


@pytest.mark.parametrize("name", CRITERIA)
def test_a_classifier_in_float16_with_int32_labels(name, tmp_path):
    module, inputs, want = halved(*classifier(name))
    model = onnxce.torch.export(module, inputs, tmp_path / "model.onnx", "portable", output_names=["loss"])
    assert model == onnx.load(tmp_path / "model.onnx")
    types = {name: spec.dtype.name for name, spec in onnxce.Session(model).inputs.items()}
    assert types == {"x": "float16", "label": "float16" if name in ("soft", "binary") else "int32"}
    assert_close(run(model, inputs)[0], want, "float16")


def test_dynamic_shapes_and_external_weights(tmp_path):
    module, inputs = classifier("smoothing")
    options = {"dynamic_shapes": [{0: "batch"}] * 2, "external_data": True, "label_dtype": "int32"}
    onnxce.torch.export(module, inputs, tmp_path / "model.onnx", "cpu", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    fewer = [each[:5] for each in inputs]
    assert_close(run(tmp_path / "model.onnx", fewer)[0], module(*fewer).item())


@pytest.mark.parametrize("option", [{"dynamo": False}, {"verify": True}, {"f": "x.onnx"}, {"external_data": True}])
def test_options_that_cannot_be_honoured_are_refused(option):
    with pytest.raises(onnxce.InputError, match=next(iter(option))):
        onnxce.torch.export(*classifier("nll"), **option)


EXPORTS = [(name, True) for name in CRITERIA] + [(name, False) for name in ("cross_entropy", "nll", "binary")]


@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_lowering_what_pytorchs_exporters_write(name, dynamo, tmp_path, recwarn):
    module, inputs = classifier(name)
    torch.onnx.export(module, inputs, tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    model = onnxce.lower(tmp_path / "model.onnx", target="portable")
    assert_lowered(model)
    assert_close(run(model, inputs)[0], module(*inputs).item())
    assert any("label_smoothing of 0.2" in str(each.message) for each in recwarn) == (name == "smoothing")


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2") / "model.onnx"
    return path, *gpt2(path, dynamic=True)


@pytest.mark.parametrize("target", ["cpu", "webgpu", "qnn"])
def test_a_hugging_face_model_called_with_labels(language_model, target):
    path, module, inputs = language_model
    model = onnxce.lower(path, target=target, dims={"batch": 2, "length": 10} if target == "qnn" else None)
    assert_lowered(model)
    types = {name: spec.dtype.name for name, spec in onnxce.Session(model).inputs.items()}
    assert types == {"input_ids": "int64", "labels": "int64" if target == "cpu" else "int32"}
    assert_close(run(model, inputs)[0], module(*inputs)[0].item())


@pytest.mark.parametrize("is_lowered", [False, True])
def test_such_a_model_can_be_scored_and_given_another_loss(language_model, is_lowered):
    path, module, (ids, labels) = language_model
    model = onnxce.lower(path) if is_lowered else path
    want = module(ids, labels)[0].item()
    assert_close(onnxce.evaluate(model, {"input_ids": ids.numpy(), "labels": labels.numpy()}, shift=True).loss, want)
    assert_close(onnxce.perplexity(model, ids.numpy()).loss, module(ids, ids)[0].item())
    attached = onnxce.attach(model, shift=True, loss_only=True)
    assert [value.name for value in attached.graph.input] == ["input_ids", "label"]
    assert_close(run(attached, (ids, labels))[0], want)
    with pytest.raises(onnxce.InputError, match="use --shift"):
        onnxce.evaluate(model, (np.asarray(ids), np.asarray(labels)))
    for source in (model, onnxce.attach(model, shift=True, loss_only=True, fuse=False)):
        with pytest.raises(onnxce.InputError, match="use --shift"):
            onnxce.attach(source)


@pytest.mark.parametrize("optimize", [False, True])
def test_with_and_without_pytorchs_optimiser(optimize):
    module, inputs = classifier("smoothing")
    assert_close(run(onnxce.torch.export(module, inputs, optimize=optimize), inputs)[0], module(*inputs).item())


def test_a_small_addend_is_not_optimised_away():
    module = Calling(lambda x, label: functional.nll_loss((x.softmax(1) + 1e-8).log(), label)).eval()
    inputs = torch.tensor([[0.0, 40.0]]), torch.tensor([0])
    assert_close(run(onnxce.torch.export(module, inputs), inputs)[0], module(*inputs).item())


def test_a_bare_criterion_at_another_opset_with_its_sizes_fixed():
    module, inputs = torch.nn.CrossEntropyLoss().eval(), (torch.randn(4, 5), torch.tensor([0, 4, 2, 1]))
    options = {"opset_version": 21, "dynamic_shapes": [{0: "batch"}] * 2, "dims": {"batch": 4}}
    model = onnxce.torch.export(module, inputs, target="qnn", **options)
    assert model.opset_import[0].version == 21
    assert_close(run(model, inputs)[0], module(*inputs).item())


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_logits_of_a_binary_loss_that_the_exporter_spelt_out_are_found(dynamo, tmp_path):
    module, inputs = classifier("binary")
    torch.onnx.export(module, inputs, tmp_path / "model.onnx", input_names=["x", "y"], dynamo=dynamo, verbose=False)
    loss = onnxce.Loss.from_module(module.criterion)
    result = onnxce.evaluate(tmp_path / "model.onnx", (inputs[0].requires_grad_(), inputs[1]), loss)
    assert_close(result.loss, module(*inputs).item())


def test_logits_flattened_by_their_own_last_size(tmp_path):
    class Flattening(torch.nn.Embedding):
        def forward(self, ids, labels):
            logits = super().forward(ids)
            return functional.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))

    module, inputs = Flattening(7, 7), (torch.randint(7, (3, 6)), torch.randint(7, (3, 6)))
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "labels")}
    torch.onnx.export(module, inputs, tmp_path / "model.onnx", input_names=list(axes), dynamic_axes=axes, dynamo=False)
    assert_close(run(onnxce.lower(tmp_path / "model.onnx", target="webgpu"), inputs)[0], module(*inputs).item())
    assert_close(onnxce.evaluate(tmp_path / "model.onnx", inputs).loss, module(*inputs).item())


class TwoLosses(torch.nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine = combine

    def forward(self, z, label):
        smoothed = torch.nn.functional.cross_entropy(z, label, label_smoothing=0.1)  # A secret.
        return self.combine(smoothed, torch.nn.functional.cross_entropy(z, label))


@pytest.mark.parametrize(
    ("combine", "is_merged"),
    [(lambda a, b: (a, b), True), (lambda a, b: (a + 2 * b,), True), (lambda a, _: (a, 2 * a), False)],
    ids=["returned", "added", "one loss used twice"],
)
def test_losses_that_the_exporter_merged_are_not_spoilt(combine, is_merged):
    module, example = TwoLosses(combine).eval(), (3 * torch.randn(6, 5), torch.arange(6) % 5)
    theirs, want = (
        torch.onnx.export(module, example, verbose=False).model_proto,
        [each.item() for each in module(*example)],
    )
    if is_merged:
        with pytest.raises(onnxce.InputError, match=r"merged.*onnxce\.torch\.export"):
            onnxce.lower(theirs)
    model = onnxce.torch.export(module, example) if is_merged else onnxce.lower(theirs)
    assert_close(run(model, example), want)
    assert b"A secret" in theirs.SerializeToString()
    assert not any(text.encode() in model.SerializeToString() for text in ("A secret", __file__))


@pytest.mark.parametrize("opset", [13, 99])
def test_an_opset_that_pytorch_cannot_write_is_refused(opset):
    module, inputs = torch.nn.CrossEntropyLoss().eval(), (torch.randn(4, 5), torch.tensor([0, 4, 2, 1]))
    with pytest.raises(onnxce.InputError, match=f"in opset {opset}; it gave opset"):
        onnxce.torch.export(module, inputs, opset_version=opset)


def test_smoothing_that_an_exporter_keeps_is_not_applied_twice(tmp_path):
    from onnxscript import opset18 as op

    def keeping(self, target, weight=None, reduction: int = 1, ignore_index: int = -100, label_smoothing: float = 0.0):
        loss, log_prob = op.SoftmaxCrossEntropyLoss(self, target, ignore_index=ignore_index)
        return op.Sub(op.Mul(loss, 1 - label_smoothing), op.Mul(op.ReduceMean(log_prob, keepdims=0), label_smoothing))

    module, inputs = (
        torch.nn.CrossEntropyLoss(label_smoothing=0.25).eval(),
        (torch.randn(4, 5), torch.tensor([0, 4, 2, 1])),
    )
    table = {torch.ops.aten.cross_entropy_loss.default: keeping}
    torch.onnx.export(module, inputs, tmp_path / "m.onnx", custom_translation_table=table, verbose=False)
    for model in onnxce.lower(tmp_path / "m.onnx"), onnxce.torch.export(module, inputs, custom_translation_table=table):
        assert_close(run(model, inputs)[0], module(*inputs).item())

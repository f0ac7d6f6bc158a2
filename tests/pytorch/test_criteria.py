"""`Loss.from_module` and `onnxce.functional` against PyTorch itself: values and gradients."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxce
from onnxce import Loss, functional
from tests.support import assert_close

SHAPE = (4, 5, 3, 5)  # NCHW with C = W.
WEIGHT = torch.tensor([0.5, 1, 2, 0, 4], dtype=torch.float64)
CRITERIA = {
    "plain": (nn.CrossEntropyLoss, {}),
    "every option": (nn.CrossEntropyLoss, {"weight": WEIGHT, "ignore_index": 2, "label_smoothing": 0.2}),
    "soft": (nn.CrossEntropyLoss, {"weight": WEIGHT, "label_smoothing": 0.1}),
    "nll": (nn.NLLLoss, {"weight": WEIGHT, "ignore_index": 0}),
    "binary": (nn.BCEWithLogitsLoss, {"weight": WEIGHT[:, None, None], "pos_weight": WEIGHT[:, None, None] + 1}),
    "one pos_weight": (nn.BCEWithLogitsLoss, {"weight": WEIGHT, "pos_weight": torch.tensor([3.0])}),
    "probabilities": (nn.BCELoss, {"weight": WEIGHT}),
}


@pytest.mark.parametrize("target", ["onnx", "portable"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", CRITERIA)
def test_values_and_gradients(name, reduction, target):
    torch.manual_seed(0)
    kind, options = CRITERIA[name]
    criterion = kind(**options, reduction=reduction)
    changes = {"soft_label": True, "temperature": 2.0} if name == "soft" else {}
    loss = Loss.from_module(criterion, **changes)
    scores = (torch.rand(SHAPE) * 0.9 + 0.05 if kind is nn.BCELoss else torch.randn(SHAPE) * 3).double()
    label = torch.rand(SHAPE).double() if loss.soft_label else torch.randint(5, (4, 3, 5))
    want = criterion(scores.requires_grad_() / loss.temperature, label)
    (8 * want.sum()).backward()

    model = onnxce.export(loss, SHAPE, torch.float32, target=target, outputs=["loss", "grad"], grad_scale=8)
    session = onnxce.Session(model)
    got = session.run(input=scores.float(), label=label.numpy().astype(session.inputs["label"].dtype))
    assert_close(got["loss"], want.detach().numpy())
    assert_close(got["grad"], scores.grad.numpy())
    reference = onnxce.reference(loss, scores, label)
    assert_close(reference["loss"], want.detach().numpy(), "float64")
    assert_close(reference["grad"] * 8, scores.grad.numpy(), "float64")


def test_a_criterion_that_may_be_another_loss_is_refused():
    class Focal(nn.CrossEntropyLoss):
        def forward(self, logits, label):
            return super().forward(logits, label) ** 2

    with pytest.raises(onnxce.UnsupportedError, match="forward of its own"):
        Loss.from_module(Focal())
    with pytest.raises(onnxce.InputError, match="MSELoss"):
        Loss.from_module(nn.MSELoss())
    with pytest.raises(onnxce.UnsupportedError, match="along one axis"):
        Loss.from_module(nn.BCEWithLogitsLoss(torch.ones(4, 5)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_functional_takes_tensors_as_a_training_loop_has_them(dtype):
    torch.manual_seed(0)
    scores, label = torch.randn(SHAPE).to(getattr(torch, dtype)).requires_grad_(), torch.randint(5, (4, 3, 5))
    soft, weight = torch.rand(SHAPE).to(scores.dtype), WEIGHT.to(scores.dtype)
    exact, theirs = scores.detach().double(), nn.functional
    got = functional.cross_entropy(scores, label, weight, axis=1, label_smoothing=0.2, convention="torch")
    assert_close(got, theirs.cross_entropy(exact, label, WEIGHT, label_smoothing=0.2).item(), dtype)
    got = functional.binary_cross_entropy_with_logits(scores, soft, weight[:, None, None], "none", weight)
    want = theirs.binary_cross_entropy_with_logits(
        exact, soft.double(), WEIGHT[:, None, None], reduction="none", pos_weight=WEIGHT
    )
    assert_close(got, want.numpy(), dtype)
    probs = scores.sigmoid()
    got = functional.binary_cross_entropy(probs, soft, weight, "sum")
    assert_close(got, theirs.binary_cross_entropy(probs.double(), soft.double(), WEIGHT, reduction="sum").item(), dtype)


def test_functional_refuses_where_the_labels_fit_pytorchs_axis_too():
    scores, label = torch.randn(2, 3, 3, 3), torch.randint(3, (2, 3, 3))
    with pytest.raises(onnxce.InputError, match="axis=1"):
        functional.cross_entropy(scores, label)
    assert_close(functional.cross_entropy(scores, label, axis=1), nn.functional.cross_entropy(scores, label).item())
    got = functional.cross_entropy(scores, label, axis=-1)
    assert_close(got, nn.functional.cross_entropy(scores.movedim(-1, 1), label).item())
    ours = functional.CrossEntropyLoss(np.ones(3), axis=1, convention="torch")
    assert Loss.from_module(ours) == Loss.from_module(nn.CrossEntropyLoss(torch.ones(3)))
    assert Loss.from_module(functional.CrossEntropyLoss()) == Loss()

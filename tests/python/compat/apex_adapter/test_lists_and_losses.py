import math

import pytest
import torch

from nn.norm_reference import BF16, F16, F32, assert_same_bits, error
from pumice.compat._apex import amp_C
from pumice.compat._apex.contrib.clip_grad import clip_grad_norm_
from pumice.compat._apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from pumice.compat._apex.multi_tensor_apply import multi_tensor_applier

DTYPES = [F32, BF16, F16]


def tensors(dtype, device="cpu", size=1.0):
    torch.manual_seed(0)
    shapes = [(33, 17), (), (0,), (257,)]
    return [(torch.randn(shape) * size).to(device, dtype) for shape in shapes]


def apply(op, lists, *options):
    flag = torch.zeros(1, dtype=torch.int32, device=lists[0][0].device)
    return multi_tensor_applier(op, flag, lists, *options), flag.item()


@pytest.mark.parametrize("dtype", DTYPES)
def test_l2norm_gives_the_joint_norm_and_each_tensors(dtype, device):
    values = [each.requires_grad_() for each in tensors(dtype, device)]
    expected = torch.stack([each.detach().double().norm() for each in values]).float()
    (total, norms), flag = apply(amp_C.multi_tensor_l2norm, [values], True)
    torch.testing.assert_close((total, norms), (expected.norm()[None], expected))
    (again, nothing), _ = apply(amp_C.multi_tensor_l2norm, [values], False)
    assert (again.item(), nothing.shape, flag) == (total.item(), (0,), 0)


@pytest.mark.parametrize("scale", [1.0, 0.3])
@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize("source", DTYPES)
def test_scale_rounds_once(source, target, scale, device):
    sources = tensors(source, device)
    targets = [torch.empty(each.numel(), dtype=target, device=device) for each in sources]
    assert apply(amp_C.multi_tensor_scale, [sources, targets], scale) == (None, 0)
    assert_same_bits(targets, [(each.float() * scale).to(target).flatten() for each in sources])
    assert_same_bits(sources, tensors(source, device))


def test_scale_works_in_place_and_takes_a_tensor(device):
    values = tensors(F32, device, 1e30)
    _, flag = apply(amp_C.multi_tensor_scale, [values, values], torch.tensor([0.25]))
    assert_same_bits(values, [each / 4 for each in tensors(F32, device, 1e30)])
    assert flag == 0


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_the_flag_tells_of_a_value_that_is_not_finite(bad, device):
    values = tensors(F16, device)
    values[3][256] = bad
    (total, _), flag = apply(amp_C.multi_tensor_l2norm, [values])
    assert (flag, total.isfinite().item()) == (1, False)
    assert apply(amp_C.multi_tensor_scale, [values, values], 2.0)[1] == 1
    assert torch.equal(values[0], tensors(F16, device)[0] * 2)


@pytest.mark.parametrize(
    ("last", "message"),
    [([], "equally long"), ([torch.ones(3)], "2 elements"), ([torch.ones(2).double()], "float64")],
)
def test_bad_lists_change_nothing(last, message):
    first = torch.ones(2)
    with pytest.raises(ValueError, match=message):
        apply(amp_C.multi_tensor_scale, [[first, torch.ones(2)], [first, *last]], 2.0)
    assert first.tolist() == [1, 1]


@pytest.mark.parametrize(("norm_type", "dtype"), [(2, F32), (2, torch.float64), ("inf", F32)])
def test_clipping_is_torchs(norm_type, dtype):
    results = []
    for clip in clip_grad_norm_, torch.nn.utils.clip_grad_norm_:
        weights = [each for each in tensors(dtype) if each.numel()]
        for weight in weights:
            weight.grad = weight.clone()
        results.append([clip(iter(weights), 0.5, norm_type), *(each.grad for each in weights)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-6), (BF16, 4e-3), (F16, 5e-4)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_smooths_and_leaves_out_padding(smoothing, dtype, tolerance, device):
    torch.manual_seed(0)
    logits = (torch.randn(131, 6) * 3).to(device, dtype).T.requires_grad_()
    labels, weights = torch.tensor([5, 0, 130, 1, 0, 77]), torch.randn(6)
    losses = SoftmaxCrossEntropyLoss.apply(logits, labels.to(device), smoothing)
    losses.backward(weights.to(device))

    exact = logits.detach().cpu().double().requires_grad_()
    surprise = -exact.log_softmax(1)
    expected = (1 - smoothing) * surprise[range(6), labels] + smoothing * surprise.mean(1)
    (expected := expected * (labels != 0)).backward(weights.double())
    assert (losses.dtype, logits.grad.dtype) == (F32, dtype)
    assert error(losses.cpu(), expected) < 1e-6
    assert error(logits.grad.cpu(), exact.grad) < tolerance


def test_cross_entropy_checks_its_labels():
    logits, labels = torch.tensor([[0, 0, -math.inf]] * 2), torch.tensor([0, -100])
    losses = SoftmaxCrossEntropyLoss.apply(logits, labels, 0.0, -100, True)
    assert losses.tolist() == pytest.approx([math.log(2), 0])
    with pytest.raises(IndexError, match=r"padding_idx \(0\), got -100"):
        SoftmaxCrossEntropyLoss.apply(logits, labels)
    with pytest.raises(ValueError, match=r"labels of shape \[rows\]"):
        SoftmaxCrossEntropyLoss.apply(logits, labels[:1])


def test_cross_entropy_is_a_sound_operator():
    arguments = (torch.randn(3, 9, requires_grad=True), torch.tensor([1, 0, 8]), 0.1, 0)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    operator = torch.ops.pumice.softmax_cross_entropy_forward.default
    assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {
        "SUCCESS"
    }

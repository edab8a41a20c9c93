import pytest
import torch
from torch.nn.functional import linear as torch_linear

from nn.norm_reference import BF16, DTYPES, F16, F32, assert_accurate, error, with_gradients
from nn.operator_checks import assert_taken_without_a_copy, saved_by
from pumice.nn.functional import linear, lora_linear

F64 = torch.float64


def draw(dtype, leading=(3, 7), inputs=70, outputs=37):
    """The input, weight and bias, and the output's gradient."""
    shapes = [(*leading, inputs), (outputs, inputs), (outputs,), (*leading, outputs)]
    *tensors, grad = (torch.randn(shape).to(dtype) for shape in shapes)
    return tensors, grad


def adapters(dtype=F32, inputs=70, outputs=37, rank=4):
    return [torch.randn(rank, inputs).to(dtype), torch.randn(outputs, rank).to(dtype)]


def lora(*tensors):
    return lora_linear(*tensors, 0.5)


def lora_reference(x, weight, bias, a, b):
    return torch_linear(x, weight, bias) + 0.5 * (x @ a.T) @ b.T


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_error_is_that_of_one_rounding(dtype, transposed, backend):
    (x, weight, bias), grad = draw(dtype, (2, 75), 200, 130)
    x[..., 3] *= 30  # language models have such features
    weight = weight.t().contiguous().t() if transposed else weight
    actual = with_gradients(linear, [x, weight, bias], grad)
    exact = with_gradients(torch_linear, [x, weight, bias], grad, dtype=F64)
    for ours, expected in zip(actual, exact, strict=True):
        assert ours.dtype == dtype
        assert error(ours, expected) <= 1.1 * error(expected.to(dtype), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("leading", "inputs", "outputs"),
    [((), 5, 3), ((1,), 1, 1), ((2, 1, 9), 33, 17), ((0, 2), 4, 3), ((2,), 0, 3), ((2,), 4, 0)],
)
def test_any_shape(dtype, leading, inputs, outputs):
    tensors, grad = draw(dtype, leading, inputs, outputs)
    expected = with_gradients(torch_linear, tensors, grad, dtype=F64)
    assert_accurate(with_gradients(linear, tensors, grad), expected)
    tensors += adapters(F32, inputs, outputs)
    expected = with_gradients(lora_reference, tensors, grad, dtype=F64)
    assert_accurate(with_gradients(lora, tensors, grad), expected, slack=2)


def test_any_strides():
    (x, weight, bias), _ = draw(BF16, (4, 6), 16, 10)
    tensors = [x.transpose(0, 1)[..., ::2], weight[::2, ::2], bias[::2]]
    grad = torch.ones((), dtype=BF16).expand(6, 4, 5)
    expected = with_gradients(torch_linear, tensors, grad, dtype=F64)
    assert_accurate(with_gradients(linear, tensors, grad), expected)


@pytest.mark.parametrize("low", [BF16, F16], ids=str)
def test_autocast_rounds_the_operands_and_not_the_gradients(low):
    (x, weight, _), grad = draw(F32)
    with torch.autocast("cpu", low):
        actual = with_gradients(linear, [x, weight], grad)
    rounded = [x.to(low), weight.to(low)]
    assert [each.dtype for each in actual] == [low, F32, F32]
    for ours, exact in zip(
        actual, with_gradients(torch_linear, rounded, grad.to(low), dtype=F64), strict=True
    ):
        once = error(exact.to(low), exact)
        assert error(ours, exact) <= (1.1 if ours.dtype == low else 0.5) * once


def test_it_saves_only_what_the_gradients_need():
    (x, weight, _), _ = draw(F32)
    with torch.autocast("cpu", BF16):
        assert saved_by(linear, x.requires_grad_(), weight) == [weight.data_ptr()]
        assert saved_by(linear, x.detach(), weight.requires_grad_()) == [x.data_ptr()]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [8, 256])
def test_autograd_takes_the_weights_gradient(transposed, size):
    x, weight = torch.randn(3, size).bfloat16(), torch.randn(size, size).bfloat16()
    assert_taken_without_a_copy(lambda w: linear(x, w.t() if transposed else w).sum(), weight)


def test_other_calls_are_torchs():
    (x, weight, bias), _ = draw(F32)
    for tensors in [
        (x.double(), weight.double(), bias.double()),
        (x, weight[0]),
        (x[0], weight, bias[None]),
        (x[0].to_sparse(), weight),
    ]:
        assert torch.equal(linear(*tensors), torch_linear(*tensors))
    with pytest.raises(RuntimeError, match="dtype"):
        linear(x.bfloat16(), weight)
    with pytest.raises(RuntimeError, match="dtype"):
        linear(x[0], weight, bias.bfloat16())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(x[..., 1:], weight)


@pytest.mark.parametrize(("dtype", "adapter_dtype"), [(BF16, F32), (F16, F16), (F32, F32)], ids=str)
def test_lora(dtype, adapter_dtype, device):
    tensors, grad = draw(dtype)
    tensors, grad = [each.to(device) for each in tensors + adapters(adapter_dtype)], grad.to(device)
    actual = with_gradients(lora, tensors, grad)
    assert [each.dtype for each in actual] == [dtype] * 4 + [adapter_dtype] * 2
    assert_accurate(actual, with_gradients(lora_reference, tensors, grad, dtype=F64), slack=1.5)


def test_a_small_adapter_is_not_rounded_away():
    x, weight = torch.randn(128, 96).bfloat16(), torch.randn(128, 96).bfloat16()
    a, b = torch.randn(4, 96), 1e-4 * torch.randn(128, 4)
    change = lora_linear(x, weight, None, a, b, 1.0).double() - linear(x, weight)
    exact = (x.float() @ a.T @ b.T).double()
    assert (change * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.2)


def test_lora_under_autocast():
    tensors, grad = draw(BF16)
    tensors += adapters()
    with torch.autocast("cpu", BF16):
        actual = with_gradients(lora, tensors, grad)
    exact = with_gradients(lora_reference, tensors, grad, dtype=F64)
    assert [each.dtype for each in actual] == [BF16] * 4 + [F32] * 2
    assert all(1e-4 < error(*pair) < 6e-3 for pair in zip(actual, exact, strict=True))


@pytest.mark.parametrize("trained", [0, 3, 4])
def test_lora_with_one_gradient(trained):
    tensors, grad = draw(BF16)
    tensors += adapters()
    expected = with_gradients(lora, tensors, grad)[1 + trained]
    leaf = tensors[trained].requires_grad_()
    assert torch.equal(torch.autograd.grad(lora(*tensors), leaf, grad)[0], expected)


def test_lora_saves_nothing_new_but_the_small_product():
    tensors = draw(BF16)[0] + [each.requires_grad_() for each in adapters()]
    saved = saved_by(lora, *tensors, describe=lambda each: (each.data_ptr(), each.shape))
    known = {each.data_ptr() for each in tensors}
    assert [shape for address, shape in saved if address not in known] == [(21, 4)]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda a, b: (a.t(), b), ValueError, r"shapes \[rank, 70\] and \[37, rank\], got \[70, 4"),
        (lambda a, b: (a, b[:1]), ValueError, r"got \[4, 70\] and \[1, 4\]"),
        (lambda a, b: (a, b.half()), TypeError, "one floating dtype"),
        (lambda a, b: (a.to("meta"), b), ValueError, "to be on cpu, got meta"),
    ],
)
def test_lora_refuses_wrong_adapters(change, kind, message):
    with pytest.raises(kind, match=message):
        lora(*draw(BF16)[0], *change(*adapters()))


def test_lora_refuses_a_scaling_that_it_would_not_train():
    with pytest.raises(TypeError, match="scaling to be a number"):
        lora_linear(*draw(BF16)[0], *adapters(), torch.tensor(2.0, requires_grad=True))

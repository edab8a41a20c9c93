"""The two kernels under linear_cross_entropy, against autograd in float64."""

import math

import pytest
import torch

from accuracy import relative_error
from nn.row_support import ROUNDING, assert_threads_change_no_bits
from pumice import _C


def reference(logits, target, weight, factors, scale, cap):
    logits = logits.double().requires_grad_()
    z = logits * scale
    z = cap * torch.tanh(z / cap) if cap else z
    at_target = z.where(target[:, None] == torch.arange(z.shape[1], device=z.device), 0).sum(1)
    weighted = (z if weight is None else z * weight).sum(1)
    a, b, c = factors.double().unbind(1)
    (grad,) = torch.autograd.grad((a * z.logsumexp(1) - b * at_target - c * weighted).sum(), logits)
    maximum = z.amax(1)
    return torch.stack([maximum, (z.logsumexp(1) - maximum).exp(), at_target, weighted], 1), grad


def in_slices(logits, target, weight, factors, scale, cap, *, words, grad=None):
    statistics = torch.full((len(target), 4), math.nan, device=logits.device)
    grad = torch.full_like(logits, math.nan) if grad is None else grad
    slices = [slice(first, first + words) for first in range(0, logits.shape[1], words)]
    for part in slices:
        given = logits[:, part], target, None if weight is None else weight[part], statistics
        _C.cross_entropy_measure(*given, part.start, scale, cap)
    for part in slices:
        given = logits[:, part], target, None if weight is None else weight[part], statistics
        _C.cross_entropy_gradient(*given, factors, grad[:, part], part.start, scale, cap)
    return statistics, grad


def draw(tokens, vocabulary, device="cpu", dtype=torch.float32):
    logits = (3 * torch.randn(tokens, vocabulary)).to(device, dtype)
    target = torch.randint(vocabulary, (tokens,)).to(device)
    return logits, target, torch.rand(vocabulary).to(device), torch.rand(tokens, 3).to(device)


@pytest.mark.parametrize("dtype", ROUNDING)
def test_statistics_and_gradient_match_float64(dtype, device):
    sizes = [(1, 1), (7, 3), (33, 33), (63, 31), (96, 32), (517, 516), (2056, 1028), (4200, 4200)]
    for index, (vocabulary, words) in enumerate(sizes):
        logits, target, weight, factors = draw(5, vocabulary, device, dtype)
        target[:4] = torch.tensor([0, vocabulary - 1, -(2**63), 2**63 - 1])
        factors[1:, 2] *= 1e-3
        factors[4, 2] = 0
        for scale, cap in (1.0, 0.0), (-0.7, 5.0):
            given = logits, target, weight if index % 2 else None, factors, scale, cap
            statistics, grad = in_slices(*given, words=words)
            expected, expected_grad = reference(*given)
            for column, tolerance in enumerate([2e-7, 1e-6, 3e-7, 1e-5]):
                assert relative_error(statistics[:, column], expected[:, column]) < tolerance
            assert relative_error(grad, expected_grad) < ROUNDING[dtype]


def test_masked_words_and_slices_have_no_probability(device):
    logits, target, _, factors = draw(3, 120, device)
    target[:] = 50
    logits[0, :40] = logits[1, 80:] = logits[2, 1::2] = -math.inf
    factors[:, 2] = 0
    statistics, grad = in_slices(logits, target, None, factors, 1.0, 0.0, words=40)
    expected, expected_grad = reference(logits, target, None, factors, 1.0, 0.0)
    assert relative_error(statistics[:, :3], expected[:, :3]) < 1e-6
    assert relative_error(grad, expected_grad) < 1e-6
    assert not grad[logits.isinf()].any()


@pytest.mark.parametrize("cap", [0.0, 5.0])
def test_nan_reaches_its_own_token_unless_that_is_ignored(cap, device):
    logits, target, _, factors = draw(5, 70, device)
    logits[0, :35] = -math.inf
    logits[0, 3] = logits[1, 69] = logits[2, 0] = logits[3] = math.nan
    factors[3] = 0
    statistics, grad = in_slices(logits, target, None, factors, 1.0, cap, words=35)
    assert statistics[:, 1].isnan().tolist() == [True, True, True, True, False]
    assert grad[:3].isnan().all()
    assert not grad[3].any()
    assert grad[4].isfinite().all()


def test_the_gradient_may_replace_the_logits_or_have_another_dtype(device):
    logits, *rest = draw(3, 100, device)
    _, expected = in_slices(logits, *rest, 1.0, 0.0, words=64)
    for grad in torch.empty_like(logits, dtype=torch.bfloat16), logits:
        in_slices(logits, *rest, 1.0, 0.0, words=64, grad=grad)
        assert torch.equal(grad, expected.to(grad.dtype))


def test_a_long_tail_of_small_probabilities_is_not_lost(device):
    logits, *rest = draw(1, 50_000, device)
    logits.fill_(-20)[0, 0] = 0
    statistics, grad = in_slices(logits, *rest, 1.0, 0.0, words=50_000)
    assert statistics[0, 1].item() == pytest.approx(1 + 49_999 * math.exp(-20), abs=5e-7)
    assert relative_error(grad, reference(logits, *rest, 1.0, 0.0)[1]) < 1e-6


def test_bits_do_not_depend_on_the_thread_count():
    given = draw(3, 70_001)
    assert_threads_change_no_bits(lambda: in_slices(*given, 0.5, 4.0, words=40_000))


def test_an_empty_slice_starts_the_statistics(device):
    logits, target, _, _ = draw(2, 1, device)
    statistics = torch.ones(2, 4, device=device)
    _C.cross_entropy_measure(logits[:, :0], target, None, statistics, 0, 1.0, 0.0)
    assert statistics.tolist() == [[-math.inf, 0, 0, 0]] * 2
    _C.cross_entropy_measure(logits[:0], target[:0], None, statistics[:0], 0, 1.0, 0.0)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("logits", lambda x: x[0]),
        ("logits", lambda x: x.double()),
        ("logits", lambda x: x.t()),
        ("target", lambda x: x.int()),
        ("target", lambda x: x[1:]),
        ("class_weight", lambda x: x[1:]),
        ("statistics", lambda x: x[1:]),
        ("factors", lambda x: x.half()),
        ("grad", lambda x: x[:, 1:]),
        ("grad", lambda x: x[:1].expand(4, 4)),
        ("grad", lambda x: x.view(torch.bfloat16)[:, :4]),
        ("first_word", lambda _: -1),
        ("logit_scale", lambda _: math.nan),
        ("soft_cap", lambda _: -1.0),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(name, spoil):
    logits, target, weight, factors = draw(4, 4)
    before = logits.clone()
    arguments = {"logits": logits, "target": target, "class_weight": weight}
    arguments |= {"statistics": torch.ones(4, 4), "factors": factors, "grad": logits}
    arguments |= {"first_word": 0, "logit_scale": 1.0, "soft_cap": 0.0}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(ValueError, match=f"cross_entropy_gradient.*{name}"):
        _C.cross_entropy_gradient(*arguments.values())
    assert torch.equal(logits, before)

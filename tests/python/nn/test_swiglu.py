import math
from functools import partial

import pytest
import torch
from torch.nn import functional as plain

from nn.row_support import (
    ROUNDING,
    assert_matches_float64,
    assert_threads_change_no_bits,
    saved_by,
    with_gradients,
)
from pumice.nn.functional import swiglu

TORCHS = {
    "silu": plain.silu,
    "gelu": plain.gelu,
    "gelu_tanh": partial(plain.gelu, approximate="tanh"),
}
each_activation = pytest.mark.parametrize("activation", TORCHS)


def reference(gate, up=1, activation="silu"):
    """Unlike torch's GELU, this does not cancel in the lower tail."""
    if activation == "gelu":
        return gate * torch.erfc(-gate / math.sqrt(2)) / 2 * up
    odds = gate if activation == "silu" else math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
    return gate * odds.sigmoid() * up


@each_activation
def test_the_reference_is_torchs_function(activation):
    gate = torch.linspace(-6, 6, 101, dtype=torch.float64)
    torch.testing.assert_close(reference(gate, 1, activation), TORCHS[activation](gate))


@each_activation
@pytest.mark.parametrize("dtype", ROUNDING)
def test_halves_of_a_fused_projection_match_float64(activation, dtype, device):
    functions = [partial(each, activation=activation) for each in (swiglu, reference)]
    for width in 1, 7, 8, 15, 17, 31, 32, 33, 100, 516, 4099:
        halves = (2 * torch.randn(2, 3, 2 * width)).to(device, dtype).chunk(2, -1)
        assert_matches_float64(*functions, halves, torch.randn(2, 3, width, device=device))


@pytest.mark.parametrize(
    "draw",
    [
        lambda new: new(()),
        lambda new: new(0, 5),
        lambda new: new(5, 0),
        lambda new: new(3, 11_111),
        lambda new: new(2, 40_000)[:, :20_000],
        lambda new: new(9, 6).t(),
        lambda new: new(3, 4, 5, 8).permute(2, 0, 1, 3)[::2],
        lambda new: new(1, 12).expand(4, 12),
        lambda new: new(*[2] * 9).transpose(0, 5),
    ],
)
def test_any_shape_and_strides(draw, device):
    gate, grad = (draw(partial(torch.randn, device=device)) for _ in range(2))
    assert_matches_float64(swiglu, reference, [gate, torch.randn(gate.shape, device=device)], grad)


def test_mixed_dtypes_are_promoted_and_each_gradient_has_its_inputs(device):
    gate, up, grad = torch.randn(3, 4, 40, device=device)
    results = assert_matches_float64(swiglu, reference, [gate.bfloat16(), up.half()], grad)
    assert [each.dtype for each in results] == [torch.float32, torch.bfloat16, torch.float16]


def test_the_activation_alone_and_one_gradient_alone(device):
    gate, up, grad = torch.randn(3, 4, 40, device=device)
    assert_matches_float64(partial(swiglu, up=None), reference, [gate], grad)
    _, grad_gate, grad_up = with_gradients(swiglu, [gate, up], grad)
    assert torch.equal(with_gradients(partial(swiglu, up=up), [gate], grad)[1], grad_gate)
    assert torch.equal(with_gradients(partial(swiglu, gate), [up], grad)[1], grad_up)


@each_activation
def test_both_tails_keep_their_relative_accuracy(activation, device):
    far = torch.cat([torch.linspace(2, 100, 400), torch.tensor([1e-20, 1e10, 1e20, 3e38])])
    gate = torch.cat([far, -far]).to(device)
    ones = torch.ones_like(gate)
    actual = with_gradients(partial(swiglu, up=None, activation=activation), [gate], ones)
    expected = with_gradients(partial(reference, activation=activation), [gate.double()], ones)
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2e-5, atol=1e-34)


@each_activation
def test_infinity_and_nan_give_what_torch_gives(activation, device):
    gate = torch.tensor([math.inf, -math.inf, math.nan, 0.0], device=device)
    ones = torch.ones_like(gate)
    actual = with_gradients(partial(swiglu, up=None, activation=activation), [gate], ones)
    expected = with_gradients(TORCHS[activation], [gate.double()], ones)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_dtype=False)


def test_bits_do_not_depend_on_the_thread_count():
    both, grad = torch.randn(5, 2 * 20_001), torch.randn(5, 20_001)
    assert_threads_change_no_bits(lambda: with_gradients(swiglu, both.chunk(2, -1), grad))


def test_only_the_inputs_are_saved():
    gate, up = torch.randn(4, 16, requires_grad=True).chunk(2, -1)
    assert saved_by(lambda: swiglu(gate, up)) == [gate.data_ptr(), up.data_ptr()]


def test_float64_and_second_derivatives():
    gate, up = torch.randn(2, 3, 4)
    assert torch.autograd.gradcheck(swiglu, [each.double().requires_grad_() for each in (gate, up)])

    def slope(function, *inputs):
        return torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)[0]

    assert_matches_float64(partial(slope, swiglu), partial(slope, reference), [gate, up], up)


@pytest.mark.parametrize("with_up", [True, False])
def test_opcheck(with_up):
    gate, up = (each.requires_grad_() for each in torch.randn(3, 16).chunk(2, -1))
    torch.library.opcheck(torch.ops.pumice.swiglu_forward, (gate, up if with_up else None, "gelu"))


def test_compiled_as_one_graph_for_any_size():
    def gated(both):
        return swiglu(*both.chunk(2, -1), "gelu_tanh")

    compiled = torch.compile(gated, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 3, 5:
        given = [torch.randn(rows, 16)], torch.randn(rows, 8)
        assert all(
            map(torch.equal, with_gradients(compiled, *given), with_gradients(gated, *given))
        )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 4), torch.ones(4)), ValueError, r"up to be of gate's shape \[2, 4\]"),
        ((torch.ones(4), torch.ones(4).long()), TypeError, "up to be floating-point"),
        ((torch.ones(4), torch.ones(4, device="meta")), ValueError, "up to be on cpu"),
        ((torch.ones(4), None, "relu"), ValueError, "activation to be one of.*got 'relu'"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"swiglu: expected {message}"):
        swiglu(*arguments)

"""Every route of an operator gives what its formula gives."""

import pytest
import torch
from torch import Tensor

from operator_uses import USES, gradients
from pumice import _op


def forward(
    a: Tensor, b: Tensor, shift: Tensor | None, scale: float, *, run: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    output, sine = a.new_empty(a.shape), a.new_empty(a.shape)
    if run:
        # NumPy stands for a kernel: no tracer sees it.
        sine.numpy()[:] = a.detach().sin().numpy()
        output.numpy()[:] = formula(a, b, shift, scale).detach().numpy()
    return output, sine, None


def save(needs, outputs, a, b, shift, scale):
    return (a, b, shift, *outputs[1:]), (scale, needs[1])


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    shift: Tensor | None,
    sine: Tensor,
    nothing: Tensor | None,
    scale: float,
    for_b: bool,
    *,
    run: bool = True,
) -> tuple[Tensor, Tensor | None]:
    assert nothing is None
    return grad * a.cos() * b * scale, grad * sine * scale if for_b else None


def formula(a, b, shift, scale):
    return a.sin() * b * scale + (0 if shift is None else shift)


operator = _op.define("test_sine", forward, save, backward, formula)


@pytest.mark.parametrize("use", USES)
def test_each_use_matches_the_formula(use):
    x = torch.randn(2, 3, dtype=torch.float64)
    actual, expected = (
        USES[use](lambda x, each=each: each(x, x.exp(), None, 0.5), x)
        for each in (operator, formula)
    )
    torch.testing.assert_close(actual, expected)


def test_a_gradient_that_backward_does_not_give_comes_from_the_formula():
    x = torch.randn(2, 3)
    output, grad = gradients(lambda shift: operator(x, x, shift, 0.5), x)
    assert torch.equal(grad, output.cos())


def test_an_unknown_subclass_sees_torchs_operations():
    seen = []

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    operator(torch.ones(2).as_subclass(Watched), torch.ones(2), None, 1.0)
    assert Tensor.sin in seen


def test_opcheck():
    a, b = (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    torch.library.opcheck(torch.ops.pumice.test_sine_forward.default, (a, b, None, 0.5))

"""What the tests of the row-wise operators share."""

import torch

from accuracy import relative_error

# The relative error of a float32 computation that is rounded once.
ROUNDING = {torch.float32: 1e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}


def with_gradients(function, inputs, grad):
    """The output, and the gradient of each input, whose strides are kept."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output.dtype))]


def assert_matches_float64(function, reference, inputs, grad):
    actual = with_gradients(function, inputs, grad)
    exact_grad = grad.to(actual[0].dtype)
    expected = with_gradients(reference, [each.double() for each in inputs], exact_grad)
    for ours, exact in zip(actual, expected, strict=True):
        assert relative_error(ours, exact) < ROUNDING[ours.dtype]
    return actual


def assert_threads_change_no_bits(compute):
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            results.append(compute())
    finally:
        torch.set_num_threads(threads)
    for each in results[1:]:
        assert all(map(torch.equal, each, results[0]))


def saved_by(compute):
    """The addresses of the tensors that are kept for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        compute()
    return saved

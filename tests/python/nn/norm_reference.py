"""What the normalization tests share: inputs, the float64 specification and an error measure."""

import torch

from pumice.nn import functional

F32, BF16, F16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KINDS = ("layer", "rms")
EPS = 1e-5
# A few roundings of each dtype.
TOLERANCE = {F32: 5e-7, BF16: 4e-3, F16: 5e-4}


def reference(kind, x, weight=None, bias=None, eps=EPS, rank=1):
    dims = tuple(range(-rank, 0))
    if kind == "layer":
        x = x - x.mean(dims, keepdim=True)
    x = x / (x.square().mean(dims, keepdim=True) + eps).sqrt()
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def call(library, kind, x, weight=None, bias=None, rank=1, **options):
    if kind == "layer":
        return library.layer_norm(x, x.shape[-rank:], weight, bias, EPS, **options)
    return library.rms_norm(x, x.shape[-rank:], weight, EPS, **options)


def ours(kind, *tensors, **options):
    return call(functional, kind, *tensors, **options)


def draw(kind, shape, dtype=F32, weight_dtype=None, device="cpu", rank=1):
    """x, a weight far from zero, and for LayerNorm a bias."""
    columns = shape[-rank:]
    weight = (0.5 + torch.rand(columns)) * torch.randn(columns).sign()
    parameters = [weight, torch.randn(columns)] if kind == "layer" else [weight]
    x = torch.randn(shape).to(device, dtype)
    return [x, *(each.to(device, weight_dtype or dtype) for each in parameters)]


def with_gradients(function, inputs, *grads, dtype=None):
    """The function's outputs, and then its inputs' gradients. `dtype` converts all first."""
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, leaves, grads)]


def error(actual, expected):
    """Relative, so that zeros fail; absolute where zero is the right answer."""
    assert actual.shape == expected.shape
    expected = expected.detach().double()
    size = float(expected.norm())
    return float((actual.detach().double() - expected).norm()) / (size if size > 1e-9 else 1)


def assert_accurate(actual, expected, slack=1):
    for index, (ours, exact) in enumerate(zip(actual, expected, strict=True)):
        assert error(ours, exact) <= slack * TOLERANCE[ours.dtype], f"result {index}"


def assert_same_bits(actual, expected):
    for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
        assert first.dtype == second.dtype
        assert torch.equal(first, second), f"result {index}"

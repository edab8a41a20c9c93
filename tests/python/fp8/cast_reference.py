"""Scaled casts and the linear layer in float64, on torch's own rounding."""

import torch

TORCH_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "float16": torch.float16}
FORMATS = list(TORCH_DTYPES)


def largest(format):
    return torch.finfo(TORCH_DTYPES[format]).max


def amax(x, per_row=False):
    magnitudes = x.detach().cpu().double().abs()
    return magnitudes.amax(-1, keepdim=True) if per_row else magnitudes.max()


def scale_for(amax, format):
    mantissa, exponent = torch.frexp(amax / largest(format))
    exponent = (exponent - (mantissa == 0.5).int()).clamp(min=-126)
    return torch.where(amax.isfinite() & (amax > 0), 2.0 ** exponent.double(), 1.0)


def rounded(x, format, per_row=False, scale=None):
    x = x.detach().cpu().double()
    if scale is None:
        scale = scale_for(amax(x, per_row), format)
    limit = largest(format)
    return (x / scale).clamp(-limit, limit).float().to(TORCH_DTYPES[format]).double() * scale


def linear(x, weight, bias, grad, per_row=False):
    """The output, and the gradients of x and of the weight before that is stored."""

    def product(left, left_format, right):
        return rounded(left, left_format, per_row) @ rounded(right, "e4m3", per_row).T

    return (
        product(x, "e4m3", weight) + bias.detach().cpu().double(),
        product(grad, "e5m2", weight.T),
        product(grad.T, "e5m2", x.T),
    )


def error(actual, expected):
    expected = expected.detach().cpu().double()
    return float((actual.detach().cpu().double() - expected).norm() / expected.norm())


def spread(*shape, device="cpu", dtype=torch.float32):
    """Magnitudes over so many binades that some become subnormal."""
    return (torch.randn(shape) * torch.exp(3 * torch.randn(shape)) / 1000).to(device, dtype)

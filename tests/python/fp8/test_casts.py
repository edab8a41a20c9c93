import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8 import cast_reference as reference
from fp8.cast_reference import FORMATS, TORCH_DTYPES, spread
from pumice import fp8
from pumice.fp8 import _kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
INF, NAN = float("inf"), float("nan")


def assert_cast(result, x, format, per_row=False):
    amax = reference.amax(x, per_row)
    assert torch.equal(result.amax.cpu().double(), amax)
    assert torch.equal(result.scale.cpu().double(), reference.scale_for(amax, format))
    assert torch.equal(result.float().cpu().double(), reference.rounded(x, format, per_row))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_bit_pattern_in_range_casts_as_in_torch(device, dtype, format):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    limit = reference.largest(format)
    x = x[x.float().abs() <= limit]
    result = fp8.quantize(x.to(device), format, amax=torch.tensor(limit, device=device))
    expected = x.to(TORCH_DTYPES[format])
    assert result.scale.item() == 1
    assert torch.equal(result.payload.cpu().view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(result.float().cpu().view(torch.int32), expected.float().view(torch.int32))
    rounded = torch.empty(x.shape, device=device)
    source = _kernels.Encoded(x.to(device))
    _kernels.cast_into(source, format, known_amax=result.amax, rounded=rounded)
    assert torch.equal(rounded.cpu().view(torch.int32), expected.float().view(torch.int32))


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_code_decodes_as_in_torch(device, format):
    codes = torch.arange(256, dtype=torch.uint8)
    decoded = _kernels.decode(codes.to(device), torch.ones((), device=device), format)
    expected = codes.view(TORCH_DTYPES[format]).float()
    torch.testing.assert_close(decoded.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("per_row", [False, True])
def test_sizes_around_vectors_and_tiles(device, format, per_row):
    shapes = [(1, 1), (3, 7), (2, 3, 64), (33, 264), (65, 129), (2, 16392), (1, 8201)]
    for index, shape in enumerate(shapes):
        x = spread(*shape, device=device, dtype=DTYPES[index % 3])
        assert_cast(fp8.quantize(x, format, per_row=per_row), x, format, per_row)


@pytest.mark.parametrize("format", FORMATS)
def test_the_transposed_copy(device, format):
    for shape in [(1, 5), (72, 264), (67, 131), (128, 128)]:
        for x in (spread(*shape, device=device), spread(*shape, device=device).t()):
            straight, transposed = fp8.quantize_with_transpose(x, format)
            assert_cast(straight, x, format)
            assert_cast(transposed, x.t(), format)
            assert transposed.payload.is_contiguous()


@pytest.mark.parametrize("per_row", [False, True])
def test_any_strides(device, per_row):
    base = spread(70, 272, device=device, dtype=torch.bfloat16)
    views = [base.t(), base[:, ::2], base[1:, 3:], base.view(-1)[1:257], base[:1].expand(5, -1)]
    views += [base.view(7, 10, 272).permute(2, 0, 1), base[:67, :131].contiguous().t()]
    for x in views:
        assert_cast(fp8.quantize(x, per_row=per_row), x, "e4m3", per_row)
        assert torch.equal(fp8.amax(x, per_row=per_row).cpu().double(), reference.amax(x, per_row))


@given(st.integers(1, 90), st.integers(1, 600), st.sampled_from(FORMATS), st.integers(-140, 110))
def test_any_size_and_magnitude(rows, width, format, exponent):
    x = (spread(rows, width).double() * 2.0**exponent).float()
    for per_row in (False, True):
        assert_cast(fp8.quantize(x, format, per_row=per_row), x, format, per_row)


@pytest.mark.parametrize("source", FORMATS)
def test_a_scaled_input_is_cast_from_its_values(device, source):
    scaled = fp8.quantize(spread(40, 72, device=device), source).mul_(0.3)
    for x in (scaled, scaled.t(), scaled[:, 1:]):
        assert_cast(fp8.quantize(x, "e5m2"), x.float(), "e5m2")


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounded_values_and_decoding_in_each_dtype(device, dtype):
    for shape in [(8, 64), (5, 13)]:
        x = torch.randn(shape, device=device)
        rounded = torch.empty_like(x, dtype=dtype)
        _kernels.cast_into(_kernels.Encoded(x), "e4m3", rounded=rounded)
        assert torch.equal(rounded.cpu(), reference.rounded(x, "e4m3").to(dtype))
        assert torch.equal(fp8.quantize(x).dequantize(dtype), rounded)


@pytest.mark.parametrize("format", FORMATS)
def test_scales_are_finite_powers_of_two(device, format):
    limit = reference.largest(format)
    amaxes = [0, 1e-45, 1e-38, limit / 2, limit / 2 + 0.01, limit, limit + 0.01, 3e38, INF, NAN]
    x = torch.tensor(amaxes, device=device)[:, None]
    scale = fp8.quantize(x, format, per_row=True).scale.cpu().view(-1)
    assert scale.tolist()[:7] == [1, 2.0**-126, 2.0**-126, 0.5, 1, 1, 2]
    assert scale[7] == reference.scale_for(torch.tensor(3e38).double(), format)
    assert scale.tolist()[8:] == [1, 1]


@pytest.mark.parametrize("format", FORMATS)
def test_finite_values_saturate_and_others_stay_visible(device, format):
    x = torch.tensor([3e38, -3e38, INF, -INF, NAN], device=device)
    result = fp8.quantize(x, format, amax=torch.tensor(1e-20, device=device))
    top = reference.largest(format) * result.scale.item()
    assert result.tolist()[:2] == [top, -top]
    assert result.float()[2:].isnan().all()
    for bad in (INF, NAN):
        x = torch.ones(9000, device=device)
        x[8500] = -bad
        assert not fp8.quantize(x, format).amax.isfinite()


@pytest.mark.parametrize("shape", [(0,), (0, 4), (4, 0), ()])
def test_empty_tensors_and_scalars(device, shape):
    x = torch.zeros(shape, device=device)
    for per_row in (False, True):
        result = fp8.quantize(x, per_row=per_row)
        assert torch.equal(result.float(), x)
        assert (result.scale == 1).all()
        assert (result.amax == 0).all()


def test_delayed_scaling_follows_its_window(device):
    history = torch.zeros(3, device=device)
    x = torch.linspace(-1, 1, 9000, device=device)

    def scale_after(factor):
        result = fp8.quantize(x * factor, history=history)
        if factor != INF:
            assert result.amax.item() == factor
            expected = reference.rounded(x * factor, "e4m3", scale=result.scale.item())
            assert torch.equal(result.float().cpu().double(), expected)
        return result.scale.item() * 256

    assert [scale_after(factor) for factor in (8, 1, 2)] == [8, 1, 2]
    assert [scale_after(factor) for factor in (1, 64, 1, 1, 1, 1)] == [8, 2, 64, 64, 64, 1]
    scale_after(INF)
    assert history.tolist() == [0, 0, 0]
    assert scale_after(4) == 4


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(5, 256), (3, 67)])
def test_terms_are_summed_in_float32_and_in_order(device, format, shape):
    for per_row in (False, True):
        terms = [
            fp8.quantize(spread(*shape, device=device) * size, format, per_row=per_row)
            for size in (1e6, 1, 1e-3)
        ]
        payloads = torch.stack([term.payload for term in terms])
        scales = torch.stack([term.scale for term in terms])
        expected = (terms[0].float() + terms[1].float() + terms[2].float()) * 0.3
        assert torch.equal(_kernels.decode_sum(payloads, scales, format, 0.3), expected)
        apart = torch.nn.functional.pad(payloads.flatten(1), (0, 3))[:, :-3].view(payloads.shape)
        assert torch.equal(_kernels.decode_sum(apart, scales, format, 0.3), expected)


def test_every_thread_count_gives_the_same_bits():
    x = spread(300, 1000)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        for view in (x, x.t()):
            assert_cast(fp8.quantize(view, per_row=True), view, "e4m3", per_row=True)
            assert_cast(fp8.quantize_with_transpose(view)[1], view.t(), "e4m3")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fp8.quantize(x, "e3m4"), "format to be 'e4m3', 'e5m2' or 'float16'"),
        (lambda x: fp8.quantize(x.double()), "float32, bfloat16 or float16.*float64"),
        (lambda x: fp8.quantize(x, amax=torch.ones(2)), "amax to be a tensor of 1 elements"),
        (lambda x: fp8.quantize(x, history=torch.ones(2).half()), "history.*float32"),
        (lambda x: fp8.quantize(x, history=torch.ones(0)), "history.*at least one"),
        (lambda x: fp8.quantize(x, per_row=True, history=torch.ones(2)), "absent with per_row"),
        (lambda x: fp8.quantize_with_transpose(x[0]), "expected a matrix"),
        (lambda x: _kernels.cast_into(_kernels.Encoded(x), "e4m3", rounded=x), "overlap"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 4))

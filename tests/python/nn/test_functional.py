import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nn.norm_reference import (
    BF16,
    DTYPES,
    EPS,
    F16,
    F32,
    KINDS,
    assert_accurate,
    assert_same_bits,
    call,
    draw,
    error,
    ours,
    reference,
    with_gradients,
)
from pumice.nn import functional

each_kind = pytest.mark.parametrize("kind", KINDS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# Both sides of a vector, a run of sums, a warp's row, a block's row and a thread's segment.
WIDTHS = [1, 7, 8, 9, 31, 33, 64, 256, 512, 520, 1000, 1025, 4096, 4099, 8192, 8200, 16392, 33001]


def both(kind, inputs, grad, **options):
    exact = partial(reference, kind, rank=options.get("rank", 1))
    return (
        with_gradients(partial(ours, kind, **options), inputs, grad),
        with_gradients(exact, inputs, grad, dtype=torch.float64),
    )


def assert_within_twice_torchs_error(kind, inputs):
    grad = torch.randn_like(inputs[0])
    actual, exact = both(kind, inputs, grad)
    # torch refuses some mixtures, so for those it computes in float32 and is rounded once.
    alike = inputs[0].dtype == inputs[1].dtype
    theirs = with_gradients(
        partial(call, torch.nn.functional, kind), inputs, grad, dtype=None if alike else F32
    )
    assert [each.dtype for each in actual] == [each.dtype for each in (inputs[0], *inputs)]
    for index, (our, their, truth) in enumerate(zip(actual, theirs, exact, strict=True)):
        bound = error(their.to(our.dtype), truth)
        if our.numel() < 64:  # among so few values, torch may happen to round well
            bound = max(bound, torch.finfo(our.dtype).eps)
        assert error(our, truth) <= 2 * bound, f"result {index} of {list(inputs[0].shape)}"


@each_kind
@each_dtype
def test_error_is_at_most_twice_torchs(kind, dtype, device):
    for width in WIDTHS[1:]:
        rows = 37 if width < 2000 else 5
        assert_within_twice_torchs_error(kind, draw(kind, (rows, width), dtype, device=device))


@each_kind
@pytest.mark.parametrize(("dtype", "weight_dtype"), list(itertools.permutations(DTYPES, 2)))
def test_input_and_weight_dtypes_may_differ(kind, dtype, weight_dtype, device):
    for shape in (19, 264), (19, 77), (3, 16400):
        assert_within_twice_torchs_error(kind, draw(kind, shape, dtype, weight_dtype, device))


@each_kind
def test_the_error_does_not_grow_with_the_number_of_rows(kind, backend, device):
    for shape in (511, 256), (8192, 64) if backend == "simt" else (262144, 16):
        assert_within_twice_torchs_error(kind, draw(kind, shape, device=device))


@each_kind
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_wide_rows_that_are_aligned_to_only_eight_bytes(kind, dtype, device):
    assert_within_twice_torchs_error(kind, draw(kind, (5, 16396), dtype, device=device))


@each_kind
def test_the_widest_rows(kind, device):
    assert_within_twice_torchs_error(kind, draw(kind, (2, 262144), device=device))


@each_kind
@each_dtype
def test_width_one(kind, dtype, device):
    inputs = draw(kind, (50, 1), dtype, device=device)
    inputs[0] *= math.sqrt(EPS)  # or RMSNorm's gradient would be lost to cancellation
    assert_accurate(*both(kind, inputs, torch.randn_like(inputs[0])), slack=2)


@pytest.mark.parametrize("mean", [0.3, 1.0, 100.0, 1e5])
def test_a_large_mean_does_not_cancel_the_variance(mean, device):
    for shape in (40, 24), (12, 1000), (6, 20000):
        inputs = draw("layer", shape, device=device)
        inputs[0][::2] += mean  # rows that share a warp then need different numbers of sweeps
        inputs[0][0, 0] += 50
        assert_within_twice_torchs_error("layer", inputs)


@pytest.mark.parametrize("value", [0.0, 0.1, -3e4, 1e20])
def test_a_constant_row_gives_the_bias(value, device):
    x, weight, bias = draw("layer", (3, 1000), device=device)
    assert torch.equal(ours("layer", x.fill_(value), weight, bias), bias.expand_as(x))


@each_kind
@each_dtype
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_value_spoils_only_its_row(kind, dtype, poison, device):
    inputs = draw(kind, (9, 40), dtype, device=device)
    grad = torch.randn_like(inputs[0])
    clean = with_gradients(partial(ours, kind), inputs, grad)[:2]
    inputs[0][4, 17] = poison
    spoiled = with_gradients(partial(ours, kind), inputs, grad)[:2]
    others = [0, 1, 2, 3, 5, 6, 7, 8]
    assert_same_bits([each[others] for each in spoiled], [each[others] for each in clean])
    assert all(each[4, 17].isnan() for each in spoiled)


@given(
    kind=st.sampled_from(KINDS),
    leading=st.lists(st.integers(1, 4), max_size=3),
    trailing=st.lists(st.integers(3, 14), min_size=1, max_size=2).map(lambda sizes: [*sizes, 4]),
    dtype=st.sampled_from(DTYPES),
    present=st.tuples(st.booleans(), st.booleans()),
    memory_efficient=st.booleans(),
)
def test_any_shape_with_or_without_parameters(
    kind, leading, trailing, dtype, present, memory_efficient, device
):
    rank = len(trailing)
    x, *parameters = draw(kind, (*leading, *trailing), dtype, device=device, rank=rank)
    named = zip(("weight", "bias"), parameters, present, strict=False)
    given = {name: tensor for name, tensor, is_present in named if is_present}

    def run(function, dtype=None, **options):
        def bound(x, *rest):
            return function(kind, x, **dict(zip(given, rest, strict=True)), rank=rank, **options)

        return with_gradients(bound, [x, *given.values()], grad, dtype=dtype)

    grad = torch.randn_like(x)
    actual = run(ours, memory_efficient=memory_efficient)
    assert_accurate(actual, run(reference, torch.float64), slack=4 if memory_efficient else 1)


@each_kind
@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0), (0, 0)])
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_empty_inputs(kind, shape, memory_efficient, device):
    inputs = draw(kind, shape, device=device)
    function = partial(ours, kind, memory_efficient=memory_efficient)
    results = with_gradients(function, inputs, inputs[0])
    assert_same_bits(results, [torch.zeros_like(each) for each in (inputs[0], *inputs)])


@each_kind
def test_any_strides_and_alignment(kind, device):
    inputs = draw(kind, (6, 5, 48), BF16, device=device)
    grad = torch.randn(48, device=device).to(BF16).expand(6, 5, 48)
    layouts = [
        lambda each: each.repeat_interleave(2, -1)[..., ::2],
        lambda each: each.transpose(0, -1).contiguous().transpose(0, -1),
        lambda each: torch.cat([each.flatten()[:1], each.flatten()])[1:].view(each.shape),
    ]
    for layout in layouts:
        assert_accurate(*both(kind, [layout(each) for each in inputs], grad))


@each_kind
@pytest.mark.parametrize("width", [40, 8200])
def test_each_gradient_may_be_asked_for_alone(kind, width, device):
    inputs = draw(kind, (7, width), device=device)
    grad = torch.randn_like(inputs[0])
    for memory_efficient in False, True:
        function = partial(ours, kind, memory_efficient=memory_efficient)
        for index, expected in enumerate(with_gradients(function, inputs, grad)[1:]):
            leaves = [each.detach().requires_grad_(i == index) for i, each in enumerate(inputs)]
            function(*leaves).backward(grad)
            assert torch.equal(leaves[index].grad, expected)


def add_norm(kind, x, residual, *parameters, **options):
    function = functional.add_layer_norm if kind == "layer" else functional.add_rms_norm
    return function(x, residual, x.shape[-1:], *parameters, eps=EPS, **options)


@each_kind
@pytest.mark.parametrize(
    "dtypes", [(F32, F32), (BF16, BF16), (F16, F16), (BF16, F32), (F32, F16), (BF16, F16)]
)
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_the_fused_residual_equals_adding_first(kind, dtypes, memory_efficient, device):
    def unfused(x, residual, *parameters):
        return x + residual, reference(kind, x + residual, *parameters)

    for shape in (11, 72), (5, 1001), (2, 16400):
        x, *parameters = draw(kind, shape, dtypes[0], device=device)
        residual = (torch.randn_like(x, dtype=F32) + 1).to(dtypes[1])
        inputs, grads = [x, residual, *parameters], [torch.randn_like(x), torch.randn_like(x)]
        fused = partial(add_norm, kind, memory_efficient=memory_efficient)
        actual = with_gradients(fused, inputs, *grads)
        assert_same_bits(actual[:1], [x + residual])
        assert_accurate(actual[1:2], [reference(kind, actual[0].double(), *parameters)])
        assert_accurate(actual, with_gradients(unfused, inputs, *grads, dtype=torch.float64), 2)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_the_fused_residual_may_go_unused(used):
    x, weight = draw("rms", (4, 20))
    inputs, grad = [x, torch.randn_like(x)], torch.randn_like(x)
    actual = with_gradients(lambda x, r: add_norm("rms", x, r, weight)[used], inputs, grad)
    expected = with_gradients(lambda x, r: (x + r, ours("rms", x + r, weight))[used], inputs, grad)
    assert_same_bits(actual, expected)


@each_kind
def test_memory_efficient_mode_saves_the_output_in_place_of_the_input(kind):
    inputs = [each.requires_grad_() for each in draw(kind, (16, 64))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = ours(kind, *inputs, memory_efficient=True)
    large = [each.data_ptr() for each in saved if each.numel() >= output.numel()]
    assert large == [output.data_ptr()]


@each_kind
@pytest.mark.parametrize(
    ("dtype", "columns", "value"),
    [(F32, 5, 0), (F32, ..., 0), (F32, 5, 1e-42), (BF16, 5, 1e-5), (F16, ..., 1e-7), (F16, 5, 6e4)],
)
def test_memory_efficient_mode_gives_the_ordinary_gradient_for_any_weight(
    kind, dtype, columns, value, device
):
    inputs = draw(kind, (40, 16), dtype, device=device)
    inputs[1][columns] = value
    grad = torch.randn_like(inputs[0]) / 64
    actual = with_gradients(partial(ours, kind, memory_efficient=True), inputs, grad)
    assert_accurate(actual[2:], with_gradients(partial(ours, kind), inputs, grad)[2:], slack=2)
    exact = with_gradients(partial(reference, kind), inputs, grad, dtype=torch.float64)
    if dtype != F16:  # where the input's gradient underflows
        assert_accurate(actual[1:], exact[1:], slack=2)


@each_kind
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("width", [7, 100, 1500, 33000])
def test_rows_of_any_magnitude_are_normalized(kind, dtype, width, device):
    sizes = torch.tensor([1e30, 1, 1e19, 1e-30, 1e37, 1e-20, 3e38, 1e-36], device=device)[:, None]
    x, *parameters = draw(kind, (len(sizes), width), device=device)
    x[4] += 25
    x[6] = x[6].sub(1).sign()
    x[6, :2] = torch.tensor([1, -1])
    inputs, grad = [(x * sizes).to(dtype), *parameters], torch.randn_like(x).to(dtype)

    def run(function, eps, dtype=None):
        output, grad_input, *rest = with_gradients(function(eps), inputs, grad, dtype=dtype)
        # Each row must be right, not only the largest. The last gradients are subnormal.
        return [*output, *(grad_input.double() * sizes).to(output.dtype)[[0, 1, 2, 3, 5, 7]], *rest]

    def kernel(eps):
        return lambda x, *rest: getattr(functional, f"{kind}_norm")(x, [width], *rest, eps=eps)

    for eps in 0, EPS:
        exact = run(lambda eps: partial(reference, kind, eps=eps), eps, torch.float64)
        assert_accurate(run(kernel, eps), exact, slack=8)
    assert_accurate(torch.func.vmap(lambda x: kernel(EPS)(x, *parameters))(inputs[0]), exact[:8])


def test_a_constant_huge_row_and_a_subnormal_one(device):
    constant = torch.full((2, 100), 3e38, device=device)
    assert not functional.layer_norm(constant, [100]).any()
    x = torch.randn(2, 100, device=device) * 1e-41
    assert_accurate(
        [functional.layer_norm(x, [100], eps=0)], [reference("layer", x.double(), eps=0)]
    )


@pytest.mark.parametrize("shape", [(1100, 130), (3, 70001)])
def test_bits_do_not_depend_on_the_thread_count_or_on_other_rows(shape, device):
    inputs = draw("layer", shape, device=device)
    grad = torch.randn_like(inputs[0])
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            results.append(with_gradients(partial(ours, "layer"), inputs, grad))
    finally:
        torch.set_num_threads(threads)
    for each in results[1:]:
        assert_same_bits(each, results[0])
    alone = with_gradients(partial(ours, "layer"), [inputs[0][-1:], *inputs[1:]], grad[-1:])
    assert_same_bits(alone[:2], [each[-1:] for each in results[0][:2]])


@each_kind
def test_more_than_65536_rows(kind, device):
    inputs = draw(kind, (65536 + 9, 8), device=device)
    grad = torch.randn_like(inputs[0])
    actual, exact = both(kind, inputs, grad)
    assert_accurate(actual, exact, slack=2)
    alone = with_gradients(partial(ours, kind), [inputs[0][-9:], *inputs[1:]], grad[-9:])
    assert_same_bits(alone[:2], [each[-9:] for each in actual[:2]])


@each_dtype
def test_rms_eps_defaults_to_float32s(dtype):
    x = torch.full((2, 4), 1e-3, dtype=dtype)
    expected = reference("rms", x.double(), eps=torch.finfo(F32).eps)
    assert_accurate([functional.rms_norm(x, [4])], [expected])


X, ONES = torch.ones(2, 4), torch.ones(4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, [5]), r"input to be of a shape ending in \[5\], got \[2, 4\]"),
        ((ONES, [2, 4]), r"input to be of a shape ending in \[2, 4\], got \[4\]"),
        ((X, []), "normalized_shape to be of at least one dimension"),
        ((X, [4], X), r"weight to be of shape \[4\], got \[2, 4\]"),
        ((X, [4], ONES, ONES[:3]), r"bias to be of shape \[4\], got \[3\]"),
        ((X.double(), [4]), "input to be float32, bfloat16 or float16, got float64"),
        ((X.long(), [4]), "input to be float32, bfloat16 or float16, got int64"),
        ((X, [4], ONES.double()), "weight to be float32, bfloat16 or float16, got float64"),
        ((X, [4], ONES.to("meta")), "weight to be a dense tensor in CPU or CUDA memory"),
        ((X, [4], None, None, -1.0), "eps to be finite and not negative, got -1"),
        ((X, [4], None, None, math.nan), "eps to be finite and not negative, got nan"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=f"layer_norm: expected {message}"):
        functional.layer_norm(*arguments)


def test_a_residual_is_not_broadcast():
    with pytest.raises(ValueError, match=r"rms_norm: expected residual to be of shape \[2, 4\]"):
        functional.add_rms_norm(X, ONES, [4])


def test_a_lazily_negated_weight_is_not_read_with_the_wrong_sign():
    with pytest.raises(ValueError, match="expected weight to be materialized with resolve_neg"):
        functional.layer_norm(torch.randn(2, 4), [4], torch._neg_view(torch.ones(4)))

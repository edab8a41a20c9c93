import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from nn.norm_reference import BF16, F32, assert_accurate, assert_same_bits
from nn.operator_checks import saved_by
from operator_uses import USES
from pumice.nn._attention_formula import formula
from pumice.nn.functional import attention

sdpa = torch.nn.functional.scaled_dot_product_attention


def reference(query, key, value, attn_mask=None, is_causal=False, window=None, **options):
    distance = torch.arange(query.shape[-2])[:, None] - torch.arange(key.shape[-2])
    shown = (distance.abs() < (window or 10**9)) & (distance >= (0 if is_causal else -(10**9)))
    if attn_mask is None or attn_mask.dtype == torch.bool:
        mask = shown if attn_mask is None else shown & attn_mask
    else:
        mask = attn_mask.double().where(shown, -torch.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return sdpa(query, key, value, mask, **options)


def results(function, tensors, **options):
    leaves = [each.detach().requires_grad_() for each in tensors]
    output = function(*leaves, **options)
    grad = torch.arange(output.numel()).remainder(7).sub(3).view(output.shape).to(output)
    return output, *torch.autograd.grad(output, leaves, grad)


def check(tensors, device="cpu", slack=2, **options):
    expected = results(reference, [each.double() for each in tensors], **options)
    moved = {
        name: each.to(device) if torch.is_tensor(each) else each for name, each in options.items()
    }
    actual = results(attention, [each.to(device) for each in tensors], **moved)
    assert_accurate([each.cpu() for each in actual], expected, slack)


def draw(queries=70, keys=110, heads=(4, 2), width=24, value_width=24, dtype=F32, batch=2):
    shapes = [(queries, heads[0], width), (keys, heads[1], width), (keys, heads[1], value_width)]
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
def test_causal_grouped_windowed_and_padded_at_once(dtype, device):
    padding = torch.arange(110) < torch.tensor([110, 57]).view(2, 1, 1, 1)
    options = {"is_causal": True, "window": 33, "enable_gqa": True, "attn_mask": padding}
    check(draw(dtype=dtype), device, **options)


@given(
    st.integers(2, 140),
    st.integers(2, 210),
    st.sampled_from([(1, 1), (3, 3), (6, 2), (2, 1)]),
    st.integers(2, 70),
    st.integers(2, 70),
    st.booleans(),
    st.none() | st.integers(2, 150),
)
def test_any_shape(queries, keys, heads, width, value_width, causal, window):
    torch.manual_seed(0)
    tensors = draw(queries, keys, heads, width, value_width)
    check(tensors, is_causal=causal, window=window, enable_gqa=True, scale=0.1)


def test_many_heads_of_keys():
    check(draw(9, 9, heads=(8, 4), batch=8), enable_gqa=True, is_causal=True)


def packed_rows():
    document = torch.arange(200) // 97
    return (document[:, None] == document).tril()


MASKS = {
    "packed_rows": packed_rows,
    "for_each_head": lambda: torch.rand(2, 2, 200, 200) < 0.5,
    "transposed": lambda: (torch.rand(200, 200) < 0.5).T,
    "hides_whole_queries": lambda: torch.rand(200, 1) < 0.5,
    "bias": lambda: torch.randn(2, 200, 200),
    "transposed_bias": lambda: torch.randn(200, 200).to(BF16).T,
    "minus_infinity": lambda: torch.zeros(200, 200).where(packed_rows(), -torch.inf),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask):
    check(draw(200, 200, (2, 2), 8, 8), attn_mask=MASKS[mask]())


def test_a_row_of_the_lowest_float_attends_evenly_in_both_passes():
    query, key, value = draw(3, 5, (1, 1), batch=1)
    mask = torch.full((3, 5), torch.finfo(F32).min)
    output, _, _, grad_value = results(attention, (query, key, value), attn_mask=mask)
    expected = results(reference, (query.double() * 0, key.double(), value.double()))
    assert_accurate([output, grad_value], [expected[0], expected[3]])


def test_a_bias_gets_its_gradient():
    check([*draw(9, 11, (2, 2)), torch.randn(2, 9, 11)])


@pytest.mark.parametrize(
    ("query", "key"),
    [((), ()), ((3,), (3,)), ((2, 3, 2), (2, 3, 2)), ((2, 3), (1, 1)), ((1,), (2, 3))],
)
def test_leading_dimensions_broadcast_as_in_torch(query, key):
    check([torch.randn(*query, 5, 8), torch.randn(*key, 8, 7).mT, torch.randn(*key, 7, 3)])


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}])
def test_empty_tensors(sizes):
    assert not any(each.any() for each in results(attention, draw(**sizes), enable_gqa=True))


def test_nan_reaches_only_the_queries_that_see_it():
    query, key, value = draw(9, 9, (1, 1), batch=1)
    key[0, 0, 5, 0] = torch.nan
    output = attention(query, key, value, is_causal=True)
    assert output[0, 0].isnan().any(1).tolist() == [False] * 5 + [True] * 4


@pytest.mark.usefixtures("backend")
def test_dropout_and_its_gradients_match_the_formula():
    tensors = draw(width=8, value_width=8)
    torch.manual_seed(1)
    actual = results(attention, tensors, dropout_p=0.3, enable_gqa=True, scale=0.2)
    torch.manual_seed(1)
    options = (None, torch.randint(2**62, ()), 0.2, False, 0, 0.3)
    expected = results(lambda *each: formula(*each, *options), [x.double() for x in tensors])
    assert_accurate(actual, expected, 2)


def test_dropout_is_independent_and_unbiased():
    zeros, identity = torch.zeros(2, 2, 128, 128), torch.eye(128).expand(2, 2, -1, -1)
    kept = torch.stack([attention(zeros, zeros, identity, dropout_p=0.25) for _ in range(2)]) * 128
    assert kept.mean() == pytest.approx(1, abs=0.01)
    for dimension in range(5):
        assert abs(((kept - 1) * (kept - 1).roll(1, dimension)).mean()) < 0.005
    assert not attention(zeros, zeros, identity, dropout_p=1).any()


def test_checkpointing_drops_the_same_weights():
    def dropping(*tensors):
        return attention(*tensors, dropout_p=0.5, enable_gqa=True).square()

    tensors, found = draw(9, 9), []
    for function in dropping, lambda *each: checkpoint(dropping, *each, use_reentrant=False):
        torch.manual_seed(1)
        found.append(results(function, tensors))
    assert_same_bits(*found)


# The output is saved, as by torch's kernel, so it cannot be changed in place.
@pytest.mark.parametrize("use", [use for use in USES if use != "in_place"])
def test_each_use_matches_torch(use):
    x = torch.randn(1, 2, 3, 4)
    actual, expected = (
        USES[use](lambda x, each=each: each(x, x.sin(), x.cos(), is_causal=True), x.to(dtype))
        for each, dtype in [(attention, F32), (reference, torch.float64)]
    )
    assert_accurate(actual, expected, slack=4)


def test_the_operator_passes_torchs_checks():
    tensors = [each.requires_grad_() for each in draw(5, 6)]
    arguments = (*tensors, torch.rand(2, 4, 5, 6) < 0.8, torch.tensor(3), 0.3, True, 0, 0.1)
    torch.library.opcheck(torch.ops.pumice.attention_forward.default, arguments)


def test_autocast_and_float64_are_as_in_torch():
    tensors = draw(9, 9, (2, 2))
    with torch.autocast("cpu", BF16):
        output = attention(*tensors)
    assert_same_bits([output], [attention(*(each.to(BF16) for each in tensors))])
    wide = [each.double() for each in tensors]
    torch.testing.assert_close(attention(*wide, window=3), reference(*wide, window=3))


def test_it_saves_nothing_quadratic_and_its_output_needs_no_copy():
    tensors = [each.requires_grad_() for each in draw(300, 300, (2, 2), 8, 8)]
    sizes = saved_by(lambda *each: attention(*each, dropout_p=0.1), *tensors, describe=torch.numel)
    assert max(sizes) == tensors[0].numel()
    assert attention(*tensors).transpose(1, 2).is_contiguous()


def test_the_bits_do_not_depend_on_the_threads():
    tensors, previous, found = draw(), torch.get_num_threads(), []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        found.append(results(attention, tensors, enable_gqa=True, is_causal=True))
    torch.set_num_threads(previous)
    assert_same_bits(*found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"window": 0}, "window"),
        ({"window": 2.0}, "positive int"),
        ({"dropout_p": 1.5}, "dropout_p"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.bool)}, "broadcast"),
        ({"attn_mask": torch.ones(70, 110, dtype=torch.int64)}, "bool"),
        ({"key": torch.zeros(2, 2, 110, 5)}, "features"),
        ({"value": torch.zeros(2, 2, 110, 5, dtype=BF16)}, "one dtype"),
    ],
)
def test_bad_input(change, message):
    arguments = dict(zip(("query", "key", "value"), draw(), strict=True), enable_gqa=True)
    with pytest.raises(ValueError, match=message):
        attention(**arguments | change)


def test_a_scale_that_it_would_not_train_is_refused():
    with pytest.raises(TypeError, match="scale to be a number"):
        attention(*draw(heads=(2, 2)), scale=torch.tensor(2.0, requires_grad=True))

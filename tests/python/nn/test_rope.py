from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nn.row_support import (
    ROUNDING,
    assert_matches_float64,
    assert_threads_change_no_bits,
    saved_by,
    with_gradients,
)
from pumice.nn.functional import rope

each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def reference(x, cos, sin, interleaved=False):
    turned = cos.shape[-1]
    features = torch.arange(turned)
    i, j = features.view(turned // 2, 2).t() if interleaved else features.view(2, turned // 2)
    output = x.clone()
    output[..., i] = x[..., i] * cos[..., i] - x[..., j] * sin[..., i]
    output[..., j] = x[..., j] * cos[..., j] + x[..., i] * sin[..., j]
    return output


def check(x, cos, sin, interleaved=False):
    fixed = {"cos": cos, "sin": sin, "interleaved": interleaved}
    grad = torch.randn(x.shape, device=x.device)
    return assert_matches_float64(partial(rope, **fixed), partial(reference, **fixed), [x], grad)


@each_pairing
@pytest.mark.parametrize("dtype", ROUNDING)
def test_transposed_heads_match_float64(interleaved, dtype, device):
    sizes = [
        (2, 2),
        (7, 0),
        (17, 14),
        (32, 16),
        (64, 64),
        (66, 66),
        (80, 32),
        (100, 62),
        (256, 128),
    ]
    for index, (width, turned) in enumerate([*sizes, (8300, 8200)]):
        x = torch.randn(2, 3, 2, width).to(device, dtype).transpose(1, 2)
        # Unrelated values, so that no half can stand in for the other.
        tables = torch.randn(2, 2, 1, 3, turned).to(device, dtype if index % 2 else torch.float32)
        output, grad = check(x, *tables, interleaved)
        assert (output.dtype, output.stride(), grad.stride()) == (dtype, x.stride(), x.stride())
        assert torch.equal(output[..., turned:], x[..., turned:])


@given(st.data())
def test_any_strides_and_broadcasts(data):
    def strided(shape):
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.integers(1, 2)) for _ in shape]
        base = torch.empty_permuted([a * b for a, b in zip(shape, steps, strict=True)], order)
        return base.normal_()[tuple(slice(None, None, step) for step in steps)]

    def table():
        kept = leading[data.draw(st.integers(0, len(leading))) :]
        return strided([*(data.draw(st.sampled_from([size, 1])) for size in kept), 4])

    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))
    check(strided([*leading, 6]), table(), table(), data.draw(st.booleans()))


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0), (2, 1, 2, 1, 2, 1, 2, 3, 8)])
def test_empty_inputs_and_many_dimensions(shape, device):
    check(torch.randn(shape, device=device), *torch.randn(2, *shape[-2:], device=device))


def test_a_slice_of_a_fused_projection(device):
    query = torch.randn(2, 5, 3, 3, 16, device=device)[:, :, 1].transpose(1, 2)
    output, _ = check(query, *torch.randn(2, 5, 16, device=device))
    assert output.transpose(1, 2).is_contiguous()


def test_bits_do_not_depend_on_the_thread_count():
    x, grad = torch.randn(2, 2, 101, 7, 64).transpose(2, 3)
    turn = partial(rope, cos=torch.randn(2, 1, 101, 64), sin=torch.randn(101, 64))
    assert_threads_change_no_bits(lambda: with_gradients(turn, [x], grad))


def test_only_the_tables_are_saved():
    x, (cos, sin) = torch.randn(3, 8, requires_grad=True), torch.randn(2, 3, 8)
    assert saved_by(lambda: rope(x, cos, sin)) == [cos.data_ptr(), sin.data_ptr()]


@each_pairing
def test_learned_tables_and_second_derivatives(interleaved):
    x, grad, (cos, sin) = torch.randn(2, 3, 10), torch.randn(2, 3, 10), torch.randn(2, 3, 6)
    functions = [partial(each, interleaved=interleaved) for each in (rope, reference)]
    assert_matches_float64(*functions, [x, cos, sin], grad)

    def slope(function, x):
        return torch.autograd.grad(function(x, cos, sin).square().sum(), x, create_graph=True)[0]

    assert_matches_float64(*(partial(slope, each) for each in functions), [x], grad)


def test_opcheck():
    x = torch.randn(2, 5, 3, 8).transpose(1, 2).requires_grad_()
    torch.library.opcheck(torch.ops.pumice.rope_forward, (x, *torch.randn(2, 5, 4), True))


def test_compiled_as_one_graph_for_any_length():
    def turn(x, angles):
        return rope(x.transpose(1, 2), angles.cos(), angles.sin())

    compiled = torch.compile(turn, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in 4, 5:
        angles = torch.randn(length, 8)
        inputs = [torch.randn(2, length, 3, 8)], torch.randn(2, 3, length, 8)
        results = [with_gradients(partial(f, angles=angles), *inputs) for f in (compiled, turn)]
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((3, 8), (3, 5), (3, 5)), "the last size of cos to be even"),
        (((3, 8), (3, 10), (3, 10)), "the last size of cos to be even and at most"),
        (((), (2,), (2,)), "the last size of cos"),
        (((3, 8), (3, 8), (3, 4)), "sin to be of last size 8"),
        (((3, 8), (2, 8), (3, 8)), r"cos to be .* broadcastable to \[3, 8\], got \[2, 8\]"),
        (((3, 8), (3, 8), (1, 3, 8)), "sin to be .* broadcastable"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=f"rope: expected {message}"):
        rope(*map(torch.ones, shapes))


def test_exporting_and_torch_func_use_torchs_operations():
    class Turn(torch.nn.Module):
        def forward(self, x, cos, sin):
            return rope(x, cos, sin, interleaved=True)

    inputs = torch.randn(2, 3, 10), *torch.randn(2, 3, 6)
    exported = torch.export.export(Turn(), inputs)
    assert not any("pumice" in str(node.target) for node in exported.graph.nodes)
    for each in (
        exported.module(),
        torch.fx.symbolic_trace(Turn()),
        torch.vmap(Turn(), (0, None, None)),
    ):
        torch.testing.assert_close(each(*inputs), reference(*inputs, interleaved=True))

import itertools
import math

import pytest
import torch

from accuracy import relative_error
from pumice import _C
from sparse.conv_reference import ALGORITHMS, KINDS, Layer

# Rounding the result once errs by at most half a unit in the last place.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}
INSTRUCTION_SETS = [name for name in _C.cpu_backends() if name != "simt"]


def plane(kind, inputs, outputs, groups=1, shape=(15, 22), **options):
    stride = [1, 1] if kind == "submanifold" else [2, 1]
    return Layer(
        kind, list(shape), [3, 3], stride, [1, 1], [1, 1], inputs, outputs, groups, **options
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_random_geometries_match_dense_float64(kind, dimensions, seed):
    Layer.random(kind, dimensions, seed).check()


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_on_every_back_end(device, kind, dimensions):
    dtype = list(TOLERANCES)[(KINDS.index(kind) + dimensions) % 3]
    layer = Layer.random(kind, dimensions, seed=8)
    layer.density = min(layer.density, 150 / (layer.batch_size * math.prod(layer.fine_shape)))
    layer.check(dtype, TOLERANCES[dtype], device=device)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"),
    [(1, 1, 1), (3, 16, 1), (7, 9, 1), (13, 33, 1), (65, 15, 1), (8, 81, 1), (32, 48, 2),
     (10, 35, 5), (19, 19, 19), (32, 32, 32), (4, 12, 4), (128, 128, 8)],
)  # fmt: skip
def test_widths_around_the_vectors_and_panels(backend, device, dtype, inputs, outputs, groups):
    shape = (4, 5 if groups > 2 else 17) if backend == "simt" else (15, 22)
    layer = plane("submanifold", inputs, outputs, groups, shape, density=0.45)
    layer.check(dtype, TOLERANCES[dtype], device=device)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(128, 128, 1), (72, 136, 1), (24, 384, 3), (192, 24, 3)]
)
def test_widths_around_the_tiles(device, dtype, inputs, outputs, groups):
    layer = Layer("submanifold", [20], [3], [1], [1], [1], inputs, outputs, groups, density=0.7)
    layer.check(dtype, TOLERANCES[dtype], device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_sixteen_bit_results_are_rounded_once(device, kind, dtype):
    layer = plane(kind, 24, 24, shape=(7, 11))
    # Whole numbers, whose sums float32 holds in any order and 16 bits do not.
    tensors = [(30 * each.detach()).round() for each in layer.draw(dtype, device)]
    exact = layer.reference(*(each.cpu().double() for each in tensors))[0]
    assert not torch.equal(exact.to(dtype).double(), exact)
    for algorithm in ALGORITHMS:
        output = layer.sparse(*tensors, algorithm=algorithm).features
        assert torch.equal(output.cpu(), exact.to(dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_enough_rows_for_many_tasks(kind):
    plane(kind, 3, 5, shape=(190, 230), density=0.45).check()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("backend", INSTRUCTION_SETS[:2], indirect=True)
@pytest.mark.parametrize(("inputs", "outputs"), [(66, 70), (256, 36)])
def test_wide_layers_of_many_rows(backend, dtype, inputs, outputs):
    layer = plane("submanifold", inputs, outputs, shape=(25, 30), density=0.45)
    layer.check(dtype, TOLERANCES[dtype], ["pair_lists"])


def ordinary(features, weight):
    pass


def an_outlier_that_weights_ignore(features, weight):
    features[:, 3] *= 3000
    weight[:, 3] = 0


def an_outlier_in_a_few_rows(features, weight):
    features[::150, 3] = 1e6
    weight[:, 3] = 0


def a_large_weight_on_a_dead_channel(features, weight):
    features[:, 3] = 0
    weight[5, 3] = 3000


def equal_rows_and_taps(features, weight):
    features.copy_(features[:1].clone())
    features[:, 3] = 40
    weight.copy_(weight[..., :1, :1].clone())
    weight[:, 3] = 0


def rows_of_every_size(features, weight):
    features *= 2.0 ** torch.randint(-110, 110, (len(features), 1))


# Some processors multiply such layers in integers, which keep only the large values of a row exact.
@pytest.mark.parametrize(
    "change",
    [
        ordinary,
        an_outlier_that_weights_ignore,
        an_outlier_in_a_few_rows,
        a_large_weight_on_a_dead_channel,
        equal_rows_and_taps,
        rows_of_every_size,
    ],
)
@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
def test_wide_bfloat16_layers_err_hardly_more_than_rounding(backend, change):
    layer = plane("submanifold", 36, 41, shape=(17, 19), density=0.9, bias=False)
    tensors = [each.detach() for each in layer.draw(torch.bfloat16)]
    change(*tensors)
    exact = layer.reference(*(each.double() for each in tensors))[0]
    error = layer.sparse(*tensors).features.double() - exact
    assert error.norm() <= 1.07 * (exact.bfloat16().double() - exact).norm()
    for axis in 0, 1:
        assert (error.norm(dim=axis) <= 2**-8 * exact.norm(dim=axis)).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
def test_wide_bfloat16_layers_pass_on_what_is_not_finite(backend, value):
    layer = plane("submanifold", 32, 32, shape=(17, 19), density=0.9)
    features, weight, bias = (each.detach() for each in layer.draw(torch.bfloat16))
    features[5, 4] = value
    actual = layer.sparse(features, weight, bias).features
    expected = layer.sparse(features.float(), weight.float(), bias.float()).features
    assert not expected.isfinite().all()
    torch.testing.assert_close(actual.float(), expected, rtol=2**-8, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
def test_wide_bfloat16_bits_do_not_depend_on_the_thread_count(backend):
    layer = plane("submanifold", 32, 32, shape=(17, 19), density=0.9)
    tensors = [each.detach() for each in layer.draw(torch.bfloat16)]
    an_outlier_in_a_few_rows(*tensors[:2])
    previous = torch.get_num_threads()
    results = []
    try:
        for threads in 1, 5:
            torch.set_num_threads(threads)
            results.append(layer.sparse(*tensors).features)
    finally:
        torch.set_num_threads(previous)
    assert torch.equal(*results)


def test_bfloat16_features_may_start_at_an_odd_element():
    layer = plane("submanifold", 18, 20)
    tensors = layer.draw(torch.bfloat16)

    def results(arrange):
        y = layer.sparse(*map(arrange, tensors)).features
        return y, *torch.autograd.grad(y, tensors, arrange(y.detach()))

    def shifted(tensor):
        return torch.nn.functional.pad(tensor.flatten(), (1, 0))[1:].view_as(tensor)

    assert all(map(torch.equal, results(shifted), results(torch.clone)))


@pytest.mark.parametrize("kind", ["submanifold", "transposed"])
@pytest.mark.parametrize("groups", [1, 8])
def test_enough_rows_for_many_blocks(device, kind, groups):
    layer = plane(kind, 8, 8, groups, shape=(23, 30), density=0.45)
    layer.check(torch.bfloat16, TOLERANCES[torch.bfloat16], device=device)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_more_taps_than_a_mask_has_bits(device, dtype):
    layer = Layer("submanifold", [5, 6, 8], [5, 5, 5], [1] * 3, [2] * 3, [1] * 3, 3, 9)
    layer.check(dtype, TOLERANCES[dtype], device=device)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_rows(device, kind, algorithm, groups):
    layer = plane(kind, 4, 4, groups, density=0)
    tensors = layer.draw(torch.float16, device)
    output = layer.sparse(*tensors, algorithm=algorithm).features
    assert output.shape == (0, 4)
    for grad, tensor in zip(torch.autograd.grad(output.sum(), tensors), tensors, strict=True):
        assert torch.equal(grad, torch.zeros_like(tensor))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "widths", "dtype"),
    [
        ((190, 230), (5, 6), torch.float32),
        ((13, 17), (5, 6), torch.float32),
        ((13, 17), (16, 48), torch.float32),
        ((70, 80), (16, 6), torch.bfloat16),
    ],
)
def test_bits_do_not_depend_on_the_thread_count(kind, algorithm, shape, widths, dtype):
    layer = plane(kind, *widths, shape=shape, density=0.45)
    tensors = layer.draw(dtype)
    previous = torch.get_num_threads()
    results = []
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            y = layer.sparse(*tensors, algorithm=algorithm)
            grads = torch.autograd.grad(y.features, tensors, y.features.detach())
            results.append([y.indices, y.features, *grads])
    finally:
        torch.set_num_threads(previous)
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(device, kind, algorithm):
    layer = plane(kind, 4, 6, groups=2, shape=(5, 7))
    tensors = layer.draw(device=device)
    exact = [each.detach().cpu().double().requires_grad_() for each in tensors]

    def penalty_gradients(output, inputs):
        grads = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), inputs)

    actual = penalty_gradients(layer.sparse(*tensors, algorithm=algorithm).features, tensors)
    expected = penalty_gradients(layer.reference(*exact)[0], exact)
    assert max(map(relative_error, actual, expected)) < 1e-5


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_nan_reaches_only_its_neighbours_and_its_group(device, algorithm):
    layer = plane("submanifold", 6, 10, groups=2)
    features, weight, bias = (each.detach() for each in layer.draw(device=device))
    features[5, 4] = torch.nan
    near = (layer.indices[:, 1:] - layer.indices[5, 1:]).abs().amax(1) <= 1
    near &= layer.indices[:, 0] == layer.indices[5, 0]
    output = layer.sparse(features, weight, bias, algorithm=algorithm).features
    assert torch.equal(output.isnan().cpu(), near[:, None] & (torch.arange(10) >= 5))


def test_tensors_of_any_strides(device):
    layer = plane("strided", 6, 10, groups=2, shape=(9, 11))
    tensors = layer.draw(device=device)

    def scattered(tensor):
        reverse = list(range(tensor.ndim))[::-1]
        return torch.stack([tensor.permute(reverse)] * 2, -1)[..., 0].permute(reverse)

    def results(arrange):
        y = layer.sparse(*map(arrange, tensors)).features
        return y, *torch.autograd.grad(y, tensors, arrange(y.detach()))

    expected = results(torch.clone)
    layer.indices = scattered(layer.indices)
    assert all(map(torch.equal, results(scattered), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(21, 83, 1), (38, 34, 2)])
def test_any_axis_of_the_weight_may_be_the_contiguous_one(device, dtype, inputs, outputs, groups):
    layer = plane("strided", inputs, outputs, groups=groups, shape=(5, 6))
    features, weight, bias = (each.to(dtype) for each in layer.draw(device=device))

    def results(order):
        dimensions = [axis for axes in order for axis in axes]
        arranged = torch.empty_permuted(weight.shape, dimensions, dtype=dtype, device=device)
        y = layer.sparse(features, arranged.copy_(weight), bias).features
        return y, *torch.autograd.grad(y, (features, weight), y.detach())

    expected, *others = map(results, itertools.permutations([(0,), (1,), (2, 3)]))
    exact = [each.detach().cpu().double() for each in (features, weight, bias)]
    assert relative_error(expected[0], layer.reference(*exact)[0]) < 2**-8
    for other in others:
        assert all(map(torch.equal, other, expected))

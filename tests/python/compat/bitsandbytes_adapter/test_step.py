import copy

import pytest
import torch

from compat.bitsandbytes_adapter.support import (
    adam_direction,
    assert_near,
    assert_same,
    clipped,
    decoded,
    step_with,
)
from pumice.compat._bitsandbytes import optim

# block_wise and the block size that it means
LAYOUTS = [(None, 256), (True, 2048), (False, 0)]


@pytest.mark.parametrize(
    ("name", "peer", "options"),
    [
        ("Adam", "AdamW", {}),
        ("AdamW", "AdamW", {"amsgrad": True, "betas": (0.9, 0.5)}),
        ("SGD", "SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", "SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("RMSprop", "RMSprop", {}),
        ("RMSprop", "RMSprop", {"momentum": 0.5, "alpha": 0.9}),
        ("Adagrad", "Adagrad", {}),
    ],
)
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-5), (8, 0.05)])
@pytest.mark.parametrize("group", [{}, {"maximize": True}])
def test_options_work_as_in_torch(name, peer, options, bits, tolerance, group):
    options = {"lr": 0.1, "weight_decay": 0.3} | options
    weight = torch.randn(4100)
    expected = weight.double()
    ours = getattr(optim, name)([{"params": [weight], **group}], optim_bits=bits, **options)
    theirs = getattr(torch.optim, peer)([{"params": [expected], **group}], **options)
    for gradient in torch.randn(30, 4100):
        step_with(ours, gradient)
        step_with(theirs, gradient)
    assert_near(weight, expected, tolerance)


def test_a_group_may_name_its_momentum_as_in_torch():
    weight = torch.zeros(1)
    optimizer = optim.SGD([{"params": [weight], "momentum": 0.5}], lr=1, momentum=0.9)
    for _ in range(2):
        step_with(optimizer, torch.ones(1))
    assert weight == -2.5


@pytest.mark.parametrize("bias_correction", [True, False])
@pytest.mark.parametrize("adam_w_mode", [True, False])
def test_lamb_clips_adams_direction(bias_correction, adam_w_mode):
    weight = torch.randn(300)
    expected, mean, square = weight.double(), *torch.zeros(2, 300, dtype=torch.float64)
    options = {"bias_correction": bias_correction, "adam_w_mode": adam_w_mode}
    optimizer = optim.LAMB([weight], 0.1, weight_decay=0.2, max_unorm=0.5, **options)
    for step, gradient in enumerate(torch.randn(20, 300), 1):
        step_with(optimizer, gradient)
        coupled = gradient + (0 if adam_w_mode else 0.2 * expected)
        direction = adam_direction(mean, square, coupled, step if bias_correction else torch.inf)
        decay = 0.2 * expected if adam_w_mode else 0
        expected -= 0.1 * (clipped(direction, expected, 0.5) + decay)
    assert_near(weight, expected, 1e-5)
    assert_near(optimizer.state[weight]["unorm_vec"][0], direction.square().sum(), 1e-4)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("LARS", {}, 1e-5),
        ("PytorchLARS", {}, 1e-5),
        ("LARS8bit", {}, 0.05),
        ("LARS8bit", {"block_wise": None}, 0.05),
    ],
)
def test_lars_clips_its_momentum(name, options, tolerance):
    weight = torch.randn(4100)
    start, expected, momentum = weight.double(), weight.double(), 0
    optimizer = getattr(optim, name)([weight], 1.0, 0.9, weight_decay=0.1, **options)
    for gradient in torch.randn(10, 4100):
        step_with(optimizer, gradient)
        momentum = 0.9 * momentum + gradient + 0.1 * expected
        expected -= clipped(momentum, expected, 0.02)
    assert_near(weight - start, expected - start, tolerance)


def test_an_all_zero_tensor_moves_under_max_unorm():
    weight = torch.zeros(5)
    step_with(optim.LAMB([weight]), torch.ones(5))
    assert (weight < 0).all()


@pytest.mark.parametrize(("block_wise", "block_size"), LAYOUTS)
@pytest.mark.parametrize("count", [1, 255, 257, 2048, 2049, 33_001])
def test_codes_are_the_levels_either_side_of_the_exact_moments(
    device, block_wise, block_size, count
):
    weight = torch.zeros(count, device=device)
    optimizer = optim.Adam8bit([weight], lr=1, min_8bit_size=1, block_wise=block_wise)
    state = optimizer.state[weight]
    moments = torch.zeros(2, count, dtype=torch.float64)
    for step in (1, 2):
        # Every decade of the tables, and the negative end, which has no level at -1.
        gradient = torch.randn(count) * 10 ** (-7 * torch.rand(count))
        weight.zero_()
        step_with(optimizer, gradient)
        assert_near(-weight, adam_direction(*moments, gradient, step), 1e-5)
        for number, exact in enumerate(moments, 1):
            blocks = exact.split(block_size or count)
            scales = state[f"absmax{number}" if block_size else f"max{number}"].cpu()
            assert_near(scales, torch.stack([block.abs().max() for block in blocks]), 1e-6)
            ratios = torch.cat([block / block.abs().max() for block in blocks])
            table, codes = state[f"qmap{number}"].cpu().double(), state[f"state{number}"].cpu()
            slack = 1e-5 * ratios.abs() + 1e-7
            assert (codes >= torch.searchsorted(table, ratios - slack) - 1).all()
            assert (codes <= torch.searchsorted(table, ratios + slack)).all()
            exact.copy_(decoded(state, number, block_size))
    assert type(state["step"]) is int


@pytest.mark.parametrize("block_wise", [None, True, False])
@pytest.mark.parametrize("name", ["Adam8bit", "RMSprop8bit"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_element_harms_no_other(device, block_wise, name, bad):
    gradients, weights = torch.randn(3, 4100), []
    for value in (bad, 0):
        gradients[0, 7] = value
        gradients[1:, 7] = 0
        weights.append(torch.zeros(4100, device=device))
        optimizer = getattr(optim, name)([weights[-1]], block_wise=block_wise)
        for gradient in gradients:
            step_with(optimizer, gradient)
        weights[-1][7] = 0
    assert torch.equal(*weights)
    assert weights[0].count_nonzero() == 4099


@pytest.mark.parametrize("block_wise", [None, True, False])
@pytest.mark.parametrize("name", ["Adam8bit", "Lion8bit", "RMSprop8bit", "Adagrad8bit"])
def test_weights_without_gradient_stay_still(device, block_wise, name, backend):
    weight = torch.zeros(300, device=device)
    optimizer = getattr(optim, name)([weight], min_8bit_size=1, block_wise=block_wise)
    for gradient in torch.randn(10 if backend == "simt" else 500, 300):
        gradient[::2] = 0
        step_with(optimizer, gradient)
    assert not weight[::2].any()
    assert weight[1::2].any()


def test_second_moments_decay(manager):
    weights = torch.zeros(4, 4096)
    *coded, _ = rows = weights.unbind()
    for row, (block_wise, _) in zip(coded, LAYOUTS, strict=True):
        manager.override_config(row, key_value_dict={"optim_bits": 8, "block_wise": block_wise})
    optimizer = optim.Adam(rows)
    for step in range(1, 8501):
        gradient = 0.01 * torch.randn(4096)
        if step >= 500:
            gradient[::2] /= 100
        weights.zero_()
        step_with(optimizer, *4 * [gradient])
        if step in (3500, 8500):
            sizes = weights.view(4, -1, 2).abs().median(dim=1).values
            assert ((sizes[:3] / sizes[3] - 1).abs() < 0.15).all()
    assert all(optimizer.state[row]["state2"].dtype == torch.uint8 for row in coded)


def test_a_small_gradient_keeps_a_divisor_in_the_signed_table(device):
    weight, gradient = torch.zeros(4096, device=device), torch.full((4096,), 1e-6)
    gradient[::256] = 1
    optimizer = optim.RMSprop8bit([weight])
    step_with(optimizer, gradient)
    assert (decoded(optimizer.state[weight], 1) > 0).all()


def test_strides_change_nothing(device):
    plain = torch.randn(70, 61, device=device)
    turned = plain.t().contiguous().t()
    for weight in (plain, turned):
        torch.manual_seed(1)
        optimizer = optim.AdamW8bit([weight], block_wise=True)
        for gradient in torch.randn(3, 61, 70, device=device):
            weight.grad = gradient.t() if weight is turned else gradient.t().contiguous()
            optimizer.step()
    assert torch.equal(plain, turned)
    assert not turned.is_contiguous()


def test_small_steps_move_bf16_weights():
    weight = torch.ones(4096, dtype=torch.bfloat16)
    optimizer = optim.Adam8bit([weight], lr=1e-4)
    for _ in range(100):
        step_with(optimizer, torch.ones(4096))
    assert weight.float().mean() == pytest.approx(0.99, abs=1e-3)


def test_skip_zeros_keeps_weight_and_state():
    weight = torch.ones(2)
    optimizer = optim.optimizer.Optimizer2State("adam", [weight], weight_decay=1, skip_zeros=True)
    step_with(optimizer, torch.ones(2))
    state = optimizer.state[weight]
    before = torch.stack([weight, state["state1"], state["state2"]])
    step_with(optimizer, torch.tensor([0.0, 1.0]))
    same = torch.stack([weight, state["state1"], state["state2"]]) == before
    assert same.tolist() == 3 * [[True, False]]


def test_percentile_clipping_limits_each_tensor_by_its_own_history():
    weights = [torch.zeros(1), torch.zeros(1)]
    optimizer = optim.SGD(weights, lr=1, momentum=0.5, percentile_clipping=5)
    step_with(optimizer, torch.tensor([2.0]), torch.tensor([20.0]))
    step_with(optimizer, torch.tensor([8.0]), torch.tensor([8.0]))
    assert torch.cat(weights).tolist() == [-2 - (1 + 2), -20 - (10 + 8)]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_skipped_step_changes_nothing(device, steps_before, manager):
    weights = [torch.ones(4096, device=device) for _ in range(2)]
    optimizer = optim.AdamW8bit(weights, percentile_clipping=5, block_wise=False)
    gradients = torch.randn(2, 4096)
    for _ in range(steps_before):
        step_with(optimizer, *gradients)
    before = copy.deepcopy((optimizer.state_dict(), torch.stack(weights)))
    manager.override_config(weights[0], "optim_bits", 32)
    gradients[1, 5] = torch.inf
    step_with(optimizer, *gradients)
    assert_same(optimizer.state_dict(), before[0])
    assert_same(torch.stack(weights), before[1])


@pytest.mark.parametrize("fault", ["sparse", "float64", "lr", "override"])
def test_bad_input_changes_nothing(fault, manager):
    weights = [torch.ones(4096), torch.ones(3), torch.ones(3)]
    optimizer = optim.AdamW8bit([{"params": [weight]} for weight in weights])
    weights[0].grad = torch.ones(4096)
    optimizer.step()
    if fault == "float64":
        weights[2].data = weights[2].double()
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    if fault == "sparse":
        weights[2].grad = weights[2].grad.to_sparse()
    elif fault == "lr":
        optimizer.param_groups[2]["lr"] = -1
    elif fault == "override":
        manager.override_config(weights[2], "lr", "fast")
    before = copy.deepcopy((optimizer.state_dict(), torch.cat(weights)))
    with pytest.raises(ValueError, match=f"AdamW8bit: .*{fault.replace('override', 'lr')}"):
        optimizer.step()
    assert_same(optimizer.state_dict(), before[0])
    assert_same(torch.cat(weights), before[1])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "AdEMAMix8bit"])
def test_paged_state_lives_in_pinned_memory_and_gives_the_same_bits(name):
    weights = [torch.zeros(100_001, device="cuda") for _ in range(2)]
    plain, paged = getattr(optim, name)(weights[:1]), getattr(optim, f"Paged{name}")(weights[1:])
    for gradient in torch.randn(3, 100_001):
        step_with(plain, gradient)
        step_with(paged, gradient)
        assert paged.state[weights[1]]["state1"].is_pinned()
        paged.load_state_dict(paged.state_dict())
    assert torch.equal(*weights)

"""8-bit state: its size, its rounding, and how closely it tracks 32 bits."""

import pytest
import torch

from optim.support import (
    ADAMW,
    CLASSES,
    SHAPES,
    Case,
    assert_identical,
    change_error,
    copies,
    each,
    gradient,
    parameters_of,
    train,
    weights,
)

SIZE = 4096


def moments_of(optimizer):
    """The first parameter's, decoded."""
    state = optimizer.torch_state_dict()["state"][0]
    return {name: values.cpu() for name, values in state.items() if name != "step"}


@pytest.mark.parametrize("size", [4096, 4098, 100_000])
@pytest.mark.parametrize(("state_bits", "most"), [(8, 2.07), (4, 1.07)])
def test_the_bytes_of_adams_state(size, state_bits, most):
    (state,) = train(ADAMW.build(weights([(size,)]), state_bits=state_bits), 1).state.values()
    assert sum(each.untyped_storage().nbytes() for each in state.values()) <= most * size


def test_small_tensors_and_32_bit_groups_keep_float32_state(device):
    small, large, chosen = weights([(4095,), (4096,), (4096,)], device, torch.bfloat16)
    groups = [{"params": [small, large]}, {"params": [chosen], "state_bits": 32}]
    state = train(ADAMW.build(groups), 1).state
    assert state[small]["exp_avg"].dtype == state[chosen]["exp_avg"].dtype == torch.float32
    assert {name: each.dtype for name, each in state[large].items()} == {
        "step": torch.int64,
        "exp_avg_codes": torch.int8,
        "exp_avg_scales": torch.float32,
        "exp_avg_sq_codes": torch.uint8,
        "exp_avg_sq_scales": torch.float32,
    }


@each(CLASSES)
def test_a_step_is_the_32_bit_step_from_the_decoded_state(case, device):
    coded = train(case.build(weights(device=device)), 3)
    plain = case.build(copies(parameters_of(coded)), state_bits=32)
    plain.load_state_dict(coded.torch_state_dict())
    before = copies(parameters_of(coded))
    train(coded, 1, first=3)
    train(plain, 1, first=3)
    assert change_error(parameters_of(coded), parameters_of(plain), before) < 1e-5
    exact, found = moments_of(plain), moments_of(coded)
    for moments in (exact, found):
        if "exp_avg_sq" in moments:
            # That is what is stored.
            moments["exp_avg"] /= moments["exp_avg_sq"].sqrt()
    for name, values in found.items():
        if name in ("exp_avg_sq", "square_avg", "variance"):
            # Roots that span under 16 binades have 16 levels in each.
            assert (values / exact[name]).sqrt().log2().abs().max() <= 1.5 / 16, name
        else:
            # The coarsest steps are about 1/64 of a block's largest value.
            assert (values - exact[name]).abs().max() <= exact[name].abs().max() / 60, name


@each(CLASSES)
def test_tracks_32_bits(case, device):
    coded, plain = weights(device=device), weights(device=device)
    state = train(case.build(coded), 20).state[coded[0]]
    assert any(name.endswith("_codes") for name in state)
    train(case.build(plain, state_bits=32), 20)
    # Lion takes signs, so a small error either vanishes or becomes a whole step.
    assert change_error(coded, plain, weights()) < (0.1 if case.name == "Lion" else 0.03)


@each([Case(case.name, **case.settings | {"weight_decay": 0}) for case in CLASSES])
def test_weights_whose_gradient_is_zero_do_not_move(case, backend, device):
    (weight,) = weights([(SIZE,)], device)
    (start,) = copies([weight])
    optimizer = case.build([weight])
    for step in range(500 if case.name == "AdamW" and backend != "simt" else 10):
        weight.grad = gradient(SIZE, step).to(device)
        weight.grad[::2] = 0
        optimizer.step()
    assert_identical(weight[::2], start[::2])
    assert (weight[1::2] != start[1::2]).float().mean() > 0.7
    if case.name != "Adagrad":
        assert not any(values[::2].any() for values in moments_of(optimizer).values())


@each(CLASSES)
@pytest.mark.parametrize("state_bits", [8, 32])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_non_finite_gradient_spares_the_rest_of_its_block(case, state_bits, poison, device):
    results = []
    for value in (poison, 0):
        (weight,) = weights([(SIZE,)], device)
        optimizer = train(case.build([weight], state_bits=state_bits), 1)
        weight.grad[300] = value
        optimizer.step()
        train(optimizer, 2, first=1)
        results.append(weight[torch.arange(SIZE) != 300])
    (start,) = weights([(SIZE,)])
    assert change_error(*results, start[torch.arange(SIZE) != 300]) < 0.02
    if state_bits == 8:
        assert all(values.isfinite().all() for values in moments_of(optimizer).values())


@each([Case("SGD", momentum=0.9), Case("AdamW", weight_decay=0), Case("Lion", betas=(0.9, 0.9))])
@pytest.mark.parametrize("stopped", [slice(None), slice(None, None, 2)], ids=["all", "half"])
def test_momentum_decays_to_zero_when_gradients_stop(case, stopped):
    (weight,) = weights([(SIZE,)])
    optimizer = train(case.build([weight]), 5)
    weight.grad[stopped] = 0
    for _ in range(1000):
        optimizer.step()
    momentum = next(iter(moments_of(optimizer).values()))
    assert not momentum[stopped].any()


@pytest.mark.parametrize("size", [1e-12, 1e15])
def test_gradients_of_extreme_size(size, device):
    coded, plain = weights(device=device), weights(device=device)
    for parameters, state_bits in ((coded, 8), (plain, 32)):
        optimizer = ADAMW.build(parameters, eps=0, state_bits=state_bits)
        for step in range(4):
            parameters[0].grad = size * gradient(SHAPES[0], step).to(device)
            optimizer.step()
    assert change_error(coded, plain, weights()) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_optimizer_that_is_made_anew_does_not_repeat_its_noise(dtype):
    weight = torch.ones(SIZE, dtype=dtype)
    weight.grad = torch.ones_like(weight)
    lr = torch.finfo(dtype).eps / 80
    for _ in range(200):
        optimizer = Case("SGD", lr=lr).build([weight])
        for _ in range(5):
            optimizer.step()
    # One optimizer moves each weight by 25 values, give or take 5.
    moves = (1 - weight.float()) / (torch.finfo(dtype).eps / 2)
    assert moves.min() > 0
    assert (moves.mean(), moves.std()) == pytest.approx((25, 5), abs=1)

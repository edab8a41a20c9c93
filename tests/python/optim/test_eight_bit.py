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
    draw,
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


@pytest.mark.parametrize("size", [4096, 4097, 100_000])
def test_adams_state_takes_at_most_2_1_bytes_a_weight(size):
    (state,) = train(ADAMW.build(weights([(size,)])), 1).state.values()
    assert sum(each.untyped_storage().nbytes() for each in state.values()) <= 2.1 * size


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
    exact = moments_of(plain)
    for name, values in moments_of(coded).items():
        # The coarsest steps of either code are about 1/64 of a block's largest value.
        assert (values - exact[name]).abs().max() <= exact[name].abs().max() / 60, name


@each(CLASSES)
def test_tracks_32_bits(case, device):
    coded, plain = weights(device=device), weights(device=device)
    train(case.build(coded), 20)
    train(case.build(plain, state_bits=32), 20)
    # Lion takes signs, so a small error either vanishes or becomes a whole step.
    assert 0 < change_error(coded, plain, weights()) < (0.1 if case.name == "Lion" else 0.03)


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


def step_size_ratios(case, gradient_at, moments):
    """At each of `moments`, the median over each half of the weights of 8 bits' step over 32's."""
    coded, plain = (torch.zeros(SIZE) for _ in range(2))
    optimizer = case.build([{"params": [coded]}, {"params": [plain], "state_bits": 32}])
    ratios = []
    for step in range(1, max(moments) + 1):
        coded.grad = plain.grad = gradient_at(step)
        if step in moments:
            coded.zero_()
            plain.zero_()
        optimizer.step()
        if step in moments:
            ratios += [coded[h::2].abs().median() / plain[h::2].abs().median() for h in (0, 1)]
    return torch.stack(ratios)


def shrinking(step):
    values = 0.01 * gradient(SIZE, step)
    if step >= 500:
        values[::2] /= 100
    return values


def test_the_second_moment_follows_gradients_that_shrink():
    ratios = step_size_ratios(Case("AdamW", weight_decay=0), shrinking, (3500, 8500))
    assert (ratios - 1).abs().max() < 0.15, ratios


def uneven(step):
    """Sizes differ by two decades within a block, and each gradient has a mean."""
    return torch.logspace(-4, -2, 64).repeat(SIZE // 64) * (gradient(SIZE, step) + draw(SIZE, 0))


# Rounding is unbiased, but a long memory piles its noise up. That raises AMSGrad's maximum (steps
# are 0.88 of 32 bits' at the end) and blurs AdEMAMix's slow mean (0.80). Neither may get worse.
KNOWN_SHORTFALLS = {("Adam-amsgrad", uneven): 0.85, ("AdEMAMix-weight_decay", shrinking): 0.75}


@pytest.mark.slow
@pytest.mark.parametrize("gradient_at", [shrinking, uneven])
@each(
    [
        Case("Adam"),
        Case("Adam", amsgrad=True),
        Case("RMSprop"),
        Case("RMSprop", centered=True, momentum=0.9),
        Case("Adagrad"),
        Case("AdEMAMix", weight_decay=0),
        Case("SGD", momentum=0.99),
    ]
)
def test_steps_keep_their_size_over_a_long_run(case, gradient_at):
    ratios = step_size_ratios(case, gradient_at, (1000, 3500, 8500))
    assert ratios.min() > KNOWN_SHORTFALLS.get((case.label, gradient_at), 0.9), ratios
    assert ratios.max() < 1.1, ratios


@pytest.mark.parametrize("size", [1e-12, 1e15])
def test_gradients_of_extreme_size(size, device):
    coded, plain = weights(device=device), weights(device=device)
    for parameters, state_bits in ((coded, 8), (plain, 32)):
        optimizer = ADAMW.build(parameters, eps=0, state_bits=state_bits)
        for step in range(4):
            parameters[0].grad = size * gradient(SHAPES[0], step).to(device)
            optimizer.step()
    assert change_error(coded, plain, weights()) < 0.03


@pytest.mark.slow
def test_ademamix_drifts_little_further_than_with_32_bits_once_gradients_stop():
    coded, plain = (torch.zeros(SIZE) for _ in range(2))
    groups = [{"params": [coded]}, {"params": [plain], "state_bits": 32}]
    optimizer = Case("AdEMAMix", weight_decay=0).build(groups)
    for step in range(4000):
        coded.grad = plain.grad = 0.01 * gradient(SIZE, step)
        coded.grad[::2] *= step < 100
        optimizer.step()
    assert 0.9 < coded[::2].norm() / plain[::2].norm() < 1.5

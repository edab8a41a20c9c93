"""Default state takes steps of the size that 32-bit state takes, whatever the gradients."""

import math
import random

import pytest
import torch

import pumice.optim
from optim.support import Case, draw, each

SIZE = 4096
PLACES = torch.arange(SIZE)
SAMPLES = draw(1 << 18, 0)
ADAMW = Case("AdamW", weight_decay=0)
ADEMAMIX = Case("AdEMAMix", weight_decay=0)
AMSGRAD = Case("Adam", amsgrad=True)
RULES = [
    ADAMW,
    Case("Adam", betas=(0.95, 0.95)),
    AMSGRAD,
    Case("RMSprop"),
    Case("RMSprop", centered=True, momentum=0.9),
    Case("Adagrad"),
    ADEMAMIX,
    Case("SGD", momentum=0.99),
    Case("Lion"),
]


class Race:
    """The same gradients for a coded state and a 32-bit one. Neither rule reads its weights."""

    def __init__(self, case, seed=0, **settings):
        self.coded, self.plain = torch.zeros(SIZE), torch.zeros(SIZE)
        groups = [{"params": [self.coded], **settings}, {"params": [self.plain], "state_bits": 32}]
        self.optimizer, self.starts = case.build(groups), random.Random(seed)

    def run(self, steps, sizes, mean=0.0):
        """Gradients are normal, times `sizes`."""
        for _ in range(steps):
            start = self.starts.randrange(len(SAMPLES) - SIZE)
            self.coded.grad = self.plain.grad = (SAMPLES[start : start + SIZE] + mean) * sizes
            self.optimizer.step()
        return self

    def steps(self, count, sizes, mean=0.0):
        """Both sides' next steps, as [side, count, element]."""
        taken = []
        for _ in range(count):
            self.coded.zero_(), self.plain.zero_()
            self.run(1, sizes, mean)
            taken.append(torch.stack([self.coded, self.plain]).double())
        return torch.stack(taken, dim=1)

    def expect_alike(self, sizes, parts=(slice(None),), mean=0.0, within=0.1):
        steps = self.steps(20, sizes, mean)
        for part in parts:
            coded, plain = steps[:, :, part].abs()
            ratios = coded.norm() / plain.norm(), coded.median() / plain.median()
            assert ratios == pytest.approx((1, 1), abs=within), "of the RMS and the median step"


def sizes(chosen, there, elsewhere):
    return torch.where(chosen, float(there), float(elsewhere))


def fitted_loss(optimizer_class):
    torch.manual_seed(0)
    model, target = torch.nn.Linear(64, 64), torch.randn(64, 64) / 8
    gains = sizes(torch.arange(64) == 0, 1e5, 1)
    model.weight.data /= gains
    optimizer = optimizer_class(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2000)
    for _ in range(2000):
        inputs = torch.randn(256, 64)
        loss = (model(inputs * gains) - inputs @ target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return loss.item()


def test_a_layer_learns_although_one_input_is_huge():
    assert fitted_loss(pumice.optim.AdamW) < 1.25 * fitted_loss(torch.optim.AdamW) < 0.05


@each(RULES)
@pytest.mark.parametrize("smaller", [1e3, 1e4, 1e12])
def test_small_gradients_beside_large_ones(case, smaller):
    large = PLACES % 4 == 0
    spread = sizes(large, math.sqrt(smaller), 1 / math.sqrt(smaller))
    Race(case).run(300, spread).expect_alike(spread, (large, ~large))


def test_a_mean_that_outlasts_its_divisor():
    race, rare = Race(Case("Adam", betas=(0.99, 0.95))), PLACES % 2 == 0
    paused = sizes(rare, 0, 1)
    race.run(1, 1.0).run(300, paused).expect_alike(paused, (rare, ~rare))


@each([Case("Adam", betas=(0.5, 0.5), eps=0), Case("RMSprop", alpha=0.5, eps=0)])
def test_a_divisor_that_decays_to_nothing_without_eps(case):
    race = Race(case).run(5, 1.0).run(200, sizes(PLACES % 2 == 0, 0, 1))
    assert race.coded.isfinite().all()


def test_lion_carries_a_small_gradients_mean_as_far():
    small = PLACES % 4 != 0
    race = Race(Case("Lion")).run(300, sizes(small, 1e-6, 1), mean=0.1)
    assert race.coded[small].mean() / race.plain[small].mean() == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@each([ADAMW, Case("RMSprop")])
def test_recovery_from_a_spike_in_every_gradient_over_30_000_steps(case):
    race = Race(case).run(100, 0.01).run(1, 1e4)
    for _ in range(10 if case is ADAMW else 1):
        race.run(980, 0.01).expect_alike(0.01)
        race.run(980, 0.01).expect_alike(0.01)
        race.run(980, 0.01).expect_alike(0.01)


@pytest.mark.parametrize("spike", [1e3, 1e9, 1e18, 1e30])
def test_a_spike_spares_the_rest_of_its_block(spike):
    hit = PLACES % 64 == 0
    race = Race(ADAMW).run(100, 0.01).run(1, sizes(hit, spike, 0.01))
    race.run(1000, 0.01).expect_alike(0.01, [~hit])


@pytest.mark.slow
def test_ademamix_drifts_as_far_once_gradients_stop():
    stopped = PLACES % 2 == 0
    race = Race(ADEMAMIX).run(100, 0.01).run(11_900, sizes(stopped, 0, 0.01))
    assert race.coded[stopped].norm() / race.plain[stopped].norm() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@each([AMSGRAD, Case("Adagrad"), ADEMAMIX])
def test_long_memories_gather_no_error(case):
    spread, mean = torch.logspace(-4, -2, 64).repeat(SIZE // 64), draw(SIZE, 1)
    Race(case).run(8500, spread, mean).expect_alike(spread, mean=mean, within=0.05)


@pytest.mark.slow
@each([ADAMW, Case("RMSprop", centered=True, momentum=0.9), ADEMAMIX])
def test_the_divisor_follows_gradients_that_shrink(case):
    half = PLACES % 2 == 0
    later, race = sizes(half, 1e-4, 0.01), Race(case).run(500, 0.01)
    for steps in (500, 2500, 5000):
        race.run(steps, later).expect_alike(later, (half, ~half))


@pytest.mark.parametrize("seed", range(27))
def test_a_search_finds_no_stream_on_which_the_two_part(seed):
    """A stream has phases. In each, every class of elements has its own size and mean."""
    choices = random.Random(seed)
    classes = PLACES // choices.choice([1, 16, 256]) % choices.choice([2, 3, 4])
    race, decades = Race(RULES[seed % len(RULES)], seed), choices.choice([1, 4, 12])
    logarithms = torch.tensor([choices.uniform(0, decades) for _ in range(4)]) - 5
    for _ in range(3):
        if choices.random() < 0.5:
            race.run(1, 10 ** (logarithms[classes] + choices.uniform(1, 6)), mean=3.0)
        logarithms += torch.tensor([choices.uniform(-1, 1) for _ in range(4)])
        spread, mean = 10 ** logarithms[classes], choices.choice([0, 0.3, 3]) * draw(SIZE, seed)
        parts = [classes == each for each in classes.unique()]
        race.run(choices.choice([5, 50, 300]), spread, mean).expect_alike(spread, parts, mean)


@each(RULES)
def test_four_bits_take_no_step_far_beyond_those_of_32(case):
    race, longest = Race(case, state_bits=4), []
    for spread in (1.0, sizes(PLACES % 64 == 0, 1e12, 1), sizes(PLACES % 2 == 0, 0, 1e-3), 1e3):
        longest.append(race.steps(60, spread).abs().amax(dim=(1, 2)))
    coded, plain = torch.stack(longest).amax(dim=0)
    assert coded < 2 * plain

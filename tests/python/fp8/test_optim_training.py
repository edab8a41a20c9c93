"""The small GPT with float16 weights, E4M3 gradients, and E4M3 and float16 moments."""

import statistics

import pytest
import torch
from torch import nn

import training
from checkpoint import Settings
from common import warmup_and_decay
from corpus import Corpus, python_reference
from engines import Engine
from pumice import fp8
from small_gpt import SmallGPT

pytestmark = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def bytes_held(tensors):
    parts = []
    for each in tensors:
        scaled = isinstance(each, fp8.ScaledTensor)
        parts += [each.payload, each.scale, each.amax] if scaled else [each]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in parts}
    return sum(storage.nbytes() for storage in storages.values())


def bytes_a_weight(model, optimizer, place):
    training.next_token_loss(model, torch.randint(256, (2, 9), device=place)).backward()
    optimizer.step()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    held = [t for p in parameters for t in (p, p.grad, *optimizer.state[p].values())]
    return bytes_held(held) / sum(parameter.numel() for parameter in parameters)


def test_linear_layers_hold_at_most_6_2_bytes_a_weight(place):
    full, low = SmallGPT(8).to(place), fp8.convert(SmallGPT(8).to(place))
    baseline = bytes_a_weight(full, torch.optim.AdamW(full.parameters()), place)
    assert baseline == pytest.approx(16, rel=1e-3)
    measured = bytes_a_weight(low, fp8.AdamW(low.parameters()), place)
    print(f"\n{measured:.3f} bytes a weight")
    assert 6 < measured <= 6.2


def final_loss(low_bit, seed, device):
    settings = Settings("small GPT", "", 400, batch_size=16, context=32, lr=5e-3, seed=seed)
    corpus = Corpus(list(python_reference().encode()), settings.context)
    torch.manual_seed(seed)
    model = SmallGPT(settings.context).to(device)
    if low_bit:
        optimizer = fp8.AdamW(fp8.convert(model).parameters(), max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(1, settings.steps + 1):
        torch.manual_seed(hash((seed, step)))
        batch = corpus.random_batch(settings.batch_size).to(device)
        training.next_token_loss(model, batch).backward()
        if not low_bit:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = settings.lr * warmup_and_decay(step, settings.steps)
        optimizer.step()
        optimizer.zero_grad()
    return training.validate(Engine(model, lambda *_: optimizer, settings), corpus)


@pytest.mark.slow
def test_ends_within_2_percent_of_float32(place):
    device = torch.device(place)
    losses = [[final_loss(low_bit, seed, device) for seed in (0, 1)] for low_bit in (True, False)]
    low, full = map(statistics.mean, losses)
    print(f"\n{losses}: means {low:.4f} and {full:.4f}, {low / full - 1:+.2%}")
    # Counting pairs of bytes in the training text predicts the validation text to about 2.4 nats.
    assert full < 2.2
    assert low == pytest.approx(full, rel=0.02)

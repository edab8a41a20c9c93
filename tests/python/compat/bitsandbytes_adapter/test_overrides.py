import copy
import gc
import itertools
import weakref

import pytest
import torch

from compat.bitsandbytes_adapter.support import assert_near, decoded, step_with
from pumice.compat._bitsandbytes import nn, optim


def bits_after_a_step(optimizer):
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    step_with(optimizer, *map(torch.ones_like, weights))
    return [8 * optimizer.state[weight]["state1"].element_size() for weight in weights]


@pytest.mark.parametrize("order", list(itertools.permutations(["override", "register", "step"])))
@pytest.mark.parametrize("copied", [False, True])
def test_an_override_applies_whenever_it_is_given(order, copied, manager):
    originals = [torch.ones(4096), torch.ones(4096)]
    optimizer = optim.Adam8bit([each.clone() for each in originals] if copied else originals)
    actions = {
        "override": lambda: manager.override_config(originals[1], "optim_bits", 32),
        "register": lambda: manager.register_parameters(originals),
        "step": lambda: bits_after_a_step(optimizer),
    }
    for action in order:
        actions[action]()
    assert bits_after_a_step(optimizer) == [8, 32]


@pytest.mark.parametrize("name", ["Adam8bit", "AdEMAMix8bit"])
def test_a_late_override_converts_the_state(name, manager, device):
    weight = torch.zeros(4100, device=device)
    optimizer = getattr(optim, name)([weight])
    step_with(optimizer, torch.randn(4100))
    state = optimizer.state[weight]
    square = decoded(state, 2)
    manager.override_config(weight, "optim_bits", 32)
    step_with(optimizer, torch.zeros(4100))
    assert set(state) == {"step", "state1", "state2"}
    assert_near(state["state2"], 0.999 * square, 1e-6)

    manager.override_config(weight, key_value_dict={"optim_bits": 8, "block_wise": True})
    step_with(optimizer, torch.zeros(4100))
    assert (state["step"], len(state["absmax2"])) == (3, 3)
    assert_near(decoded(state, 2, 2048), square, 0.03)


def test_settings_reach_only_their_own_parameters(manager):
    weights = [torch.zeros(1) for _ in range(3)]
    manager.override_config(weights[:2], key_value_dict={"lr": 2.0})
    manager.override_config(weights[1], "lr", 0)
    step_with(optim.SGD(weights, lr=1, momentum=0.9), *torch.ones(3, 1))
    assert torch.cat(weights).tolist() == [-2, 0, -1]


def test_a_position_does_not_capture_another_tensor(manager):
    first, second = torch.ones(4096), torch.ones(4096)
    manager.register_parameters([{"params": iter([first, second])}])
    manager.override_config(first, "optim_bits", 32)
    assert bits_after_a_step(optim.Adam8bit([second, first])) == [8, 32]
    assert bits_after_a_step(optim.Adam8bit([torch.ones(5000)])) == [8]


def test_overrides_end_with_their_tensors_and_modules(manager):
    weight, module = torch.ones(1), nn.Embedding(2, 2)
    manager.override_config(weight, "lr", 0)
    watched = weakref.ref(module)
    del weight, module
    gc.collect()
    assert not manager.pid2config
    assert watched() is None


def test_a_copied_optimizer_keeps_its_overrides(manager):
    weight = torch.ones(4096)
    manager.override_config(weight, "optim_bits", 8)
    assert bits_after_a_step(copy.deepcopy(optim.Adam([weight]))) == [8]


@pytest.mark.parametrize(("key", "value"), [("optim_bit", 32), ("optim_bits", 16)])
def test_a_bad_override_is_refused_at_once(key, value, manager):
    weight = torch.ones(1)
    with pytest.raises(ValueError, match=key):
        manager.override_config(weight, key, value)
    assert not manager.pid2config


@pytest.mark.parametrize("kind", [nn.Embedding, nn.StableEmbedding])
def test_embeddings_and_their_copies_get_32_bits_and_nothing_else_does(kind):
    original = kind(64, 64, padding_idx=3)
    assert not original.weight[3].any()
    assert 0.2 < original.weight.abs().max() <= (6 / 128) ** 0.5
    for embedding in (original, copy.deepcopy(original)):
        assert bits_after_a_step(optim.Adam8bit([embedding.weight])) == [32]
        assert bits_after_a_step(optim.Adam8bit([torch.ones(64, 64)])) == [8]


def test_stable_embedding_normalizes_in_the_default_dtype():
    embedding, tokens = nn.StableEmbedding(9, 16, dtype=torch.bfloat16), torch.tensor([1, 8])
    expected = torch.nn.functional.layer_norm(embedding.weight[tokens].float(), (16,))
    assert torch.equal(embedding(tokens), expected.bfloat16())
    assert list(embedding.state_dict()) == ["weight", "norm.weight", "norm.bias"]

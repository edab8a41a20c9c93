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


@pytest.mark.parametrize("order", list(itertools.permutations(["override", "register", "build"])))
def test_an_override_applies_if_it_precedes_the_first_step(order, manager):
    weights, built = [torch.ones(4096), torch.ones(4096)], []
    actions = {
        "override": lambda: manager.override_config(weights[1], "optim_bits", 32),
        "register": lambda: manager.register_parameters(weights),
        "build": lambda: built.append(optim.Adam8bit(weights)),
    }
    for action in order:
        actions[action]()
    assert bits_after_a_step(built[0]) == [8, 32]


@pytest.mark.parametrize("keeps_originals", [False, True])
def test_a_registered_override_reaches_one_copy(keeps_originals, manager):
    originals = [torch.randn(4096), torch.randn(4096)]
    manager.override_config(originals[1], "optim_bits", 32)
    manager.register_parameters(originals)
    copies, others = ([each.bfloat16() for each in originals] for _ in range(2))
    if not keeps_originals:
        originals.clear()
    assert bits_after_a_step(optim.Adam8bit(copies)) == [8, 32]
    assert bits_after_a_step(optim.Adam8bit(others)) == [8, 8]


@pytest.mark.parametrize("order", list(itertools.permutations(["override", "register", "other"])))
def test_an_override_does_not_reach_another_models_weight(order, manager):
    mine, other = (torch.nn.Linear(64, 64, bias=False) for _ in range(2))
    built = []
    actions = {
        "override": lambda: manager.override_config(mine.weight, "optim_bits", 32),
        "register": lambda: manager.register_parameters(mine.parameters()),
        "other": lambda: built.append(optim.Adam8bit(other.parameters())),
    }
    for action in order:
        actions[action]()
    assert bits_after_a_step(built[0]) == [8]
    assert bits_after_a_step(optim.Adam8bit(mine.parameters())) == [32]


@pytest.mark.parametrize("name", ["Adam8bit", "AdEMAMix8bit"])
def test_a_late_override_changes_the_blocks_but_not_the_bits(name, manager, device):
    weight = torch.zeros(4100, device=device)
    optimizer = getattr(optim, name)([weight])
    step_with(optimizer, torch.randn(4100))
    state = optimizer.state[weight]
    square = decoded(state, 2)
    manager.override_config(weight, key_value_dict={"optim_bits": 32, "block_wise": True})
    with pytest.warns(UserWarning, match="optim_bits=32 has no effect on existing state"):
        step_with(optimizer, torch.zeros(4100))
    assert (state["step"], len(state["absmax2"])) == (2, 3)
    assert_near(decoded(state, 2, 2048), square, 0.03)


def test_a_modules_override_replaces_its_tensors_at_the_first_step(manager):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    optimizer = optim.SGD(layer.parameters(), lr=1, momentum=0.5)
    manager.override_config(layer.weight, "weight_decay", 9)
    manager.register_module_override(layer, "weight", {"lr": 2})
    assert manager.module_weight_config_triple == [(layer, "weight", {"lr": 2})]
    layer.weight.fill_(1)
    with pytest.warns(UserWarning, match="replaces the earlier one of .*weight_decay"):
        step_with(optimizer, torch.ones(1, 1))
    manager.register_module_override(layer, "weight", {"lr": 0})
    with pytest.warns(UserWarning, match="'Linear.weight' has no effect after the first step"):
        step_with(optimizer, torch.ones(1, 1))
    assert layer.weight == 1 - 2 - 3


@pytest.mark.filterwarnings("error")
def test_a_module_override_that_changes_nothing_is_not_late(manager):
    layer = nn.Embedding(1, 1)
    optimizer = optim.SGD(layer.parameters(), lr=1, momentum=0.5)
    step_with(optimizer, torch.ones(1, 1))
    for module in layer, nn.Embedding(1, 1):
        manager.register_module_override(module, "weight", {"optim_bits": 32})
    step_with(optimizer, torch.ones(1, 1))
    assert optimizer.state[layer.weight]["step"] == 2


def test_settings_reach_only_their_own_parameters(manager):
    weights = [torch.zeros(1) for _ in range(3)]
    manager.override_config(weights[:2], key_value_dict={"lr": 2.0})
    manager.override_config(weights[1], "lr", 0)
    step_with(optim.SGD(weights, lr=1, momentum=0.9), *torch.ones(3, 1))
    assert torch.cat(weights).tolist() == [-2, 0, -1]


def test_a_position_does_not_capture_another_tensor(manager):
    first, second = torch.ones(4096), torch.ones(4096)
    manager.override_config(first, "optim_bits", 32)
    manager.register_parameters([{"params": iter([first, second])}])
    assert bits_after_a_step(optim.Adam8bit([torch.ones(5000)])) == [8]
    assert bits_after_a_step(optim.Adam8bit([second, first])) == [8, 32]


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


def test_a_bad_value_is_refused_and_an_unknown_key_is_named(manager):
    weight = torch.ones(1)
    with pytest.raises(ValueError, match="optim_bits"):
        manager.override_config(weight, "optim_bits", 16)
    assert not manager.pid2config
    with pytest.warns(UserWarning, match="is_sparse"):
        manager.override_config(weight, "is_sparse", True)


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

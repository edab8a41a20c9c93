"""Accelerate's own FSDP2 path: it swaps the optimizer's parameters, and saves and loads it."""

import importlib

import pytest
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import pumice.fp8
import pumice.optim
import ranks
from distributed.sharding import fit, on_each_device, small_model, under, wholes
from optim.support import assert_identical


def adamw(model):
    return pumice.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1)


def fp8_model():
    return pumice.fp8.convert(small_model())


def choose_fsdp(accelerator, plugin):
    """Accelerate does so itself only on an accelerator."""
    accelerate = importlib.import_module("accelerate")
    for state in (accelerator.state, accelerate.PartialState()):
        state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin


def prepared(state_dict_type, build=small_model, optimizer_for=adamw):
    accelerate = importlib.import_module("accelerate")
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=state_dict_type
    )
    accelerator = accelerate.Accelerator(cpu=ranks.device().type == "cpu", fsdp_plugin=plugin)
    if ranks.device().type == "cpu":
        choose_fsdp(accelerator, plugin)
    model = build()
    return accelerator, *accelerator.prepare(model, optimizer_for(model))


def weights_of(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return wholes(model.parameters())


def prepare_and_resume(folder, state_dict_type):
    expected, share = under("fsdp", small_model())
    reference = adamw(expected)
    accelerator, model, optimizer = prepared(state_dict_type)
    assert all(isinstance(each, DTensor) for each in optimizer.param_groups[0]["params"])
    fit(expected, reference, share, 2)
    fit(model, optimizer, share, 2)
    assert reference.grad_norm > 0.1
    start = weights_of(model)
    assert_identical(start, weights_of(expected))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()

    accelerator, model, optimizer = prepared(state_dict_type)
    accelerator.load_state(folder)
    fit(expected, reference, share, 2, first=2)
    fit(model, optimizer, share, 2, first=2)
    assert_identical(weights_of(model), weights_of(expected))

    # Accelerate matches the optimizer's parameters, which are scaled by then, by their addresses.
    _, model, optimizer = prepared(
        state_dict_type, fp8_model, lambda model: pumice.fp8.AdamW(model.parameters())
    )
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    start = [each.clone() for each in weights_of(model)]
    fit(model, optimizer, share, 1)
    for before, after in zip(start, weights_of(model), strict=True):
        assert (after - before).abs().max().item() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_prepare_trains_as_fully_shard_does_and_resumes(tmp_path, state_dict_type, cuda):
    ranks.run(prepare_and_resume, 2, tmp_path, state_dict_type, cuda=cuda)

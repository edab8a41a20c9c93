"""The native optimizers as client optimizers of stock DeepSpeed."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pumice.fp8
import pumice.optim
from deepspeed_ranks import needs_deepspeed, run
from pumice.compat._apex.optimizers import FusedLAMB
from pumice.compat._bitsandbytes.optim import LAMB32bit

pytestmark = needs_deepspeed

BATCH = 24
# Stages 1 and 2 share their code.
STAGES = [pytest.param(1, marks=pytest.mark.slow), 2, 3]
RULES = {
    "AdamW": {"lr": 3e-3},
    "Adam": {"lr": 3e-3, "amsgrad": True},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1},
    "RMSprop": {"lr": 1e-3, "centered": True, "eps": 1e-4},
    "Adagrad": {"lr": 1e-2, "initial_accumulator_value": 1e-4},
    "Lion": {"lr": 3e-4},
    "AdEMAMix": {"lr": 3e-3},
}


def build(rule, seed=0, **settings):
    """Three ranks' slices of the weights are still large enough for 8-bit state."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(61, 203), nn.LayerNorm(203), nn.Tanh(), nn.Linear(203, 7))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    return model, getattr(pumice.optim, rule)(groups, **RULES.get(rule, {}), **settings)


def engine_for(model, optimizer, stage, clip=0.0, zero=(), mpu=None, **more):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    sizes = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": clip,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "sub_group_size": 4100, **sizes, **dict(zero)},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, mpu=mpu, config=config | more)[0]


def loss_of(model, step, rank=0, world_size=1, dtype=torch.float32):
    x = torch.randn(BATCH, 61, generator=torch.Generator().manual_seed(step))
    x = x.chunk(world_size)[rank].to(dtype)
    return (model(x) - x[:, :7]).square().mean()


def train(engine, steps, dtype=torch.float32):
    for step in steps:
        engine.backward(loss_of(engine, step, dist.get_rank(), dist.get_world_size(), dtype))
        engine.step()


def weights_of(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return nn.utils.parameters_to_vector(engine.parameters()).detach()


def alone(rule, steps, **settings):
    model, optimizer = build(rule, **settings)
    for step in range(steps):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def matches_one_process(stage, rules):
    for rule in rules:
        engine = engine_for(*build(rule, state_bits=32), stage, clip=0.5)
        train(engine, range(4))
        expected = alone(rule, 4, state_bits=32, max_grad_norm=0.5)
        expected = nn.utils.parameters_to_vector(expected.parameters())
        assert (weights_of(engine) - expected).norm() < 1e-5 * expected.norm(), rule

    model, optimizer = build("AdamW")
    engine = engine_for(model, optimizer, stage)
    train(engine, range(20))
    expected = loss_of(alone("AdamW", 20), 99).item()
    assert expected < 0.7 * loss_of(build("AdamW")[0], 99)
    assert loss_of(engine, 99).item() == pytest.approx(expected, rel=0.01)
    codes = sum(s["exp_avg_codes"].numel() for s in optimizer.state.values() if "exp_avg" not in s)
    assert codes == pytest.approx(203 * (61 + 7) / dist.get_world_size(), rel=0.11)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_zero_matches_one_process(stage, world_size):
    run(matches_one_process, world_size, stage, ["AdamW"])


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_every_element_wise_rule_matches_one_process(stage):
    run(matches_one_process, 2, stage, list(RULES))


def resumes(stage, folder, dtype, more):
    first = engine_for(*build("AdamW"), stage, **more)
    train(first, range(3), dtype)
    first.save_checkpoint(folder)
    saved = weights_of(first)
    train(first, range(3, 6), dtype)
    second = engine_for(*build("AdamW", seed=1), stage, **more)
    second.load_checkpoint(folder)
    train(second, range(3, 6), dtype)
    assert torch.equal(weights_of(second), weights_of(first))
    assert not torch.equal(weights_of(second), saved)


@pytest.mark.parametrize("stage", [*STAGES[:2], pytest.param(3, marks=pytest.mark.slow)])
def test_checkpoint_resumes_bit_for_bit(stage, tmp_path):
    run(resumes, 2, stage, str(tmp_path), torch.float32, {})


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_bfloat16_checkpoint_resumes_bit_for_bit(stage, tmp_path):
    run(resumes, 2, stage, str(tmp_path), torch.bfloat16, {"bf16": {"enabled": True}})


@pytest.mark.slow
def test_offloaded_checkpoint_resumes_bit_for_bit(tmp_path):
    zero = {"offload_optimizer": {"device": "cpu"}}
    more = {"zero": zero, "zero_force_ds_cpu_optimizer": False}
    run(resumes, 2, 2, str(tmp_path), torch.float32, more)


def refuses(stage):
    cases = [
        ("LAMB", {}, {}, "LAMB: a trust ratio needs whole tensors"),
        ("LARS", {"lr": 0.1}, {}, "LARS: a trust ratio needs whole tensors"),
        ("AdamW", {"percentile_clipping": 5}, {}, "percentile_clipping needs whole tensors"),
        ("AdamW", {"max_grad_norm": 1.0}, {}, "max_grad_norm.*gradient_clipping"),
    ]
    if stage < 3:
        cases.append(("AdamW", {}, {"elastic_checkpoint": True}, "elastic_checkpoint.*it off$"))
    for rule, settings, zero, message in cases:
        engine = engine_for(*build(rule, **settings), stage, zero=zero)
        before = weights_of(engine)
        with pytest.raises(ValueError, match=message):
            train(engine, [0])
        assert torch.equal(weights_of(engine), before)

    for adapter in (FusedLAMB, LAMB32bit):
        model = build("AdamW")[0]
        engine = engine_for(model, adapter(model.parameters()), stage)
        with pytest.raises(ValueError, match="a trust ratio needs whole tensors"):
            train(engine, [0])


@pytest.mark.parametrize("stage", [1, 3])
def test_what_needs_whole_tensors_is_refused(stage):
    run(refuses, 1, stage)


def refuses_under_a_foreign_wrapper():
    model, optimizer = build("LAMB")
    engine = engine_for(model, optimizer, 1)
    # As in a subclass from another package: none of ZeRO's own methods is running.
    engine.optimizer.step = lambda: optimizer.step()
    with pytest.raises(ValueError, match="trust ratio"):
        train(engine, [0])


def test_refuses_under_a_foreign_wrapper():
    run(refuses_under_a_foreign_wrapper, 1)


def refuses_nvme_offload():
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig

    # Swapping itself needs an operator that DeepSpeed would have to compile.
    zero = engine_for(*build("AdamW"), 3).optimizer
    zero._configure_offloading(DeepSpeedZeroOffloadOptimizerConfig(device="nvme"), None)
    zero.subgroup_to_device = ["cpu"]
    with pytest.raises(ValueError, match=r"NVMe offload.*state_bits=32"):
        zero._optimizer_step(0)


def test_8_bit_state_is_refused_with_nvme_offload():
    run(refuses_nvme_offload, 1)


def refuses_tensor_parallelism():
    own_group, _ = dist.new_subgroups(1)
    mpu = SimpleNamespace(
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_world_size=dist.get_world_size,
        get_model_parallel_rank=dist.get_rank,
        get_data_parallel_group=lambda: own_group,
        get_data_parallel_world_size=lambda: 1,
        get_data_parallel_rank=lambda: 0,
    )
    # With bfloat16, a wrapper stands between the engine and the optimizer.
    for dtype in (torch.float32, torch.bfloat16):
        more = {"mpu": mpu, "bf16": {"enabled": dtype == torch.bfloat16}}
        train(engine_for(*build("AdamW"), 0, **more), [0], dtype)
        with pytest.raises(ValueError, match="trust ratio"):
            train(engine_for(*build("LAMB"), 0, **more), [0], dtype)
        with pytest.raises(ValueError, match="max_grad_norm"):
            train(engine_for(*build("AdamW", max_grad_norm=1.0), 0, **more), [0], dtype)


def test_tensor_parallelism_refuses_what_needs_whole_tensors():
    run(refuses_tensor_parallelism, 2)


def refuses_experts():
    from deepspeed.moe.layer import MoE

    for more in ({}, {"bf16": {"enabled": True}}):
        model = MoE(8, nn.Linear(8, 8), num_experts=2)
        optimizer = pumice.optim.AdamW(model.parameters(), max_grad_norm=1.0)
        with pytest.raises(ValueError, match="max_grad_norm"):
            engine_for(model, optimizer, 0, **more).step()


@pytest.mark.slow
def test_experts_refuse_max_grad_norm():
    run(refuses_experts, 1)


def stage_0_takes_any_rule():
    engine = engine_for(*build("LAMB", state_bits=32, max_grad_norm=0.5), 0)
    train(engine, range(3))
    expected = alone("LAMB", 3, state_bits=32, max_grad_norm=0.5)
    expected = nn.utils.parameters_to_vector(expected.parameters())
    assert (weights_of(engine) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.slow
def test_stage_0_takes_any_rule():
    run(stage_0_takes_any_rule, 2)


def trains_fp8_layers():
    expected, results = loss_of(alone("AdamW", 20, max_grad_norm=0.5), 99).item(), []
    for stage, scaled in ((2, False), (0, True), (2, True), (3, True)):
        model, optimizer = build("AdamW")
        pumice.fp8.convert(model)
        if scaled:
            optimizer = pumice.fp8.AdamW(
                model.parameters(), 3e-3, exp_avg_format="float32", exp_avg_sq_format="float32"
            )
        engine = engine_for(model, optimizer, stage, clip=0.5)
        train(engine, range(20))
        assert loss_of(engine, 99).item() == pytest.approx(expected, rel=0.03), stage
        results.append(weights_of(engine))
    return torch.stack(results)


@pytest.mark.slow
def test_trains_fp8_layers():
    assert torch.equal(*run(trains_fp8_layers, 2))

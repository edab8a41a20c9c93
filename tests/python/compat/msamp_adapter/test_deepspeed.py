"""Starting the DeepSpeed engine, and training under it."""

import argparse
import copy
import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from compat import scripts
from compat.msamp_adapter.engines import CLIP, CONFIG, engine_at, initialize, train
from compat.msamp_adapter.support import (
    WIDTH,
    Network,
    assert_same_gradient,
    assert_tracks,
    bytes_of,
    loss_of,
    values_of,
)
from deepspeed_ranks import needs_deepspeed, run
from pumice.compat._msamp.common.dtype import Dtypes
from pumice.compat._msamp.nn import LinearReplacer
from pumice.compat._msamp.optim import DSAdam, LBAdam, LBAdamW

pytestmark = needs_deepspeed

HERE = Path(__file__).parent


def held_bytes(optimizer):
    masters = [each for group in optimizer.param_groups for each in group["params"]]
    return bytes_of(masters + [t for state in optimizer.state.values() for t in state.values()])


def trains_and_resumes(stage, folder, more):
    engine = engine_at(stage, **more)
    train(engine, [0])
    first_norm = engine.get_global_grad_norm()
    train(engine, range(1, 20))
    engine.save_checkpoint(folder, client_state={"epoch": 3})
    resumed = engine_at(stage, seed=5, **more)
    assert resumed.load_checkpoint(folder)[1]["epoch"] == 3
    for each in (engine, resumed):
        train(each, range(20, 24))
    assert torch.equal(values_of(resumed), values_of(engine))
    assert resumed.optimizer.cur_scale == engine.optimizer.cur_scale
    assert engine.branch.weight.qtype == Dtypes.kfloat8_e4m3
    return {
        "values": values_of(engine),
        "norm": first_norm,
        "scale": engine.optimizer.cur_scale,
        "bytes": held_bytes(engine.optimizer),
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(trains_and_resumes, 1, 0, str(tmp_path_factory.mktemp("alone")), {})[0]


@pytest.fixture(scope="module")
def in_float32():
    """The same training by torch alone, with the first step's gradient norm."""
    model, norms = Network(), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for step in range(24):
        # DeepSpeed's scheduler lags by a step.
        optimizer.param_groups[0]["lr"] = 5e-3 * min(max(step - 1, 0) / 22, 1)
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
        optimizer.step()
    assert norms[0] > CLIP
    return values_of(model), norms[0]


def test_one_process_tracks_float32(alone, in_float32):
    assert_tracks(alone["values"], in_float32[0], values_of(Network()), 0.15)
    assert alone["norm"] == pytest.approx(in_float32[1], rel=0.02)
    assert alone["scale"] == 2 ** (8 + 24 // 7)


@pytest.mark.parametrize(
    ("stage", "world_size"),
    [(2, 2), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((0, 2), (1, 2), (2, 4)))],
)
def test_ranks_track_one_process_and_resume(stage, world_size, alone, tmp_path):
    results = run(trains_and_resumes, world_size, stage, str(tmp_path), {})
    assert_tracks(results[0]["values"], alone["values"], values_of(Network()), 0.15)
    shares = [result["bytes"] / alone["bytes"] for result in results]
    print(shares)
    assert shares == pytest.approx([1 / world_size if stage else 1] * world_size, abs=0.02)
    for result in results:
        assert torch.equal(result["values"], results[0]["values"])
        assert result["norm"] == pytest.approx(alone["norm"], rel=0.02)
        assert result["scale"] == alone["scale"]


def first_moments(stage, clip):
    """After one step they are a tenth of the averaged, unscaled and clipped gradients."""
    engine = engine_at(stage, gradient_clipping=clip, msamp={"enabled": True, "opt_level": "O1"})
    train(engine, [0])
    state = engine.optimizer.state_dict()["optimizer_state_dict"]["state"]
    return {index: each["exp_avg"] for index, each in state.items()}


def first_moments_at_each(cases):
    return [first_moments(*case) for case in cases]


def test_the_step_takes_the_mean_gradient_and_clips_it_as_a_whole():
    # Adam's weights would not show a wrong factor.
    cases = [(0, 0), (1, 0), (2, 0), (0, CLIP), (1, CLIP), (2, CLIP)]
    by_rank = run(first_moments_at_each, 2, cases)
    for (_, clip), first, second in zip(cases, *by_rank, strict=True):
        model, moments = Network(), first | second
        loss_of(model, 0).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        used = {i: each.grad for i, each in enumerate(model.parameters()) if each.grad is not None}
        assert moments.keys() == used.keys()
        for index, gradient in used.items():
            assert_same_gradient(10 * moments[index], gradient)
        if clip:
            norm = torch.cat([each.flatten() for each in moments.values()]).norm()
            assert 10 * norm == pytest.approx(clip, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bit_models(precision, in_float32, tmp_path):
    more = {precision: CONFIG.get(precision, {}) | {"enabled": True}}
    first, second = run(trains_and_resumes, 2, 2, str(tmp_path), more)
    assert torch.equal(first["values"], second["values"])
    assert_tracks(first["values"], in_float32[0], values_of(Network()), 0.15)
    assert first["scale"] == {"fp16": 2**11, "bf16": 1}[precision]


def survives_faults():
    results = []
    for stage in range(3):
        engine = engine_at(stage, scheduler={})
        start = values_of(engine)
        train(engine, [0], factor=torch.nan if dist.get_rank() else 1)
        assert torch.equal(values_of(engine), start)
        assert (engine.skipped_steps, engine.optimizer.cur_scale) == (1, 128)
        branch, idle = engine.branch.weight.float(), engine.idle.weight.float()
        train(engine, [1], branches=bool(dist.get_rank()))
        assert not torch.equal(engine.branch.weight.float(), branch)
        assert torch.equal(engine.idle.weight.float(), idle)
        results.append(values_of(engine))
    return torch.stack(results)


def test_nan_on_one_rank_and_unused_layers():
    assert torch.equal(*run(survives_faults, 2))


def one_weight(folder):
    config = CONFIG | {"zero_optimization": {"stage": 2}, "scheduler": {}}
    engine = initialize(model=torch.nn.Linear(WIDTH, WIDTH, bias=False), config=config)[0]
    start = values_of(engine)
    train(engine, [0])
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    train(engine, [1])
    assert not torch.equal(values_of(engine), start)
    return values_of(engine)


@pytest.mark.slow
def test_a_rank_may_own_nothing(tmp_path):
    assert torch.equal(*run(one_weight, 2, str(tmp_path)))


def trains_a_language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50}
    shape = LlamaConfig(
        num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    model = LlamaForCausalLM(shape).train()
    model.gradient_checkpointing_enable()
    frozen = model.model.layers[0].mlp.up_proj.requires_grad_(False)
    more = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}, "scheduler": {}}
    engine = initialize(model=model, config=CONFIG | more)[0]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    before, losses = frozen.weight.float(), []
    for _ in range(20):
        tokens = (torch.arange(16) + torch.randint(50, (12, 1))) % 50
        losses.append(engine(tokens, labels=tokens).loss)
        engine.backward(losses[-1])
        engine.step()
    assert losses[-1] < 0.6 * losses[0]
    assert torch.equal(frozen.weight.float(), before)
    return values_of(engine)


@pytest.mark.slow
def test_trains_a_language_model():
    pytest.importorskip("transformers")
    assert torch.equal(*run(trains_a_language_model, 2))


def gradient_bytes_between_passes():
    sizes = []
    for stage in (1, 2):
        engine = engine_at(stage)
        engine.backward(loss_of(engine, 0))
        holders = [*engine.parameters(), *engine.optimizer.param_groups[0]["params"]]
        sizes.append(bytes_of(each.grad for each in holders if each.grad is not None))
    return sizes[1] / sizes[0]


@pytest.mark.slow
def test_stage_2_divides_the_gradients():
    assert run(gradient_bytes_between_passes, 2) == pytest.approx([0.5, 0.5], abs=0.05)


def takes_any_kind_of_optimizer(folder):
    import deepspeed

    small = {"train_batch_size": 1}
    for name, params, kind, decoupled in (
        ("msamp_adam", {}, DSAdam, True),
        ("msamp_adam", {"torch_adam": True, "adam_w_mode": False}, LBAdam, False),
        ("msamp_adamw", {"torch_adam": True}, LBAdamW, True),
    ):
        config = small | {"optimizer": {"type": name, "params": params}}
        engine = initialize(model=Network(), config=config)[0]
        assert type(engine.basic_optimizer) is kind
        assert engine.optimizer.param_groups[0]["decoupled_weight_decay"] == decoupled

    path = Path(folder, "config.json")
    path.write_text(json.dumps(small | {"msamp": {"enabled": True, "opt_level": "O1"}}))
    model = Network()
    client = torch.optim.AdamW([{"params": []}, {"params": model.parameters()}], lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(client, 0.5)
    args = argparse.Namespace(deepspeed_config=str(path), local_rank=-1)
    engine, optimizer, _, _ = initialize(
        args=args, model=model, optimizer=client, lr_scheduler=scheduler
    )
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    loss = loss_of(engine, 0)
    assert engine.backward(loss) == loss
    engine.step()
    assert engine.get_lr() == [5e-3]
    assert optimizer.state[optimizer.fp8_master_groups[0][0]]["exp_avg"].dtype == torch.float32

    stock = initialize(model=Network(), optimizer=torch.optim.SGD, config=small)[0]
    assert type(stock) is deepspeed.DeepSpeedEngine
    assert stock.gradient_clipping() == 0


def test_takes_any_kind_of_optimizer(tmp_path):
    run(takes_any_kind_of_optimizer, 1, str(tmp_path))


def starts_a_group(beforehand):
    from pumice.compat._msamp import deepspeed

    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    # No such interface exists, so any group that did not choose loopback would fail to start.
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    if beforehand:
        deepspeed.init_distributed()
        assert dist.get_world_size() == 1
    engine = initialize(model=Network(), config=CONFIG | {"zero_optimization": {"stage": 2}})[0]
    start = values_of(engine.to(engine.device))
    train(engine, range(4))
    assert not torch.equal(values_of(engine), start)


@pytest.mark.parametrize("beforehand", [False, True])
def test_starts_a_group_of_one_on_loopback(beforehand):
    run(starts_a_group, 1, beforehand)


def refuses():
    for more, message in (
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "offload_optimizer"),
        ({"msamp": {"enabled": True, "opt_level": "O4"}}, "opt_level"),
        ({"msamp": {"enabled": True, "opt_level": "O3", "use_te": True}}, "use_te"),
        ({"msamp": {"enabled": True, "level": "O3"}}, "unknown keys"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "torch_autocast"),
    ):
        model = Network()
        with pytest.raises(ValueError, match=message):
            initialize(model=model, config=CONFIG | more)
        assert type(model.branch) is torch.nn.Linear
    with pytest.raises(ValueError, match="mpu"):
        initialize(model=Network(), config=CONFIG, mpu=object())
    model = LinearReplacer.replace(Network())
    with pytest.raises(ValueError, match="needs LBAdam"):
        initialize(model=model, optimizer=torch.optim.SGD, config={"train_batch_size": 1})


def test_what_cannot_work_is_refused_by_name():
    run(refuses, 1)


@pytest.mark.slow
def test_a_script_runs_beside_every_other_adapter():
    assert "trained" in scripts.run(HERE, "as_a_user.py")


def gets_and_sets_full_values():
    from deepspeed import utils

    for stage, more in (0, {}), (2, {"bf16": {"enabled": True}}):
        engine = engine_at(stage, **more)
        assert not utils.safe_get_full_optimizer_state(next(engine.parameters()), "exp_avg").any()
        train(engine, range(2))
        for half in range(2):
            engine.backward(loss_of(engine, 2, half, 2))
            engine.step() if half == 0 else None
        close = partial(torch.testing.assert_close, rtol=0.07, atol=1e-3)
        assert utils.safe_get_full_grad(engine.module.idle.weight) is None
        for each in engine.module.body.parameters():
            close(utils.safe_get_full_fp32_param(each), each.detach().float() + 0)
            assert utils.safe_get_full_grad(each).float().any()
            assert utils.safe_get_full_optimizer_state(each, "exp_avg_sq").any()
            # Finer than the weight can hold.
            value = torch.linspace(1, 1.05, each.numel()).view(each.shape)
            utils.safe_set_full_fp32_param(each, value)
            utils.safe_set_full_optimizer_state(each, -value, "exp_avg")
            utils.safe_set_full_optimizer_state(each, value, "exp_avg_sq")
            utils.safe_set_full_grad(each, torch.zeros(each.shape))
            close(each.detach().float() + 0, value)
            close(utils.safe_get_full_fp32_param(each), value, rtol=1e-3)
        engine.step()
        for each in engine.module.body.parameters():
            value = torch.linspace(1, 1.05, each.numel()).view(each.shape)
            # E4M3 is rounded stochastically, so only the mean is close.
            moment = utils.safe_get_full_optimizer_state(each, "exp_avg")
            close(moment.mean(), -0.9 * value.mean(), rtol=0.01)
            close(utils.safe_get_full_fp32_param(each), value, rtol=3e-3)
        assert torch.equal(values_of(copy.deepcopy(engine.module)), values_of(engine))


def test_deepspeeds_safe_get_and_set_functions():
    run(gets_and_sets_full_values, 2)

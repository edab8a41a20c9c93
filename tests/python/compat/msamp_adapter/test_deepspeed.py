"""Everything here runs in other processes, which have imported DeepSpeed once for all."""

import argparse
import copy
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from archives import with_a_flipped_bit
from compat import scripts
from compat.msamp_adapter.support import (
    BATCH,
    WIDTH,
    Network,
    assert_same_gradient,
    assert_tracks,
    bytes_of,
    loss_of,
    share,
    values_of,
)
from deepspeed_ranks import needs_deepspeed, run
from pumice.compat._msamp.common.dtype import Dtypes
from pumice.compat._msamp.nn import LinearReplacer
from pumice.compat._msamp.optim import DSAdam, LBAdam, LBAdamW

pytestmark = needs_deepspeed

HERE = Path(__file__).parent
CLIP = 0.3
WARM_UP = {"warmup_max_lr": 5e-3, "warmup_num_steps": 22, "warmup_type": "linear"}
CONFIG = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": CLIP,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-3, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": WARM_UP},
    "fp16": {"initial_scale_power": 8, "loss_scale_window": 7},
    "msamp": {"enabled": True, "opt_level": "O3"},
}


def initialize(**arguments):
    from pumice.compat._msamp import deepspeed

    return deepspeed.initialize(**arguments)


def engine_at(stage, seed=0, **more):
    config = CONFIG | {"zero_optimization": {"stage": stage}} | more
    return initialize(model=Network(seed + dist.get_rank()), config=config)[0]


def train(engine, steps, factor=1, **options):
    rank, ranks = share()
    for step in steps:
        for half in range(2):
            engine.backward(loss_of(engine, step, 2 * rank + half, 2 * ranks, **options) * factor)
            engine.step()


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


def saves(folder):
    engine = engine_at(1)
    train(engine, range(4))
    engine.save_checkpoint(folder)
    return loads(folder)


def loads(folder, stage=1):
    engine = engine_at(stage, seed=5)
    engine.load_checkpoint(folder)
    loaded = values_of(engine)
    train(engine, range(4, 7))
    return loaded, values_of(engine)


@pytest.mark.slow
def test_a_checkpoint_loads_on_other_ranks(tmp_path):
    start, expected = run(saves, 2, str(tmp_path))[0]
    for world_size, stage in ((1, 0), (3, 2)):
        for loaded, trained in run(loads, world_size, str(tmp_path), stage):
            assert torch.equal(loaded, start)
            assert_tracks(trained, expected, start, 0.6)


def keeps_loaded_weights(folder):
    source = engine_at(1, seed=9)
    source.save_checkpoint(folder)
    for load in (
        lambda engine: engine.load_checkpoint(folder, load_module_only=True),
        lambda engine: engine.load_checkpoint(folder, load_optimizer_states=False),
        lambda engine: engine.module.load_state_dict(source.module.state_dict()),
    ):
        engine = engine_at(1)
        load(engine)
        # The warm-up starts from a rate of zero.
        train(engine, [0])
        assert torch.equal(values_of(engine), values_of(source))


@pytest.mark.slow
def test_stale_masters_do_not_undo_loaded_weights(tmp_path):
    run(keeps_loaded_weights, 2, str(tmp_path))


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


def fp8_optimizer(seed=0, **arguments):
    from pumice.compat._msamp.deepspeed.runtime.fp8.fused_optimizer import FP8Optimizer

    torch.manual_seed(seed)
    model = LinearReplacer.replace(torch.nn.Linear(4, 2))
    return model, FP8Optimizer(LBAdamW(model.parameters(), lr=0.1), **arguments)


def step(model, optimizer, factor=1.0):
    optimizer.backward(model(torch.eye(4)).square().sum() * factor)
    return optimizer.step()


def scales_and_clips():
    settings = {"scale_window": 2, "min_scale": 2, "delayed_shift": 2}
    model, optimizer = fp8_optimizer(
        dynamic_loss_scale=True, initial_dynamic_scale=4, dynamic_loss_args=settings
    )
    for factor, scale in zip((1, 1, *[torch.inf] * 4, 1, 1), (4, 8, 8, 4, 2, 2, 2, 4), strict=True):
        before = values_of(model)
        assert step(model, optimizer, factor) == (factor != 1)
        assert torch.equal(values_of(model), before) == (factor != 1)
        assert (optimizer.cur_scale, model.weight.grad) == (scale, None)

    model, optimizer = fp8_optimizer(static_loss_scale=1024, clip_grad=1.0)
    optimizer.backward(model.bias @ torch.tensor([3.0, 4.0]))
    optimizer.step()
    (state,) = optimizer.state.values()
    assert state["exp_avg"].tolist() == pytest.approx([0.06, 0.08], rel=1e-5)


def test_fp8_optimizer_scales_and_clips():
    run(scales_and_clips, 1)


def trains_under_a_mask():
    model, optimizer = fp8_optimizer()
    # Each update is far below E4M3's spacing.
    optimizer.set_lr(1e-3)
    optimizer.param_groups[0]["weight_decay"] = 0
    steps, mask = [], torch.tensor([0.0, 1, 1, 1])
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    (master,) = optimizer.fp8_master_groups[0]
    start = master.float()
    for _ in range(30):
        model.weight.data.mul_(mask)
        optimizer.backward(model(torch.eye(4)).sum())
        optimizer.step()
    assert len(steps) == 30
    expected = torch.where(mask > 0, start - 0.03, -1e-3)
    torch.testing.assert_close(master.float(), expected, rtol=0, atol=0.003)


def test_a_mask_on_the_weights_reaches_only_its_own_masters():
    run(trains_under_a_mask, 1)


def reads_format_version_1():
    model, optimizer = fp8_optimizer(static_loss_scale=128.0)
    step(model, optimizer)
    loaded = fp8_optimizer(seed=1, dynamic_loss_scale=True)
    saved = torch.load(HERE / "fp8_optimizer_version_1.pt", weights_only=True)
    with pytest.raises(ValueError, match="format 2"):
        loaded[1].load_state_dict(saved | {"pumice_format": 2})
    loaded[1].load_state_dict(saved)
    runs = [(model, optimizer), loaded, copy.deepcopy(loaded)]
    for each in runs:
        step(*each)
    for other, other_optimizer in runs[1:]:
        torch.testing.assert_close(values_of(other), values_of(model), rtol=1e-5, atol=0)
        assert (other_optimizer.cur_scale, other_optimizer.dynamic_loss_scale) == (128, False)


def test_fp8_optimizer_reads_format_version_1():
    run(reads_format_version_1, 1)


def snapshot(model, optimizer):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list):
            return [plain(each) for each in value]
        return value.tolist() if isinstance(value, torch.Tensor) else value

    return values_of(model).tolist(), plain(optimizer.state_dict())


def refuses_damaged_state():
    model, optimizer = fp8_optimizer(seed=1, dynamic_loss_scale=True, initial_dynamic_scale=4)
    optimizer.set_lr(0.5)
    step(model, optimizer)
    before = snapshot(model, optimizer)
    saved = torch.load(HERE / "fp8_optimizer_version_1.pt", weights_only=True)
    master, inner = saved["fp8_master_groups"][0][0].flatten(), saved["optimizer_state_dict"]
    short = inner["state"] | {1: inner["state"][1] | {"exp_avg": torch.ones(1)}}
    cases = [({key: saved[key] for key in saved if key != name}, name) for name in saved]
    for name, value in (
        ("fp8_master_groups", [[master[:1]]]),
        ("fp8_master_groups", [[master[:3]]]),
        ("fp8_master_groups", [[]]),
        ("fp8_master_groups", [["x"]]),
        ("fp32_groups_flat", [torch.ones(1)]),
        ("fp32_groups_flat", []),
        ("held", [[True]]),
        ("cur_scale", "x"),
        ("cur_scale", 0.0),
        ("cur_scale", torch.nan),
        ("scale_window", 0),
    ):
        cases.append((saved | {name: value}, name))
    for state, message in (({7: {}}, "parameters below 2"), (short, "exp_avg")):
        cases.append((saved | {"optimizer_state_dict": inner | {"state": state}}, message))
    messages = {"pumice_format": "did not write", "layout": "shape, is scaled"}
    for damaged, cause in cases:
        with pytest.raises(ValueError, match=messages.get(cause, cause)):
            optimizer.load_state_dict(damaged)
        assert snapshot(model, optimizer) == before, cause


def test_fp8_optimizer_refuses_damaged_state_and_changes_nothing():
    run(refuses_damaged_state, 1)


def refuses_damaged_files(folder):
    source, engine = engine_at(1), engine_at(1, seed=5)
    train(source, [0])
    source.save_checkpoint(folder)
    before = snapshot(engine, engine.optimizer)
    paths = sorted(Path(folder).glob("*/*.pt"))
    assert len(paths) == 3
    for path in paths:
        whole = path.read_bytes()
        for damaged in (with_a_flipped_bit(whole), whole[:-100]):
            dist.barrier()
            if dist.get_rank() == 0:
                path.write_bytes(damaged)
            dist.barrier()
            with pytest.raises(ValueError, match=f"{path.name} is damaged"):
                engine.load_checkpoint(folder)
            assert snapshot(engine, engine.optimizer) == before
        if dist.get_rank() == 0:
            path.write_bytes(whole)
    dist.barrier()
    engine.load_checkpoint(folder)
    assert torch.equal(values_of(engine), values_of(source))


def saves_over_a_tag(folder):
    sharded, whole, engine = engine_at(1), engine_at(0, seed=9), engine_at(2, seed=5)
    sharded.save_checkpoint(folder, "last")
    stale = Path(folder, "last", f"fp8_optimizer_{dist.get_rank()}_of_2.pt")
    contents = stale.read_bytes()
    dist.barrier()
    whole.save_checkpoint(folder, "last", client_state={"options": argparse.Namespace(epoch=3)})
    assert not stale.exists()
    before = snapshot(engine, engine.optimizer)

    stale.write_bytes(contents)
    with pytest.raises(ValueError, match=r"mixes saves by \[1, 2\] ranks"):
        engine.load_checkpoint(folder)
    assert snapshot(engine, engine.optimizer) == before
    stale.unlink()
    dist.barrier()
    assert engine.load_checkpoint(folder)[1]["options"].epoch == 3
    assert torch.equal(values_of(engine), values_of(whole))

    dist.barrier()
    Path(folder, "last", "fp8_optimizer_0_of_1.pt").unlink(missing_ok=True)
    with pytest.raises(ValueError, match="load_module_only=True"):
        engine.load_checkpoint(folder)


def test_a_tag_holds_the_shards_of_one_save(tmp_path):
    run(saves_over_a_tag, 2, str(tmp_path))


def refuses_an_interrupted_save(folder):
    source = engine_at(1)
    source.save_checkpoint(folder, "last")
    train(source, [0])
    if dist.get_rank() == 0:
        torch.save(source.optimizer.state_dict(), Path(folder, "last", "fp8_optimizer_0_of_2.pt"))
    dist.barrier()
    # At stage 1 a rank reads only its own shard, and at stage 0 both.
    for stage in (1, 0):
        engine = engine_at(stage, seed=5)
        before = snapshot(engine, engine.optimizer)
        with pytest.raises(ValueError, match=r"saved at steps \[0, 1\]"):
            engine.load_checkpoint(folder)
        assert snapshot(engine, engine.optimizer) == before


def test_shards_of_different_steps_are_refused(tmp_path):
    run(refuses_an_interrupted_save, 2, str(tmp_path))


def saves_written_weights(folder):
    def prune(model):
        for each in model.parameters():
            each.mul_(each.float().abs() > 0.05)

    for more in ({}, {"bf16": {"enabled": True}}):
        for write in (prune, lambda model: model.load_state_dict(Network(9).state_dict())):
            engine, resumed = engine_at(1, **more), engine_at(1, seed=5, **more)
            train(engine, range(3))
            with torch.no_grad():
                write(engine.module)
            written = values_of(engine)
            engine.save_checkpoint(folder)
            resumed.load_checkpoint(folder)
            assert torch.equal(values_of(resumed), written)
            for each in (engine, resumed):
                train(each, range(3, 5))
            assert torch.equal(values_of(resumed), values_of(engine))


def test_a_checkpoint_keeps_weights_written_since_the_last_step(tmp_path):
    run(saves_written_weights, 2, str(tmp_path))


def test_every_rank_refuses_a_damaged_file_and_changes_nothing(tmp_path):
    run(refuses_damaged_files, 2, str(tmp_path))


@pytest.mark.slow
def test_a_script_runs_beside_every_other_adapter():
    assert "trained" in scripts.run(HERE, "as_a_user.py")

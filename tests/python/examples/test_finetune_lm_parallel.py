"""The language-model example on several processes."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import checkpoint
import corpus
import deepspeed_ranks
import finetune_lm
import models
import ranks
import training
from pumice.distributed import latest_checkpoint
from tiny_llama import TINY_LLAMA

TINY = ["--steps", "6", "--batch-size", "5", "--context", "16", "--device", "cpu"]
LLAMA = "transformers.models.llama.modeling_llama"

pytestmark = pytest.mark.usefixtures("_tiny_llama")


def be_rank(arguments, fault):
    corpus.VALIDATION_TOKENS, models.SMALL_LLAMA = 32, TINY_LLAMA
    schedule = training.warmup_and_decay

    def schedule_with_fault(step, steps):
        if fault == "kill":
            training.SECONDS_BETWEEN_SAVES = 0 if step in (3, 4) else 1000
        if dist.get_rank() == 1 and (fault, step) == ("interrupt", 3):
            signal.raise_signal(signal.SIGINT)
        if dist.get_rank() == 1 and (fault, step) == ("kill", 4):
            torch.save = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        return schedule(step, steps)

    training.warmup_and_decay = schedule_with_fault
    return finetune_lm.main(arguments)


def run(engine, size, out, *arguments, fault=None):
    arguments = [*TINY, "--parallel", engine, "--out", str(out), *arguments]
    preload = [LLAMA, "matplotlib.figure"]
    if engine == "deepspeed":
        preload += deepspeed_ranks.run.keywords["preload"]
    codes = ranks.run(be_rank, size, arguments, fault, preload=preload)
    assert len(set(codes)) == 1
    return codes[0]


def history(out, name="pumice"):
    record = latest_checkpoint(out / f"{name}.shards") / checkpoint.RECORD
    return torch.load(record, weights_only=True)["history"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "VALIDATION_TOKENS", 32)
        patch.setattr(models, "SMALL_LLAMA", TINY_LLAMA)
        assert finetune_lm.main([*TINY, "--out", str(out)]) == 0
    return {
        n: torch.load(out / f"{n}.pt", weights_only=True)["history"] for n in ("pumice", "torch")
    }


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
def test_two_ranks_match_one_process_and_resume_after_a_kill(engine, alone, tmp_path, capsys):
    whole, split = tmp_path / "whole", tmp_path / "split"
    assert run(engine, 2, whole) == 0
    assert capsys.readouterr().out.count("validation loss") == 1
    for name, tolerance in [("pumice", 0.01), ("torch", 1e-4)]:
        for losses in ("training_loss", "validation_loss"):
            assert history(whole, name)[losses] == pytest.approx(alone[name][losses], rel=tolerance)
    shards = 1 if engine == "ddp" else 2
    assert history(whole)["state_bytes"] <= 1.01 * alone["pumice"]["state_bytes"] / shards

    with pytest.raises(ranks.RankFailure) as failure:
        run(engine, 2, split, "--only", "pumice", fault="kill")
    assert failure.value.exit_codes[1] == -signal.SIGKILL
    assert latest_checkpoint(split / "pumice.shards").name == "save-000001"
    assert run(engine, 2, split, "--only", "pumice") == 0
    assert "has 3 of 6 steps done" in capsys.readouterr().out
    assert len(os.listdir(split / "pumice.shards")) == 1
    for losses in ("training_loss", "validation_loss"):
        assert history(split)[losses] == history(whole)[losses]


def test_ctrl_c_on_one_rank_saves_and_other_ranks_resume(alone, tmp_path, capsys):
    assert run("ddp", 2, tmp_path, "--only", "pumice", fault="interrupt") == 130
    assert len(history(tmp_path)["training_loss"]) == 3
    assert finetune_lm.main([*TINY, "--out", str(tmp_path)]) == 1
    assert "from a run with --parallel ddp or fsdp" in capsys.readouterr().err

    assert run("fsdp", 3, tmp_path, "--only", "pumice") == 0
    expected = alone["pumice"]["training_loss"]
    assert history(tmp_path)["training_loss"] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused_until_restart(tmp_path, capsys):
    assert run("fsdp", 2, tmp_path, "--only", "pumice") == 0
    next(tmp_path.glob("pumice.shards/*/*.distcp")).write_bytes(b"")
    assert run("fsdp", 2, tmp_path, "--only", "pumice") == 1
    assert "is damaged" in capsys.readouterr().out
    assert run("fsdp", 2, tmp_path, "--only", "pumice", "--restart") == 0


@pytest.mark.slow
def test_deepspeed_refuses_another_number_of_ranks(tmp_path, capsys):
    assert run("deepspeed", 1, tmp_path, "--only", "pumice", "--steps", "1") == 0
    assert run("deepspeed", 2, tmp_path, "--steps", "1") == 1
    assert "save-000001: 1, not 2" in capsys.readouterr().out


@pytest.mark.slow
def test_torchrun_tunes_and_exports_a_pretrained_model(pretrained, tmp_path):
    import transformers

    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port), finetune_lm.__file__]
    options = ["--steps", "4", "--context", "16", "--device", "cpu", "--lr", "0.01"]
    subprocess.run(
        [*launcher, *pretrained, *options, "--dtype", "float32", "--parallel", "fsdp"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    out = tmp_path / "runs/tiny-fsdp"
    tuned = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    tokens = transformers.AutoTokenizer.from_pretrained(out / "model")(
        corpus.read_text(tmp_path / "text.txt"), add_special_tokens=False
    ).input_ids
    loss = training.next_token_loss(tuned, corpus.Corpus(tokens, 16).validation).item()
    first, *_, last = history(out)["validation_loss"].values()
    assert loss == pytest.approx(last, rel=1e-5)
    assert last < 0.99 * first
    assert history(out, "torch")["peak_bytes"] > 0  # only a fresh program measures it


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ({}, ["--parallel", "ddp"], "needs a launcher"),
        ({"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "a"}, [], "give --parallel"),
        ({"WORLD_SIZE": "6", "RANK": "0", "LOCAL_RANK": "0"}, ["--parallel", "ddp"], "at least 6"),
    ],
)
def test_a_wrong_launch_is_refused(environment, arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(SystemExit, match="2"):
        finetune_lm.parse_arguments([*TINY, *arguments])
    assert message in capsys.readouterr().err

import os
import signal
import subprocess
import sys

import pytest
import torch

import checkpoint
import corpus
import finetune_lm
import models
import training
from archives import with_a_flipped_bit, with_a_tensor_flagged_as_a_directory
from common import InputError
from pumice.distributed import new_checkpoint

TINY = ["--steps", "12", "--batch-size", "4", "--context", "16", "--device", "cpu"]
TINY += ["--lr", "5e-3"]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch, _tiny_llama):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "VALIDATION_TOKENS", 64)


def run(*arguments):
    return finetune_lm.main([*TINY, *arguments])


def load(path):
    return torch.load(path, weights_only=True)


def test_both_sides_learn_from_the_same_batches(tmp_path, capsys, monkeypatch):
    # The models round differently, so what goes into them is compared, not their losses.
    loss_of, calls = training.next_token_loss, []

    def recording(model, batch):
        calls.append((batch, torch.nn.utils.parameters_to_vector(model.parameters()).detach()))
        return loss_of(model, batch)

    monkeypatch.setattr(training, "next_token_loss", recording)
    assert run() == 0
    (batches, weights), half = zip(*calls, strict=True), len(calls) // 2
    assert torch.equal(torch.cat(batches[:half]), torch.cat(batches[half:]))
    assert (weights[0].dtype, weights[half].dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(weights[0], weights[half].bfloat16())
    ours, theirs = (load(f"runs/small-llama/{name}.pt")["history"] for name in ("pumice", "torch"))
    assert ours["training_loss"] == pytest.approx(theirs["training_loss"], rel=0.02)
    assert ours["validation_loss"][12] < 0.8 * ours["validation_loss"][0]
    assert ours["state_bytes"] < 0.3 * theirs["state_bytes"]
    assert f"{ours['validation_loss'][12]:.4f}" in capsys.readouterr().out
    assert (tmp_path / "runs/small-llama/loss.png").read_bytes().startswith(b"\x89PNG")


def test_only_pumices_side_is_prepared_and_takes_the_dtype(monkeypatch, capsys):
    prepared = []
    monkeypatch.setattr(finetune_lm, "prepare", lambda model: prepared.append(model) or model)
    assert run("--steps", "2", "--dtype", "float32") == 0
    assert [model.dtype for model in prepared] == [torch.float32]
    assert run("--steps", "2") == 1
    assert "dtype was float32 and is now bfloat16" in capsys.readouterr().err


def test_the_lean_recipe_learns_with_less_state_and_is_not_resumed_as_another(capsys):
    assert run("--only", "pumice", "--lean") == 0
    saved = load("runs/small-llama/pumice.pt")
    group, losses = saved["optimizer"]["param_groups"][0], saved["history"]["validation_loss"]
    assert (group["state_bits"], group["gradient_bits"], group["max_grad_norm"]) == (4, 8, 1)
    assert losses[12] < 0.8 * losses[0]
    assert run("--only", "pumice") == 1
    assert "lean was True and is now False" in capsys.readouterr().err


def test_the_program_hands_over_to_a_copy_that_reports_on_both_sides(tmp_path, capsys):
    arguments, folders = [*TINY, "--restart"], []
    finetune_lm.main(arguments, lambda: folders.append(os.listdir("runs/small-llama")))
    assert folders == [["pumice.pt"]]
    assert finetune_lm.main([*arguments, finetune_lm.HANDED_OVER], pytest.fail) == 0
    ours, theirs = (load(f"runs/small-llama/{name}.pt")["history"] for name in ("pumice", "torch"))
    *_, first, second, ratios = capsys.readouterr().out.splitlines()
    assert first.endswith(f"{ours['validation_loss'][12]:.4f}")
    assert second.endswith(f"{theirs['validation_loss'][12]:.4f}")
    assert "unknown" not in first + second
    assert ratios.startswith("pumice / torch")


def test_a_pipe_is_read_once_for_both_sides(capsys):
    reading, writing = os.pipe()
    os.write(writing, b"pumice floats. " * 100)
    os.close(writing)
    status = finetune_lm.main([*TINY, "--steps", "1", "--text", f"/dev/fd/{reading}"], pytest.fail)
    os.close(reading)
    assert status == 0
    assert "unknown" in capsys.readouterr().out.splitlines()[-2]


@pytest.mark.slow
def test_the_script_measures_each_side_in_a_fresh_program():
    command = [sys.executable, finetune_lm.__file__, *TINY, "--steps", "2", "--text", "text.txt"]
    with open("text.txt", "w") as file:
        file.write("pumice floats. " * 20)
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.count("Training small Llama") == output.count("pumice / torch") == 1
    ours, theirs = (load(f"runs/small-llama/{name}.pt")["history"] for name in ("pumice", "torch"))
    assert 1.5 * theirs["state_bytes"] < theirs["peak_bytes"] < 200e6
    assert 1.5 * ours["state_bytes"] < ours["peak_bytes"] < theirs["peak_bytes"]


def test_the_table_gives_rates_and_ratios():
    histories = {
        "pumice": checkpoint.History([], {0: 4.0, 3: 2.02}, [9.0, 0.5, 0.5], 0, 100_000_000),
        "torch": checkpoint.History([], {0: 4.0, 3: 2.0}, [1.0, 1.0, 0.1], 0, 400_000_000),
    }
    settings = checkpoint.Settings("model", "text", 3, 2, 50, 0.1, 0)
    table = finetune_lm.report.table(histories, dict.fromkeys(histories, settings))
    assert [" ".join(line.split()) for line in table.splitlines()[1:]] == [
        "pumice, float32 200.0 100 MB 4.000 -> 2.0200",
        "torch, float32 100.0 400 MB 4.000 -> 2.0000",
        "pumice / torch 2.00x 25.0% +1.00%",
    ]


def test_the_peak_is_that_of_steps_and_not_of_saving(monkeypatch):
    def with_scratch(function, size):
        def call(*arguments):
            torch.ones(size, dtype=torch.uint8)
            return function(*arguments)

        return call

    monkeypatch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoint, "save", with_scratch(checkpoint.save, 200_000_000))
    schedule = with_scratch(training.warmup_and_decay, 50_000_000)
    monkeypatch.setattr(training, "warmup_and_decay", schedule)
    assert run("--steps", "2", "--only", "torch") == 0
    assert 45e6 < load("runs/small-llama/torch.pt")["history"]["peak_bytes"] < 150e6


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_the_loss_is_the_next_tokens_whether_or_not_the_model_shifts_labels(family, pretrained):
    import transformers

    if family == "bart":
        sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
        config = transformers.BartConfig(vocab_size=300, d_model=32, **sizes)
        transformers.BartForCausalLM(config).save_pretrained("tiny")
    model, batch = models.PretrainedModel("tiny", 16).create("float32"), torch.randint(300, (2, 9))
    assert model.takes_shift_labels == (family == "gpt2")
    expected = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.mT, batch[:, 1:])
    torch.testing.assert_close(training.next_token_loss(model, batch), expected)


@pytest.mark.parametrize("name", ["pumice", "torch"])
def test_resuming_after_a_signal_gives_the_uninterrupted_result(name, pretrained, monkeypatch):
    arguments = [*pretrained, "--only", name]
    assert run(*arguments, "--out", "whole") == 0

    schedule = training.warmup_and_decay

    def interrupt_at_step_5(step, steps):
        if step == 5:
            # A job scheduler and torchrun may each send one.
            for each in [signal.SIGINT] if name == "torch" else [signal.SIGTERM] * 2:
                signal.raise_signal(each)
        return schedule(step, steps)

    monkeypatch.setattr(training, "warmup_and_decay", interrupt_at_step_5)
    assert run(*arguments, "--out", "split") == 130
    assert len(load(f"split/{name}.pt")["history"]["training_loss"]) == 5
    assert run(*arguments, "--out", "split") == 0

    whole, split = load(f"whole/{name}.pt"), load(f"split/{name}.pt")
    torch.testing.assert_close(split["model"], whole["model"], rtol=0, atol=0)
    assert split["history"]["validation_loss"] == whole["history"]["validation_loss"]


def test_the_tuned_model_loads_from_its_folder(pretrained):
    import transformers

    for _ in range(2):  # the second run finds the folder there already
        assert run(*pretrained, "--only", "pumice") == 0
    tuned = transformers.pipeline("text-generation", "runs/tiny/model", device="cpu")
    torch.testing.assert_close(tuned.model.state_dict(), load("runs/tiny/pumice.pt")["model"])
    assert tuned("The", max_new_tokens=3)[0]["generated_text"].startswith("The")


def test_a_checkpoint_from_other_settings_is_refused_and_kept(tmp_path, capsys):
    assert run("--only", "torch") == 0
    path = tmp_path / "runs/small-llama/torch.pt"
    saved = path.read_bytes()
    assert run("--seed", "1") == 1
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    assert run("--restart", "--text", "missing.txt") == 1
    assert path.read_bytes() == saved
    assert not path.with_name("pumice.pt").exists()

    path.write_bytes(saved[:1000])
    assert run() == 1
    assert "damaged" in capsys.readouterr().err
    assert run("--restart", "--seed", "1", "--only", "torch") == 0
    assert load(path)["settings"]["seed"] == 1


SETTINGS = checkpoint.Settings("model", "text", 1, 1, 1, 0.1, 0)


@pytest.mark.parametrize(
    "damage", [with_a_flipped_bit, with_a_tensor_flagged_as_a_directory, lambda data: data[:-1]]
)
def test_an_altered_checkpoint_changes_nothing(tmp_path, damage):
    path, (saved, model) = tmp_path / "run.pt", (torch.nn.Linear(4, 4) for _ in range(2))
    checkpoint.save(
        path, SETTINGS, saved, torch.optim.SGD(saved.parameters(), lr=1), checkpoint.History()
    )
    path.write_bytes(damage(path.read_bytes()))
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    before = model.weight.tolist(), model.bias.tolist(), optimizer.state_dict()
    with pytest.raises(InputError, match="damaged"):
        checkpoint.restore(path, SETTINGS, model, optimizer)
    assert (model.weight.tolist(), model.bias.tolist(), optimizer.state_dict()) == before


def test_an_altered_parallel_checkpoint_is_refused_before_training(tmp_path):
    with new_checkpoint(checkpoint.path_of(tmp_path, "run", parallel=True)) as folder:
        (folder / "weights").write_text("0")
    next(tmp_path.rglob("weights")).write_text("1")
    with pytest.raises(InputError, match=r"weights is damaged.*--restart"):
        checkpoint.check_resumable(tmp_path, "run", SETTINGS, "ddp or fsdp", 1)


def test_a_failed_save_leaves_the_previous_checkpoint(tmp_path, monkeypatch, capsys):
    save = torch.save

    def fill_the_disk_at_step_3(contents, file):
        if len(contents["history"]["training_loss"]) == 3:
            file.write(b"PK")
            raise OSError("No space left on device")
        save(contents, file)

    monkeypatch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(torch, "save", fill_the_disk_at_step_3)
    assert run() == 1
    assert "No space left" in capsys.readouterr().err
    (path,) = (tmp_path / "runs/small-llama").iterdir()
    assert len(load(path)["history"]["training_loss"]) == 2


def test_divergence_is_reported(capsys):
    assert run("--lr", "1e30") == 1
    assert "try a smaller --lr" in capsys.readouterr().err


def test_a_context_beyond_the_models_is_refused(pretrained, capsys):
    assert run(*pretrained, "--context", "17") == 1
    assert "at most 16 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "0"], "--steps must be positive"),
        (["--lr", "nan"], "--lr must be positive"),
        (["--model", "runs/model/model"], "would overwrite --model"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert message in capsys.readouterr().err

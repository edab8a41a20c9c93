import signal

import pytest
import torch

import checkpoint
import corpus
import finetune_lm
import training
from archives import with_a_flipped_bit, with_a_tensor_flagged_as_a_directory
from common import InputError
from pumice.distributed import new_checkpoint

TINY = ["--steps", "12", "--batch-size", "4", "--context", "16", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "VALIDATION_TOKENS", 64)


def run(*arguments):
    return finetune_lm.main([*TINY, *arguments])


def load(path):
    return torch.load(path, weights_only=True)


def test_both_optimizers_learn_from_the_same_batches(tmp_path, capsys, monkeypatch):
    # The models' norms round differently, so what goes into them is compared, not their losses.
    loss_of, calls = training.next_token_loss, []

    def recording(model, batch):
        calls.append((batch, torch.nn.utils.parameters_to_vector(model.parameters()).detach()))
        return loss_of(model, batch)

    monkeypatch.setattr(training, "next_token_loss", recording)
    assert run() == 0
    (batches, weights), half = zip(*calls, strict=True), len(calls) // 2
    assert torch.equal(torch.cat(batches[:half]), torch.cat(batches[half:]))
    assert torch.equal(weights[0], weights[half])
    ours, theirs = (load(f"runs/small-gpt/{name}.pt")["history"] for name in ("pumice", "torch"))
    assert ours["training_loss"] == pytest.approx(theirs["training_loss"], rel=0.02)
    assert ours["validation_loss"][12] < 0.8 * ours["validation_loss"][0]
    assert ours["state_bytes"] < 0.3 * theirs["state_bytes"]
    assert f"{ours['validation_loss'][12]:.4f}" in capsys.readouterr().out
    assert (tmp_path / "runs/small-gpt/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["pumice", "torch"])
def test_resuming_after_ctrl_c_gives_the_uninterrupted_result(name, pretrained, monkeypatch):
    arguments = [*pretrained, "--only", name]
    assert run(*arguments, "--out", "whole") == 0

    schedule = training.warmup_and_decay

    def interrupt_at_step_5(step, steps):
        if step == 5:
            signal.raise_signal(signal.SIGINT)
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
    path = tmp_path / "runs/small-gpt/torch.pt"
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
    (path,) = (tmp_path / "runs/small-gpt").iterdir()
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

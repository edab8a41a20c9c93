import pytest
import torch

import pumice.optim

ARGUMENTS = {
    "learning_rate": 3e-3,
    "adam_beta1": 0.7,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.5,
    "max_grad_norm": 0.1,
}


@pytest.fixture
def trainer(tmp_path):
    import transformers

    def build(optimizer=None, options=None, **arguments):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=80, num_hidden_layers=1, **sizes)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(80, (16, 8))]
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        return transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            transformers.TrainingArguments(
                tmp_path, max_steps=4, save_steps=2, **quiet, **arguments
            ),
            train_dataset=rows,
            optimizer_cls_and_kwargs=optimizer and (optimizer, options or {}),
        )

    return build


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.model.state_dict()


def test_the_run_is_that_of_trainers_own_adamw(trainer):
    ours = trained(trainer(pumice.optim.AdamW, {"state_bits": 32}, **ARGUMENTS))
    torch.testing.assert_close(ours, trained(trainer(**ARGUMENTS)), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LAMB", {"betas": (0.7, 0.9), "eps": 1e-4}),
        ("AdEMAMix", {"betas": (0.7, 0.9, 0.9999), "eps": 1e-4}),
        ("Lion", {"betas": (0.7, 0.9)}),
        ("Adagrad", {"eps": 1e-10}),
        ("SGD", {}),
        ("Muon", {"adamw_betas": (0.7, 0.9), "adamw_eps": 1e-4, "eps": 1e-7}),
    ],
)
def test_each_class_takes_the_arguments_that_it_has(name, expected, trainer):
    groups = trainer(getattr(pumice.optim, name), **ARGUMENTS).create_optimizer().param_groups
    assert {group["weight_decay"] for group in groups} == {0.5, 0}
    assert all(group.items() >= (expected | {"lr": 3e-3}).items() for group in groups)


def test_a_keyword_replaces_an_argument_that_is_left_at_its_default(trainer):
    optimizer = trainer(pumice.optim.AdamW, {"lr": 0.01}, adam_beta2=0.95).create_optimizer()
    assert (optimizer.defaults["lr"], optimizer.defaults["betas"]) == (0.01, (0.9, 0.95))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.01}, "learning_rate=0.003; give only one"),
        ({"betas": (0.7, 0.99)}, "adam_beta2=0.9; give only one"),
        ({"weight_decay": 0.1}, "move it to the training arguments"),
    ],
)
def test_a_contradiction_is_refused(options, message, trainer):
    with pytest.raises(ValueError, match=message):
        trainer(pumice.optim.AdamW, options, **ARGUMENTS).create_optimizer()


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({}, "max_grad_norm=0"),
        ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "gradient_accumulation_steps=1"),
    ],
)
def test_no_weight_steps_in_backward_if_trainer_needs_gradients(
    is_built, arguments, remedy, trainer
):
    run = trainer(pumice.optim.AdamW, {"step_in_backward": True}, **arguments)
    if is_built:
        run.optimizer = pumice.optim.AdamW(run.model.parameters(), step_in_backward=True)
    with pytest.raises(ValueError, match=f"set {remedy}, or use gradient_bits=8"):
        run.train()
    torch.testing.assert_close(run.model.state_dict(), trainer().model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"gradient_bits": 8, "state_bits": 4}])
def test_muon_finds_the_hidden_matrices_and_resumes(options, trainer, tmp_path):
    first = trainer(pumice.optim.Muon, options, **ARGUMENTS)
    whole = trained(first)
    groups = first.optimizer.param_groups
    outline = [(each["use_muon"], each["weight_decay"], len(each["params"])) for each in groups]
    assert outline == [(True, 0.5, 7), (False, 0.5, 2), (False, 0, 3)]
    resumed = trained(trainer(pumice.optim.Muon, options, **ARGUMENTS), tmp_path / "checkpoint-2")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [pumice.optim.AdamW, pumice.optim.Muon])
def test_stepping_in_backward_is_the_same_run(optimizer, trainer):
    arguments = ARGUMENTS | {"max_grad_norm": 0}
    early = trained(trainer(optimizer, {"step_in_backward": True}, **arguments))
    torch.testing.assert_close(early, trained(trainer(optimizer, **arguments)), rtol=0, atol=0)

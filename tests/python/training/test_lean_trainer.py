"""The memory-saving options under Trainer, with `prepare`, checkpointing and LoRA."""

import pytest
import torch

import pumice
import pumice.optim
from optim.support import assert_identical, change_error


def trained(folder, options, lora, checkpoint=None, **arguments):
    """The trained weights before and after, and the norms that Trainer logged."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=80, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    model = pumice.prepare(transformers.LlamaForCausalLM(config).bfloat16())
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=64))
    trainable = [each for each in model.parameters() if each.requires_grad]
    start = [each.detach().clone() for each in trainable]
    arguments |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder, max_steps=3, save_steps=2, gradient_checkpointing=True, **arguments
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(80, (32, 8))],
        optimizer_cls_and_kwargs=(pumice.optim.AdamW, {"weight_bits": 24, **options}),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return start, trainable, [log["grad_norm"] for log in trainer.state.log_history[:-1]]


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_clips_accumulates_and_resumes_packed_gradients(lora, tmp_path):
    arguments = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01, "learning_rate": 0.01}
    start, plain, norms = trained(tmp_path, {}, lora, **arguments)
    _, packed, packed_norms = trained(tmp_path, {"gradient_bits": 8}, lora, **arguments)
    assert 0 < change_error(packed, plain, start) < 0.2
    assert packed_norms == pytest.approx(norms, rel=0.05)
    resumed = trained(tmp_path, {"gradient_bits": 8}, lora, tmp_path / "checkpoint-2", **arguments)
    assert_identical(resumed[1], packed)


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_steps_in_backward_and_logs_the_norm(lora, tmp_path):
    _, plain, norms = trained(tmp_path, {}, lora, max_grad_norm=0)
    _, early, early_norms = trained(tmp_path, {"step_in_backward": True}, lora, max_grad_norm=0)
    assert_identical(early, plain)
    assert early_norms == pytest.approx(norms, rel=0.01)

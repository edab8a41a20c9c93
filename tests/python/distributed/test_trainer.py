"""Trainer under FSDP2, which shards the model only after the optimizer has been built."""

import pytest
import torch

import pumice.optim
import ranks
from distributed.test_accelerate import choose_fsdp, weights_of
from optim.support import assert_identical, change_error
from pumice._engine.packed import PackedGradient
from pumice.optim.spent import SpentGradient


def trained(folder, optimizer, options, checkpoint=None, kind="FULL_STATE_DICT", **arguments):
    """The weights before and after, and the types of one weight's gradients."""
    import accelerate
    import transformers

    gradients = set()

    class Trainer(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            plugin = accelerate.FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            choose_fsdp(self.accelerator, plugin)
            self.is_fsdp_enabled = True

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.add(type(model.model.layers[0].mlp.up_proj.weight.grad._local_tensor))

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=81, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    model = pumice.prepare(transformers.LlamaForCausalLM(config).bfloat16(), verbose=False)
    start = [each.detach().clone() for each in model.parameters()]
    arguments |= {"fsdp": True, "fsdp_config": {"state_dict_type": kind}, "learning_rate": 0.01}
    arguments |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    Trainer(
        model,
        transformers.TrainingArguments(
            folder, max_steps=3, save_steps=2, per_device_train_batch_size=1, **arguments
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(81, (16, 8))],
        optimizer_cls_and_kwargs=(optimizer, {"weight_bits": 24, "state_bits": 4, **options}),
        callbacks=[Watcher()],
    ).train(resume_from_checkpoint=checkpoint)
    return start, weights_of(model), gradients


def pack_gradients(folder):
    arguments = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01}
    run = folder, pumice.optim.AdamW
    start, plain, _ = trained(*run, {}, **arguments)
    _, packed, gradients = trained(*run, {"gradient_bits": 8}, **arguments)
    assert gradients == {PackedGradient}
    assert 0 < change_error(packed, plain, start) < 0.3
    resumed = trained(*run, {"gradient_bits": 8}, folder / "checkpoint-2", **arguments)
    assert_identical(resumed[1], packed)


def step_in_backward(folder):
    arguments = {"kind": "SHARDED_STATE_DICT", "max_grad_norm": 0}
    run = folder, pumice.optim.Muon
    _, plain, _ = trained(*run, {}, **arguments)
    _, early, gradients = trained(*run, {"step_in_backward": True}, **arguments)
    assert gradients == {SpentGradient}
    assert_identical(early, plain)
    resumed = trained(*run, {"step_in_backward": True}, folder / "checkpoint-2", **arguments)
    assert_identical(resumed[1], early)


def save_memory_in_both_ways(folder):
    pack_gradients(folder / "packed")
    step_in_backward(folder / "early")


@pytest.mark.slow
def test_trainer_saves_memory_from_its_first_step_and_resumes(tmp_path):
    ranks.run(save_memory_in_both_ways, 2, tmp_path)

import pytest
import torch

import pumice.optim
from corpus import python_reference

MODEL = "distilbert/distilgpt2"


@pytest.mark.slow
def test_trainer_fine_tunes_distilgpt2_and_resumes_to_the_same_loss(tmp_path):
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(python_reference()[:2000]).input_ids
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[:96]).view(3, 32)]

    def fine_tune(folder, save_strategy, checkpoint=None):
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            max_steps=7,
            per_device_train_batch_size=1,
            logging_steps=1,
            save_strategy=save_strategy,
            save_steps=4,
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL),
            arguments,
            train_dataset=rows,
            eval_dataset=rows,
            optimizer_cls_and_kwargs=(pumice.optim.AdamW, {"lr": 1e-4}),
        )
        untuned = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint=checkpoint)
        assert type(trainer.optimizer.optimizer) is pumice.optim.AdamW
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return untuned, losses, trainer.evaluate()["eval_loss"]

    untuned, losses, tuned = fine_tune(tmp_path, "steps")
    assert tuned < 0.8 * untuned
    _, resumed_losses, resumed = fine_tune(tmp_path / "resumed", "no", tmp_path / "checkpoint-4")
    assert len(resumed_losses) == 7
    assert (resumed_losses, resumed) == (losses, tuned)

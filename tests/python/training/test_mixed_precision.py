"""Frameworks that scale the loss treat the optimizers as they treat torch's."""

import importlib
from contextlib import nullcontext

import pytest
import torch

import pumice.optim
from optim.support import assert_same_change, weights
from pumice import fp8

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    accelerate = importlib.import_module("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("kind", [pumice.optim.AdamW, pumice.optim.Lion, fp8.AdamW])
def test_accelerate_holds_the_schedule_when_the_scaler_overflows(kind, accelerator):
    # Accelerate makes one only on a GPU.
    accelerator.scaler = torch.amp.GradScaler("cpu", 1024.0)
    (weight,) = weights([(5,)])
    inner = kind([weight], lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
    optimizer, scheduler = accelerator.prepare(inner, schedule)
    for factor, skipped, lr in [(1, False, 0.05), (torch.inf, True, 0.05), (1, False, 0.025)]:
        accelerator.backward(factor * weight.sum())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert optimizer.step_was_skipped == inner.step_skipped == skipped
        assert inner.param_groups[0]["lr"] == lr
    assert weight.isfinite().all()


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.filterwarnings("ignore")
def test_lightning_clips_under_mixed_precision(precision):
    lightning = importlib.import_module("lightning.pytorch")

    def fit(kind):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                (self.weight,) = weights([(5,)])

            def training_step(self, x):
                return (self.weight * x).sum()

            def configure_optimizers(self):
                return kind(self.parameters(), lr=1.0)

        scaler = torch.amp.GradScaler("cpu", 1024.0) if precision == "16-mixed" else None
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            gradient_clip_val=0.5,
            plugins=[lightning.plugins.MixedPrecision(precision, "cpu", scaler)],
            **quiet,
        )
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(5.0)[None]))
        return model.weight

    ours, start = fit(pumice.optim.SGD), weights([(5,)])
    assert_same_change(ours, fit(torch.optim.SGD), start)
    assert (ours - start[0]).norm().item() == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("setting", [{}, {"gradient_clip_val": 1}, {"accumulate_grad_batches": 2}])
@pytest.mark.filterwarnings("ignore")
def test_no_weight_steps_in_backward_if_lightning_needs_gradients(setting):
    lightning = importlib.import_module("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, x):
            return (self.weight * x).sum()

        def configure_optimizers(self):
            return pumice.optim.SGD(self.parameters(), lr=1.0, step_in_backward=True)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet, **setting)
    with (
        pytest.raises(ValueError, match=f"set {next(iter(setting))}=") if setting else nullcontext()
    ):
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(3)))
    assert model.weight == (0 if setting else -3)

"""What torch and the libraries around it do to a model, done to a converted one."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import swa_utils

import pumice.optim
from fp8.cast_reference import error
from fp8.optim_support import fit, loss_of, small_model, taken
from pumice import fp8
from pumice.compat import _msamp as msamp
from pumice.fp8 import Recipe
from tiny_llama import TINY_LLAMA


def trained(kind):
    if kind == "msamp":
        plain = nn.Sequential(nn.Linear(67, 80), nn.Tanh(), nn.Linear(80, 5))
        model, optimizer = msamp.initialize(plain, None, "O2")
    else:
        model = small_model(weight_format=kind)
        optimizer = fp8.AdamW(model.parameters())
    return model, fit(model, optimizer, 2)


every_kind = pytest.mark.parametrize("kind", ["float16", "e4m3", "msamp"])


def values_of(model):
    return {name: each.detach().float().clone() for name, each in model.named_parameters()}


def assert_holds(state, values):
    assert all(torch.equal(state[name], each) for name, each in values.items())


def is_compact(model):
    return model[0].weight._store.plain is None


def through_torch(state, folder):
    torch.save(state, folder / "saved.pt")
    return torch.load(folder / "saved.pt", weights_only=True)


def through_async_save(state, folder):
    dcp.async_save(state, checkpoint_id=folder / "saved", no_dist=True).result()
    loaded = {name: torch.zeros(each.shape) for name, each in state.items()}
    dcp.load(loaded, checkpoint_id=folder / "saved", no_dist=True)
    return loaded


def through_safetensors(state, folder):
    from safetensors.torch import load_file, save_file

    save_file(state, folder / "saved.safetensors")
    return load_file(folder / "saved.safetensors")


def through_numpy(state, folder):
    return {name: torch.tensor(each.cpu().numpy()) for name, each in state.items()}


@every_kind
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "saver", [through_torch, through_async_save, through_safetensors, through_numpy]
)
def test_every_saver_gets_the_weights(kind, saver, tmp_path):
    model, _ = trained(kind)
    values, twin = values_of(model), copy.deepcopy(model)
    assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
    assert_holds(saver(model.state_dict(), tmp_path), values)
    parameters = {name: each.detach() for name, each in twin.named_parameters()}
    (tmp_path := tmp_path / "parameters").mkdir()
    assert_holds(saver(parameters, tmp_path), values)
    loss_of(model, 0)
    assert is_compact(model)


@every_kind
def test_a_kept_state_dict_shares_the_weights_and_changes_no_step(kind):
    model, optimizer = trained(kind)
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    state = model.state_dict()
    fit(model, optimizer, 2, 2)
    fit(twin, its_optimizer, 2, 2)
    assert_holds(state, values_of(twin))
    state["0.weight"].fill_(0.25)
    fit(model, optimizer, 1, 4)
    assert (model[0].weight - 0.25).abs().max() < 0.002
    del state
    fit(model, optimizer, 1, 5)
    assert is_compact(model)


@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, pumice.optim.AdamW])
def test_other_optimizers_get_ordinary_weights_and_gradients(make_optimizer):
    model = small_model()
    before, optimizer = model[0].weight.clone(), make_optimizer(model.parameters(), 1e-6)
    loss_of(model, 0).backward()
    optimizer.step()
    assert (type(model[0].weight), type(model[0].weight.grad)) == (nn.Parameter, torch.Tensor)
    assert (model[0].weight - before).abs().mean().item() == pytest.approx(1e-6, rel=0.02)


@every_kind
def test_torchs_small_steps_move_a_scaled_weight_as_far(kind):
    model, _ = trained(kind)
    weight = model[0].weight
    plain = nn.Parameter(weight.detach().clone())
    optimizer = torch.optim.AdamW([weight, plain], 1e-5)
    for step in range(3):
        model.zero_grad()
        loss_of(model, step).backward()
        plain.grad = weight.grad.clone()
        optimizer.step()
    assert torch.equal(weight, plain)


def test_small_edits_between_steps_add_up():
    layer = fp8.Linear(64, 64)
    optimizer = fp8.AdamW([layer.weight], lr=0)
    nn.init.ones_(layer.weight)
    layer.weight.grad = torch.ones(64, 64)
    for _ in range(50):
        layer.weight.data.add_(1e-4)
        optimizer.step()
    assert layer.weight.mean().item() == pytest.approx(1.005, abs=2e-4)


def test_a_perturbation_that_is_taken_back_leaves_an_e4m3_weights_master():
    model, optimizer = trained("e4m3")
    weight, noise = model[0].weight, 0.01 * torch.randn(80, 67)
    master = optimizer.state[weight]["master"].float()
    weight.data.add_(noise).sub_(noise)
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert error(optimizer.state[weight]["master"], master) < 1e-4


@pytest.mark.parametrize("format", ["float16", "e4m3"])
def test_an_initializer_in_several_steps_gives_what_it_gives_elsewhere(format):
    def initialized(layer):
        """As timm's trunc_normal_: a value that was rounded to 1 would become infinite."""
        torch.manual_seed(0)
        return layer.weight.data.uniform_(-1, 1).erfinv_().mul_(0.03).clamp_(-2, 2)

    recipe, expected = Recipe(weight_format=format), initialized(nn.Linear(512, 512))
    assert torch.equal(initialized(fp8.Linear(512, 512, recipe=recipe)), expected)
    assert torch.equal(initialized(taken(fp8.Linear(512, 512, recipe=recipe))), expected)


@every_kind
def test_moving_averages_are_those_of_ordinary_copies(kind):
    model, optimizer = trained(kind)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    averaged.update_parameters(model)
    by_state, shadow = copy.deepcopy(model).requires_grad_(False), model[0].weight.detach().clone()
    expected = model[0].weight.detach().float()
    for step in range(5):
        fit(model, optimizer, 1, step)
        averaged.update_parameters(model)
        by_state.state_dict()["0.weight"].lerp_(model.state_dict()["0.weight"], 0.001)
        shadow.lerp_(model[0].weight.detach(), 0.001)
        expected.lerp_(model[0].weight.detach().float(), 0.001)
        for each in (averaged, by_state):
            loss_of(each, 0)
    for average in (averaged.module[0].weight, by_state[0].weight, shadow):
        torch.testing.assert_close(average.float(), expected, rtol=1e-6, atol=0)


@every_kind
def test_weights_can_be_swapped_through_data(kind):
    model, optimizer = trained(kind)
    vector = nn.utils.parameters_to_vector(model.parameters()).detach() + 1
    nn.utils.vector_to_parameters(vector, model.parameters())
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), vector)
    fit(model, optimizer, 1)
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), vector)
    assert vector.mean().item() == pytest.approx(1, abs=0.02)


@every_kind
def test_a_parametrization_can_come_and_go(kind):
    model, optimizer = trained(kind)
    nn.utils.parametrizations.spectral_norm(model[0])
    fit(model, optimizer, 1)
    expected = model.eval()[0].weight.detach()
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    assert torch.equal(model[0].weight, expected)


def test_an_earlier_versions_bfloat16_weight_keeps_its_finer_bits(tmp_path):
    """The fixture is the state dict of this model after a step, and is never written again."""
    state = torch.load(Path(__file__).with_name("bfloat16_version_1.pt"))
    values = state["0.weight"].float()
    assert not torch.equal(values.bfloat16().float(), values)
    for _ in range(2):
        model = fp8.convert(nn.Sequential(nn.Linear(6, 5)).bfloat16())
        fp8.AdamW(model.parameters())
        model.load_state_dict(state)
        assert torch.equal(model[0].weight.float(), values)
        state = through_torch(model.state_dict(), tmp_path)


def test_the_saver_that_earlier_pickles_of_a_model_name_still_saves():
    class Model:
        def save_pretrained(self, folder, *, variant):
            return folder, variant

    save = pickle.loads(b"cpumice.fp8._convert\n_save_pretrained\n.")
    assert save(Model(), "out", variant="a") == ("out", "a")


@pytest.mark.parametrize("format", ["float16", None])
def test_a_finer_weight_takes_over_the_master_of_an_e4m3_one(format):
    model, optimizer = trained("e4m3")
    finer = small_model(weight_format=format)
    resumed = fp8.AdamW(finer.parameters())
    finer.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.param_groups[0]["lr"] = 0.0
    fit(finer, resumed, 1)
    assert torch.equal(finer[0].weight.float(), optimizer.state[model[0].weight]["master"].float())


@every_kind
def test_dlpack_gives_the_weights(kind):
    model, _ = trained(kind)
    values = values_of(model)
    assert_holds(
        {n: torch.from_dlpack(each.detach()) for n, each in model.named_parameters()}, values
    )


def test_a_shared_model_sees_writes_to_its_memory_after_steps():
    model, optimizer = trained("float16")
    model.share_memory()
    fit(model, optimizer, 2)
    memory = model.state_dict()["0.weight"]
    assert memory.is_shared()
    memory.fill_(0.1)
    assert torch.all(model[0].weight == 0.1)


@pytest.mark.parametrize("kind", ["float16", "e4m3"])
def test_a_trained_model_can_go_through_the_meta_device(kind):
    model, _ = trained(kind)
    state, values = copy.deepcopy(model.state_dict()), values_of(model)
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert_holds(values_of(model), values)


def test_a_layer_that_was_cut_down_trains_on():
    model = fp8.convert(nn.Sequential(nn.Linear(8, 6, bias=False)))
    fp8.AdamW(model.parameters())
    kept = model[0].weight[2:].detach().clone()
    model[0].weight.data = model[0].weight.data[2:]
    optimizer = fp8.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    model(torch.ones(3, 8)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model[0].weight.float(), kept - 0.01, atol=1e-3, rtol=0)


def test_converting_leaves_an_earlier_state_dict_alone_and_an_optimizer_keeps_it_current():
    model = nn.Sequential(nn.Linear(8, 8))
    state, values = model.state_dict(), values_of(model)
    fp8.convert(model, Recipe(weight_format="e4m3"))
    assert_holds(state, values)
    state = (model := small_model()).state_dict()
    fit(model, fp8.AdamW(model.parameters()), 1)
    assert_holds(state, values_of(model))


@every_kind
def test_gradients_can_be_summed_by_hand(kind):
    model, _ = trained(kind)
    weight = model[0].weight
    assert type(torch.autograd.grad(loss_of(model, 0), weight)[0]) is torch.Tensor
    model.zero_grad()
    loss_of(model, 0).backward()
    term = weight.grad.clone()
    for _ in range(63):
        weight.grad += term
    assert error(weight.grad, 64 * term) < 1e-6
    weight.grad.data = 3 * term
    loss_of(model, 0).backward()
    assert error(weight.grad, 4 * term) < 0.02


@pytest.mark.parametrize("convert", [fp8.convert, msamp.LinearReplacer.replace])
def test_a_wider_gradient_dtype_is_kept(convert):
    model = nn.Sequential(nn.Linear(8, 8, dtype=torch.bfloat16))
    model[0].weight.grad_dtype = torch.float32
    taken(convert(model))(torch.ones(2, 8, dtype=torch.bfloat16)).sum().backward()
    gradient = model[0].weight.grad
    assert (type(gradient), gradient.dtype) == (torch.Tensor, torch.float32)


def test_a_frozen_e4m3_weight_stays_in_one_byte_through_saving_and_loading():
    model = small_model(weight_format="e4m3").requires_grad_(False)
    torch.save(model.state_dict(), io.BytesIO())
    loss_of(model, 0)
    assert is_compact(model)
    model.load_state_dict(small_model().state_dict())
    assert is_compact(model)


@pytest.mark.slow
@pytest.mark.parametrize("safe_merge", [False, True])
def test_lora_merged_into_e4m3_weights_keeps_its_gain(safe_merge):
    import peft

    base = fp8.convert(nn.Sequential(nn.Linear(64, 64)), Recipe(weight_format="e4m3"))
    x = fp8.quantize(torch.randn(256, 64)).float()
    target = base(x).detach() + x @ (1e-3 * torch.randn(64, 1) @ torch.randn(1, 64))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    first = nn.functional.mse_loss(model(x), target).item()
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    last = nn.functional.mse_loss(model(x), target).item()
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert last < 0.8 * first
    assert nn.functional.mse_loss(merged(x), target).item() == pytest.approx(last, rel=1e-3)


@pytest.fixture
def _fresh_accelerate():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_accelerate")
@every_kind
def test_accelerate_saves_and_resumes(kind, tmp_path):
    import accelerate

    def go_on(load):
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(*trained(kind))
        if load:
            accelerator.load_state(tmp_path)
        else:
            fit(model, optimizer.optimizer, 2, 2)
            accelerator.save_state(tmp_path)
        fit(model, optimizer.optimizer, 2, 4)
        return values_of(model)

    assert_holds(go_on(load=False), go_on(load=True))
    model, x = trained(kind)[0].eval(), torch.randn(2, 67)
    expected = model(x)
    assert torch.equal(accelerate.cpu_offload(model, torch.device("cpu"))(x), expected)


class Around(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        return self.model(input_ids, labels=labels)


@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize(
    ("dtype", "recipe", "wrapped"),
    [
        (torch.float32, Recipe(), True),
        (torch.bfloat16, Recipe(), False),
        (torch.bfloat16, Recipe(weight_format="e4m3"), False),
        (torch.float32, Recipe(scaling="delayed", window=2), False),
    ],
)
def test_trainer_resumes_bit_for_bit(dtype, recipe, wrapped, tmp_path):
    import transformers

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8))]
    config = transformers.LlamaConfig(vocab_size=50, **TINY_LLAMA)

    def run(checkpoint=None):
        model = fp8.convert(transformers.LlamaForCausalLM(config).to(dtype), recipe)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=5, save_steps=3, use_cpu=True, report_to=[], disable_tqdm=True
        )
        transformers.Trainer(
            Around(model) if wrapped else model,
            arguments,
            train_dataset=rows,
            optimizer_cls_and_kwargs=(fp8.AdamW, {"lr": 1e-2}),
        ).train(resume_from_checkpoint=checkpoint)
        return values_of(model) | dict(model.named_buffers())

    assert_holds(run(), run(tmp_path / "checkpoint-3"))


@pytest.mark.slow
def test_lightning_averages_saves_and_resumes(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small_model()

        def training_step(self, batch):
            return loss_of(self.model, int(batch))

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / f"{self.current_epoch}.ckpt")

        def configure_optimizers(self):
            return fp8.AdamW(self.parameters(), 1e-2)

    def run(checkpoint=None):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            gradient_clip_val=0.1,
            callbacks=lightning.pytorch.callbacks.WeightAveraging(),
            enable_checkpointing=False,
            **quiet,
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader([0, 1]), ckpt_path=checkpoint)
        return values_of(module)

    assert_holds(run(), run(tmp_path / "0.ckpt"))

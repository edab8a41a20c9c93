import json

import pytest
import torch

from compat.bitsandbytes_adapter.support import assert_near, run_script, step_with
from pumice.compat._bitsandbytes import optim

TRAINER_OPTIMIZERS = [
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "lion_8bit",
    "ademamix_8bit",
    "rmsprop_bnb_8bit",
]


@pytest.mark.parametrize("company", ["alone", pytest.param("beside", marks=pytest.mark.slow)])
def test_trainer_learns_and_resumes_bit_for_bit(company, tmp_path):
    output = run_script("trainer.py", tmp_path, company, *TRAINER_OPTIMIZERS)
    report = json.loads(output.splitlines()[-1])
    assert report["functional"].startswith("pumice") == (company == "alone")
    for name in TRAINER_OPTIMIZERS:
        run = report[name]
        assert run["module"].startswith("pumice")
        assert run["losses"][-1] < 0.95 * run["losses"][0]
        assert run["resumes"]
        assert run["embedding"] == "torch.float32"
        assert run["matrix"] == ("torch.uint8" if "8bit" in name else "torch.float32")


@pytest.mark.parametrize("order", ["install-first", "import-first"])
def test_the_real_quantized_layers_keep_working(order):
    assert run_script("beside_real.py", order).split()[-1].startswith("pumice")


def test_accelerate_wraps_a_running_optimizer():
    from accelerate import Accelerator

    weights = [torch.nn.Parameter(torch.zeros(4096)) for _ in range(2)]
    plain, inner = (optim.AdamW8bit([weight]) for weight in weights)
    gradients = torch.randn(2, 4096)
    for optimizer in (plain, inner):
        step_with(optimizer, gradients[0])
    wrapped = Accelerator(cpu=True).prepare(inner)
    for optimizer in (plain, wrapped):
        step_with(optimizer, gradients[1])
    assert torch.equal(*weights)
    wrapped.zero_grad(set_to_none=True)
    assert weights[1].grad is None
    assert inner.args.optim_bits == 8


def test_grad_scaler_unscales_and_skips():
    weight = torch.zeros(4096, requires_grad=True)
    optimizer = optim.SGD8bit([weight], lr=1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for slope in (3.0, torch.inf):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight == -3).all()
    assert (optimizer.state[weight]["step"], scaler.get_scale()) == (1, 512)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.5})])
@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_a_scheduler_sets_lr_and_momentum(name, options, lr):
    gradients, weights = torch.randn(8, 50), [torch.zeros(50), torch.zeros(50)]
    for module, weight in zip((optim, torch.optim), weights, strict=True):
        optimizer = getattr(module, name)([weight], lr=lr(0.1), **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, base_momentum=0.1)
        for gradient in gradients:
            step_with(optimizer, gradient)
            scheduler.step()
    assert_near(*weights, 1e-5)


def test_sgd_forgets_its_momentum_while_a_schedule_holds_it_at_zero():
    weight = torch.zeros(1)
    optimizer = optim.SGD([weight], lr=1, momentum=0.5)
    for momentum, gradient in ((0.5, 8.0), (0.0, 2.0), (0.5, 0.0)):
        optimizer.param_groups[0]["betas"] = (momentum, 0)
        step_with(optimizer, torch.tensor([gradient]))
    assert weight == -8 - 2 - 1


def test_the_closure_runs_with_gradients_on():
    weight = torch.ones(3, requires_grad=True)

    def closure():
        loss = weight.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optim.Lion([weight], lr=0.5).step(closure) == 3
    assert (weight == 0.5).all()


def test_a_subclass_may_drive_the_update_as_galores_does():
    class LowRank(optim.optimizer.Optimizer2State):
        def step(self, closure=None):
            self.check_overrides()
            self.to_gpu()
            (group,) = self.param_groups
            (p,) = group["params"]
            state = self.state[p]
            state.setdefault("projector", "the first half")
            whole, gradient = p.data, p.grad
            p.grad = None
            p.data = whole[:4096]
            p.grad = gradient[:4096]
            if "state1" not in state:
                self.init_state(group, p, 0, 0)
            self.prefetch_state(p)
            self.update_step(group, p, 0, 0)
            p.data = whole

    weight, expected = torch.zeros(8192), torch.zeros(4096)
    plain, saved = optim.Adam8bit([expected], block_wise=True), None
    for gradient in torch.randn(3, 8192):
        optimizer = LowRank("adam", [weight], 1e-3, (0.9, 0.999), 1e-8, 0, 8, None, 4096, 100, True)
        if saved:
            optimizer.load_state_dict(saved)
        step_with(optimizer, gradient)
        step_with(plain, gradient[:4096])
        saved = optimizer.state_dict()
    assert torch.equal(weight, torch.cat([expected, torch.zeros(4096)]))


def test_a_subclasss_own_update_step_is_called():
    class Halved(optim.SGD):
        def update_step(self, group, p, gindex, pindex):
            p.grad *= self.get_config(gindex, pindex, group)["betas"][0]
            super().update_step(group, p, gindex, pindex)

    weight = torch.zeros(2)
    step_with(Halved([weight], lr=1, momentum=0.5), torch.ones(2))
    assert (weight == -0.5).all()


def test_a_subclasss_own_settings_and_state_are_used():
    class FirstFrozen(optim.Adam):
        def get_config(self, gindex, pindex, group):
            return super().get_config(gindex, pindex, group) | {"lr": 0.5 * pindex}

    class Loaded(FirstFrozen):
        def init_state(self, group, p, gindex, pindex):
            buffers = {key: self.get_state_buffer(p) for key in ("state1", "state2")}
            self.state[p].update(buffers, step=0)

    for kind in FirstFrozen, Loaded:
        weights = [torch.zeros(1) for _ in range(3)]
        step_with(kind(weights), *torch.ones(3, 1))
        assert torch.cat(weights).tolist() == pytest.approx([0, -0.5, -1])


def test_a_hook_set_on_the_instance_is_called():
    optimizer, calls = optim.Adam([torch.zeros(1)]), []
    optimizer.update_step = lambda *place: calls.append(place[2:])
    step_with(optimizer, torch.ones(1))
    assert calls == [(0, 0)]


def test_a_groups_own_lr_decay_key_is_not_adagrads():
    weight = torch.zeros(1)
    step_with(optim.Adam([{"params": [weight], "lr_decay": 0.9}], lr=1), torch.ones(1))
    assert weight.item() == pytest.approx(-1)

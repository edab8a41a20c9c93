"""The adapter's own checkpoints, and those of old releases. See fixtures/make_fixtures.py."""

import copy
import io

import pytest
import torch

import pumice.optim
from compat.bitsandbytes_adapter.support import (
    HERE,
    NESTED,
    adam_direction,
    assert_near,
    assert_same,
    decoded,
    flat,
    step_with,
)
from pumice.compat._bitsandbytes import optim

SHAPES = [(41, 101), (7,)]
BLOCK_SIZES = {
    "0.35.4": 2048,
    "0.35.4-per-tensor": 0,
    "0.41.0": 2048,
    "0.45.5": 256,
    "pumice-1": 256,
}
LOADERS = {"adapter": optim.Adam8bit, "native": pumice.optim.Adam}


def fixture(name):
    return torch.load(HERE / "fixtures" / f"{name}.pt", weights_only=True)


def zeros(**options):
    return [torch.zeros(shape, **options) for shape in SHAPES]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW8bit", {"percentile_clipping": 5}),
        ("AdamW8bit", {"block_wise": True}),
        ("AdamW32bit", {}),
        ("AdEMAMix8bit", {"t_alpha": 5, "t_beta3": 5}),
        ("LAMB8bit", {"block_wise": False}),
        ("LARS8bit", {"lr": 0.1, "momentum": 0.9}),
        ("PytorchLARS", {"momentum": 0.9}),
        ("RMSprop8bit", {}),
        ("Adagrad8bit", {}),
        ("Lion8bit", {}),
    ],
)
def test_resuming_is_bit_for_bit(device, name, options):
    def train(weights, gradients, checkpoint=None):
        optimizer = getattr(optim, name)(weights, **options)
        if checkpoint:
            optimizer.load_state_dict(checkpoint)
        for each in gradients:
            step_with(optimizer, *each)
        return optimizer.state_dict()

    gradients = [[torch.randn(shape) for shape in SHAPES] for _ in range(4)]
    whole, halves = (zeros(dtype=torch.bfloat16, device=device) for _ in range(2))
    expected, file = train(whole, gradients), io.BytesIO()
    torch.save(train(halves, gradients[:2]), file)
    saved, untouched = (
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True) for _ in range(2)
    )
    assert saved["param_groups"][0]["pumice_format"] == (2 if name == "PytorchLARS" else 1)
    assert_same(train(halves, gradients[2:], saved), expected)
    assert all(map(torch.equal, whole, halves))
    if name == "PytorchLARS":  # As bitsandbytes' own does, it loads as torch's optimizers do.
        assert_same(
            saved["state"], expected["state"] if device.type == "cpu" else untouched["state"]
        )
    else:
        assert_same(saved, untouched)


@pytest.mark.parametrize("name", BLOCK_SIZES)
@pytest.mark.parametrize("loader", [*LOADERS, "native, 32 bits"])
def test_every_layout_resumes(device, name, loader):
    saved, weights = fixture(name), zeros(device=device)
    exact = loader == "native, 32 bits"
    optimizer = pumice.optim.Adam(weights, state_bits=32) if exact else LOADERS[loader](weights)
    optimizer.load_state_dict(saved)
    gradients = [torch.randn(shape) for shape in SHAPES]
    step_with(optimizer, *gradients)
    # The faulty table's levels are first rounded to the standard ones.
    rounded = loader == "native" or name == "0.41.0"
    for index, weight in enumerate(weights):
        state = flat(saved["state"][index])
        mean, square = (decoded(state, number, BLOCK_SIZES[name]) for number in (1, 2))
        expected = -0.01 * adam_direction(mean, square, gradients[index], 4)
        assert_near(weight, expected, 0.03 if rounded else 1e-5)
        assert optimizer.state[weight]["step"] == 4
    state = optimizer.state[weights[0]]
    if loader == "adapter":
        first = flat(saved["state"][0])
        expected = (
            0.999 * decoded(first, 2, BLOCK_SIZES[name]) + 0.001 * gradients[0].double().square()
        )
        assert_near(decoded(state, 2, BLOCK_SIZES[name]), expected, 0.03)
    else:
        assert ("exp_avg" in state) == exact
        assert optimizer.param_groups[0]["decoupled_weight_decay"]
        assert ("grad_norm_history" in state) == ("gnorm_vec" in flat(saved["state"][0]))


@pytest.mark.parametrize(
    "name", ["Adam", "AdamW", "AdEMAMix", "SGD", "RMSprop", "Adagrad", "Lion", "LAMB", "LARS"]
)
def test_the_native_class_takes_over_from_the_adapter(name):
    options = {"lr": 0.1, "momentum": 0.5} if name in ("SGD", "LARS") else {"lr": 0.1}
    weights, gradients = [torch.ones(shape) for shape in SHAPES], list(map(torch.randn, SHAPES))
    adapter = getattr(optim, f"{name}8bit")(weights, **options)
    step_with(adapter, *gradients)
    before, copies = copy.deepcopy(weights), copy.deepcopy(weights)
    native = getattr(pumice.optim, name)(copies, state_bits=32)
    native.load_state_dict(adapter.state_dict())
    assert {key: native.param_groups[0][key] for key in options} == options
    for optimizer in (adapter, native):
        step_with(optimizer, *gradients)
    assert native.state[copies[0]]["step"] == 2
    if name not in ("LAMB", "LARS"):  # These go on by the papers' rules.
        assert_near(copies[0] - before[0], weights[0] - before[0], 1e-4)


def test_a_native_class_keeps_an_option_that_the_adapter_ignored():
    native = pumice.optim.SGD(zeros(), momentum=0.9, nesterov=True)
    native.load_state_dict(optim.SGD(zeros(), 0.1, 0.5).state_dict())
    assert native.param_groups[0]["nesterov"]


def test_a_moment_that_the_adapter_no_longer_uses_still_opens():
    saved = fixture("pumice-1-amsgrad")
    old, weights = flat(saved["state"][0]), zeros()
    native = pumice.optim.Adam(weights, state_bits=32)
    native.load_state_dict(saved)
    assert native.param_groups[0]["amsgrad"]
    assert_near(native.state[weights[0]]["max_exp_avg_sq"], decoded(old, 3), 1e-6)

    optimizer, gradients = optim.Adam8bit(weights), [torch.randn(shape) for shape in SHAPES]
    with pytest.warns(UserWarning, match="amsgrad=True has no effect.*pumice.optim.AdamW"):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], saved["state"])
    step_with(optimizer, *gradients)
    direction = adam_direction(decoded(old, 1), decoded(old, 2), gradients[0], 4)
    assert_near(weights[0], -0.01 * direction, 1e-5)
    assert "state3" not in optimizer.state[weights[0]]


def test_the_fixture_has_the_faulty_table():
    assert len(fixture("0.41.0")["state"][0]["qmap2"]) == 524


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("absmax1", lambda x: x[:-1], r"absmax1 to have shape \[17\] .* or \[3\]"),
        ("absmax2", lambda x: x * torch.nan, "non-finite"),
        ("absmax2", lambda x: None, "absmax2"),
        ("state1", lambda x: x.float(), "uint8"),
        ("state1", lambda x: x.t().contiguous(), "shape"),
        ("state2", lambda x: None, "another optimizer|lacks"),
        ("qmap1", lambda x: x[:100], "qmap1"),
        ("step", lambda x: -1, "step"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(loader, key, damage, message):
    optimizer = LOADERS[loader](zeros())
    step_with(optimizer, *map(torch.ones, SHAPES))
    before, saved = copy.deepcopy(optimizer.state_dict()), fixture("0.45.5")
    saved["state"][0][key] = damage(saved["state"][0][key])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_later_format_is_refused(loader):
    saved = fixture("pumice-1")
    saved["param_groups"][0]["pumice_format"] = 3
    with pytest.raises(ValueError, match="format version 3"):
        LOADERS[loader](zeros()).load_state_dict(saved)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, pumice.optim.AdamW, torch.optim.SGD])
def test_the_adapter_refuses_other_libraries_checkpoints(kind):
    other = kind(zeros())
    step_with(other, *map(torch.ones, SHAPES))
    with pytest.raises(ValueError, match="expected a bitsandbytes checkpoint"):
        optim.AdamW(zeros()).load_state_dict(other.state_dict())


def test_loading_never_rounds_32_bit_state():
    source, weights = optim.Adam32bit(zeros()), zeros()
    step_with(source, *map(torch.ones, SHAPES))
    optimizer = optim.Adam8bit(weights)
    optimizer.load_state_dict(source.state_dict())
    step_with(optimizer, *map(torch.ones, SHAPES))
    assert optimizer.state[weights[0]]["state1"].dtype == torch.float32


@pytest.mark.parametrize(("name", "release"), [("0.35.4", "0.43.1"), ("0.45.5", "0.43.2")])
def test_strided_state_is_read_in_the_order_that_the_kernels_wrote(name, release):
    saved, weights = fixture(name), zeros()
    state = saved["state"][0]
    in_memory = decoded(state, 1, BLOCK_SIZES[name])
    for key in ("state1", "state2"):
        state[key] = state[key].view(101, 41).t()
    optimizer = optim.Adam8bit(weights)
    with pytest.warns(UserWarning, match=release):
        optimizer.load_state_dict(saved)
    loaded = decoded(optimizer.state_dict()["state"][0][NESTED], 1, BLOCK_SIZES[name])
    assert_near(loaded, in_memory.view(101, 41).t() if name == "0.35.4" else in_memory, 0.03)

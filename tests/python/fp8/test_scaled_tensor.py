import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from fp8 import cast_reference as reference
from fp8.cast_reference import FORMATS
from fp8.optim_support import taken
from pumice import fp8
from pumice.fp8 import ScaledTensor, _tensor


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_and_loaded]
VIEWS = [
    lambda t: t,
    lambda t: t.data,
    lambda t: t.t(),
    lambda t: t[1:3],
    lambda t: t[:, ::2],
    lambda t: t.view(-1)[5:9],
    lambda t: t.chunk(2)[0],
    lambda t: t.as_strided((2, 2), (7, 1), 3),
]
WRITES = [
    lambda t: t.add_(100),
    lambda t: t.zero_(),
    lambda t: t.fill_(3),
    lambda t: t.mul_(-2),
    lambda t: t.div_(torch.tensor(4.0)),
    lambda t: t.mul_(torch.full(t.shape, 2.0)),
    lambda t: t.copy_(torch.tensor(7)),
    lambda t: t.copy_(fp8.quantize(torch.full(t.shape, 96.0), "e5m2")),
    lambda t: t.copy_(fp8.quantize(torch.full(t.shape, 96.0), "float16")),
    lambda t: t.clamp_(-0.25, 0.25),
    lambda t: t.__setitem__(0, 5),
    lambda t: t.__setitem__(t > 0, -9),
    lambda t: torch.add(torch.ones(t.shape), 1, out=t),
    lambda t: torch._foreach_add_([torch.ones(2), t], 1),
    lambda t: torch._foreach_mul_([torch.ones(2), t], 8),
]


@pytest.mark.parametrize("per_row", [False, True])
def test_writes_through_any_view_take_effect(per_row):
    for view in VIEWS:
        for write in WRITES:
            scaled = fp8.quantize(torch.randn(4, 6), "float16", per_row=per_row)
            plain = scaled.float()
            assert torch.equal(view(scaled).float(), view(plain))
            write(view(scaled))
            write(view(plain))
            assert torch.equal(
                scaled.float().double(), reference.rounded(plain, "float16", per_row)
            )
            torch.testing.assert_close(
                scaled.amax, reference.amax(plain, per_row).float(), rtol=1e-3, atol=0
            )


def test_a_weight_keeps_what_is_written_through_any_view():
    for view in VIEWS:
        for write in WRITES:
            weight = taken(fp8.Linear(6, 4)).weight.detach()
            plain = weight.float()
            for each in (weight, plain):
                each.add_(1e-6)
                write(view(each))
            assert torch.equal(weight.float(), plain)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.t_(),
        lambda t: t.resize_(3),
        lambda t: t.set_(torch.ones(3)),
        lambda t: t.view(torch.int32),
        lambda t: setattr(t, "data", torch.ones(4, 6)),
    ],
)
def test_what_cannot_take_effect_raises(write):
    with pytest.raises((RuntimeError, TypeError), match="ScaledTensor"):
        write(fp8.quantize(torch.randn(4, 6)))


def test_multiplying_by_a_number_leaves_the_payload():
    scaled = fp8.quantize(torch.randn(50))
    payload, values, amax = scaled.payload.clone(), scaled.float(), scaled.amax.clone()
    scaled.mul_(torch.tensor(-0.3))
    assert torch.equal(scaled.payload, payload)
    assert torch.equal(scaled.float(), values * -0.3)
    assert scaled.amax == amax * 0.3


def test_other_operations_give_ordinary_tensors():
    scaled = fp8.quantize(torch.randn(4, 6))
    values = scaled.dequantize()
    for operation in (torch.zeros_like, torch.exp, lambda t: t @ t.t(), lambda t: t.double()):
        assert type(operation(scaled)) is torch.Tensor
        assert torch.equal(operation(scaled), operation(values))
    assert [type(t) for t in (scaled.float(), scaled.half())] == [torch.Tensor] * 2
    with torch.autocast("cpu"):
        assert torch.equal(scaled @ scaled.t(), values @ values.t())
    with torch.inference_mode():
        assert torch.equal(
            scaled.t().reshape(-1).to(torch.bfloat16), values.t().flatten().bfloat16()
        )
    assert "e4m3" in repr(scaled)


def test_moves_and_clones_stay_scaled_and_independent(device):
    scaled = fp8.quantize(torch.randn(4, 6))
    values = scaled.float()
    for result in (scaled.to(device, copy=True), scaled.clone(), scaled.to(torch.bfloat16)):
        assert isinstance(result, ScaledTensor)
        assert torch.equal(result.float().cpu(), values)
        result.zero_()
    assert torch.equal(scaled.float(), values)
    assert scaled.to("meta").payload.is_meta


def test_gradients_flow_through_decoding():
    scaled = fp8.quantize(torch.randn(5)).requires_grad_()
    (scaled.float().square().sum() + (3 * scaled[1:]).sum()).backward()
    assert torch.equal(scaled.grad, 2 * scaled.detach().float() + torch.tensor([0, 3, 3, 3, 3]))


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("per_row", [False, True])
def test_copies_keep_every_bit(duplicate, per_row):
    for format in FORMATS:
        scaled = fp8.quantize(torch.randn(4, 6).bfloat16(), format, per_row=per_row)
        for original in (scaled, scaled.t()[1:], torch.nn.Parameter(scaled)):
            original.note = "kept"
            result = duplicate(original)
            assert (result.format, result.dtype, result.note) == (format, torch.bfloat16, "kept")
            assert result.requires_grad == isinstance(result, torch.nn.Parameter)
            assert result.requires_grad == original.requires_grad
            assert torch.equal(result.payload, original.payload)
            assert torch.equal(result.float(), original.float())
            result.detach().zero_()
            assert original.any()


def test_the_first_stored_format_still_loads():
    saved = torch.load(Path(__file__).with_name("scaled_version_1.pt"), weights_only=True)
    recipe = fp8.Recipe(scaling="delayed", window=2)
    for layer in (fp8.Linear(3, 2, recipe=recipe), taken(fp8.Linear(3, 2, recipe=recipe))):
        layer.load_state_dict(saved["layer"])
        assert layer.weight.tolist() == [[1, -2, 3], [0.5, 0, 1000]]
        assert layer.input_history.tolist() == [1, 0]
    assert (saved["rows"].format, saved["rows"].tolist()) == ("e5m2", [[1, 2], [-1024, 3072]])


def test_a_later_stored_format_is_refused(monkeypatch):
    monkeypatch.setattr(_tensor, "_FORMAT_VERSION", 2)
    saved = pickle.dumps(fp8.quantize(torch.ones(2)))
    monkeypatch.undo()
    with pytest.raises(ValueError, match="format version 2"):
        pickle.loads(saved)


class Record:
    """Pickles as a scaled tensor would, with some of its record replaced."""

    def __init__(self, tensor, **changes):
        (self.saved,) = tensor.__reduce_ex__(2)[1]
        names = ("payload", "scale", "amax", "format", "dtype")
        parts = zip(names, self.saved["parts"], strict=True)
        self.saved["parts"] = tuple(changes.pop(name, part) for name, part in parts)
        self.saved |= changes

    def __reduce__(self):
        return _tensor._rebuild, (self.saved,)


@pytest.mark.parametrize(
    ("per_row", "changes", "message"),
    [
        (False, {"kind": "other"}, "kind to be one of"),
        (False, {"payload": torch.zeros(3, dtype=torch.uint8)}, "layout"),
        (False, {"layout": ((2, 3), (1, 2), 0)}, "layout"),
        (True, {"payload": torch.zeros(2, 2, dtype=torch.uint8)}, "layout"),
        (True, {"layout": ((2, 3), (3, 1), 1)}, "layout"),
        (True, {"layout": ((2, 3), (-3, 1), 0)}, "layout"),
        (True, {"layout": ((2, 3), (1,), 0)}, "layout"),
        (True, {"layout": "x"}, "layout"),
        (False, {"payload": torch.zeros(2, 3)}, "payload to be"),
        (False, {"dtype": torch.int32}, "dtype to be"),
        (False, {"format": "e3m4"}, "format"),
        (False, {"scale": 1.0}, "parts to be"),
        (True, {"scale": torch.ones(1, 1)}, "scale to be"),
        (False, {"attributes": None}, "attributes"),
    ],
)
def test_a_damaged_record_is_refused_as_it_is_read(per_row, changes, message):
    layer = fp8.Linear(3, 2, bias=False)
    before = layer.weight.clone()
    record = Record(fp8.quantize(torch.ones(2, 3), "e4m3", per_row=per_row), **changes)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(saved_and_loaded({"weight": record}), strict=False)
    assert torch.equal(layer.weight.float(), before)


def test_recasting_in_place_reaches_every_alias(device):
    weight = taken(fp8.Linear(8, 4, device=device)).weight
    master, alias = weight.recast("float16"), weight.detach()[1:]
    assert weight.recast_("e4m3") is weight
    assert isinstance(weight, torch.nn.Parameter)
    assert (weight.payload.dtype, alias.format) == (torch.uint8, "e4m3")
    assert torch.equal(alias.float().cpu().double(), reference.rounded(master.float(), "e4m3")[1:])
    master.add_(1)
    weight.detach().copy_(master)
    assert torch.equal(weight.payload, master.recast("e4m3").payload)


def test_parts_are_checked():
    one = torch.ones(())
    with pytest.raises(ValueError, match=r"payload to be contiguous torch\.uint8"):
        ScaledTensor(torch.ones(2), one, one, "e4m3")
    with pytest.raises(ValueError, match=r"scale to be .* shape \[2, 1\]"):
        ScaledTensor(torch.ones(2, 3).half(), torch.ones(3), one, "float16")

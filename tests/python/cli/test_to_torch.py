import os

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import pumice.optim
from optim.support import TORCH_CLASSES, Case, each, gradient, weights
from optim.test_stored_formats import FIRST, SECOND, built
from pumice._cli import main

SHAPES = [(18, 242), (37,), (), (17, 243), (4100,), (24, 21, 3, 3), (5, 3)]


def stepped(optimizer, parameters):
    """The last parameter gets no state."""
    for parameter in parameters[:-1]:
        parameter.grad = gradient(parameter.shape, 0).to(parameter.dtype)
    optimizer.step()
    return optimizer


@pytest.fixture
def convert(tmp_path):
    def run(saved):
        source, destination = tmp_path / "optimizer.pt", tmp_path / "torch.pt"
        source.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, source)
        status = main(["to-torch", str(source), str(destination)])
        assert status == (0 if destination.exists() else 2)
        return None if status else torch.load(destination, weights_only=True)

    return run


@pytest.mark.parametrize("bits", [4, 8])
@each([*TORCH_CLASSES, Case("Muon")])
def test_the_file_has_what_the_optimizer_would_hand_to_torch(case, bits, convert, capsys):
    parameters = weights(SHAPES[::3] if case.name == "Muon" else SHAPES)
    optimizer = stepped(case.build(parameters, state_bits=bits), parameters)
    result, expected = convert(optimizer.state_dict()), optimizer.torch_state_dict()
    expected["state"].pop(len(parameters) - 1, None)
    torch.testing.assert_close(result["state"], expected["state"], rtol=0, atol=0)
    assert result["param_groups"][0].items() >= expected["param_groups"][0].items()
    assert capsys.readouterr().out.endswith(f"torch.optim.{case.name}\n")
    theirs = getattr(torch.optim, case.name)(parameters)
    theirs.load_state_dict(result)
    stepped(theirs, parameters)


@pytest.mark.parametrize("records", [FIRST, SECOND], ids=["1", "2"])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_each_stored_format_converts(name, records, convert):
    optimizer = built(name, records[name])
    saved = records[name]["checkpoint"]
    groups = [each | {"state_bits": 32} for each in saved["param_groups"]]
    optimizer.load_state_dict(saved | {"param_groups": groups})
    expected = optimizer.torch_state_dict()["state"]
    torch.testing.assert_close(convert(saved)["state"], expected, rtol=0, atol=0)


def test_the_remainders_of_24_bit_weights_are_dropped_only_from_a_copy(convert, capsys, tmp_path):
    parameters = weights(SHAPES, dtype=torch.bfloat16)
    optimizer = stepped(pumice.optim.AdamW(parameters, weight_bits=24), parameters)
    expected = optimizer.torch_state_dict()["state"]
    torch.testing.assert_close(convert(optimizer.state_dict())["state"], expected, rtol=0, atol=0)
    assert "float32_weights" in capsys.readouterr().out
    before = (file := tmp_path / "optimizer.pt").read_bytes()
    assert main(["to-torch", str(file), str(file)]) == 2
    assert file.read_bytes() == before


@pytest.mark.parametrize("bits", [4, 32])
def test_a_gathered_state_dict_keeps_its_names_and_values(bits, convert):
    model = torch.nn.ParameterList(weights([(17, 243), (3,)]))
    optimizer = stepped(pumice.optim.AdamW(model.parameters(), state_bits=bits), list(model))
    result = convert(get_optimizer_state_dict(model, optimizer))
    expected = {"0": optimizer.torch_state_dict()["state"][0]}
    torch.testing.assert_close(result["state"], expected, rtol=0, atol=0)
    assert result["param_groups"][0]["params"] == ["0", "1"]


def with_setting(**setting):
    return pumice.optim.AdamW([{"params": weights(), **setting}]).state_dict()


class Program:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "is damaged"),
        (lambda: b"some text", "is damaged"),
        (Program, "not a file of tensors"),
        (lambda: {"weight": torch.ones(2)}, "not an optimizer's"),
        (lambda: torch.optim.AdamW(weights()).state_dict(), "not saved by a class of pumice"),
        (lambda: pumice.optim.LARS(weights()).state_dict(), "from LARS, which torch does not"),
        (lambda: pumice.optim.Lion(weights()).state_dict(), "from Lion"),
        (lambda: pumice.optim.Muon(weights([(3,)])).state_dict(), "both Muon and AdamW"),
        (lambda: with_setting(odd_shapes=[(0, "x")]), "damaged odd_shapes"),
    ],
)
def test_other_files_are_refused(make, message, convert, capsys):
    assert convert(make()) is None
    assert message in capsys.readouterr().err

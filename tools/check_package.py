"""Checks an installed Pumice from outside the checkout. The argument is its build's PUMICE_CUDA."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import pumice
import pumice.optim
from pumice import _C


def check_contents(with_cuda: bool) -> None:
    folder = Path(pumice.__file__).parent
    assert folder.is_relative_to(sys.prefix), f"{folder} is not the installed copy"
    assert (folder / "py.typed").exists(), "the package is not marked as typed"
    assert (folder / "_C/__init__.pyi").exists(), "the compiled module has no stubs"
    modules = list(folder.glob("*.so"))
    assert len(modules) == 1, f"expected one compiled module, got {modules}"
    assert "simt" not in _C.cpu_backends(), "the package holds the executor"
    assert not hasattr(_C, "set_simt_order"), "the package holds the executor's binding"
    assert (b".nv_fatbin" in modules[0].read_bytes()) == with_cuda, _C.cuda_status()

    # The driver may be absent, torch has its own OpenMP, and one binary serves every torch.
    headers = subprocess.check_output(["readelf", "--dynamic", modules[0]], text=True)
    for library in ("libcuda", "libgomp", "libtorch"):
        assert library not in headers, f"the module links to {library}"


def check_missing_extras() -> None:
    """Only torch is installed here."""
    for extra, code in [
        ("onnx", "import pumice.graph"),
        ("deepspeed", "import pumice.compat; pumice.compat.install(); import msamp.deepspeed"),
    ]:
        result = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True)
        assert f"pumice[{extra}]" in result.stderr, f"`{code}` does not name its extra: {result}"


def check_training() -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(128, 64)
    inputs = torch.randn(256, 128)
    targets = inputs[:, :64]
    optimizer = pumice.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    for _ in range(200):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.01 * losses[0], f"the loss went from {losses[0]} to {losses[-1]}"
    print(f"trained from a loss of {losses[0]:.3g} to {losses[-1]:.3g}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as elsewhere:
        os.chdir(elsewhere)
        subprocess.run([Path(sys.executable).with_name("pumice"), "info"], check=True)
        check_contents(with_cuda=sys.argv[1] == "ON")
        check_missing_extras()
        check_training()

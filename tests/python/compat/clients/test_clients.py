"""Real libraries, each under `python` and under `pumice run`. One process runs many of them."""

import functools
import json
import os
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from accuracy import relative_error

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parent / "scripts/clients.py"
TRANSFORMERS_4 = Path(__file__).parents[4] / "build/transformers-4"
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
RUN = ("-m", "pumice", "run")
SFT = (
    "--model_name_or_path {0}/model --dataset_name {0}/data --output_dir sft --max_steps 2 "
    "--use_cpu --bf16 false --report_to none --save_strategy no --optim adamw_torch "
    "--use_peft --lora_target_modules q_proj"
)
# The clients of each setting, in the order in which they run.
SETTINGS = {
    "without bitsandbytes": [
        "own_imports",
        "compiled_probe",
        "trainer",
        "answers",
        "peft_tuners",
        "timm_norms",
        "timm_optimizers",
        "deepspeed_recognizes",
        "trl_sft",
        "megatron_gpt",
    ],
    "with bitsandbytes": ["trainer", "answers", "peft_tuners", "timm_optimizers"],
    "transformers 4": ["trainer", "answers", "t5"],
}
# Besides bitsandbytes, what would only slow the start, or does not work with transformers 4.
LEFT_OUT = {
    "without bitsandbytes": ("bitsandbytes", "torchao"),
    "with bitsandbytes": ("datasets", "deepspeed", "torchao"),
    "transformers 4": (
        "bitsandbytes",
        "datasets",
        "deepspeed",
        "kernels",
        "peft",
        "torchao",
        "torchvision",
    ),
}


def start(command, folder, **environment):
    environment = os.environ | OFFLINE | {"HF_HOME": str(folder / "cache")} | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_for(setting, folder):
    """Makes an environment of links to this one's packages, so that some are truly missing."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(LEFT_OUT[setting]):
            (packages / package.name).symlink_to(package)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def sft_arguments(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from tiny_llama import TINY_LLAMA

    folder = tmp_path_factory.mktemp("sft")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("abcd.")}, "."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(folder / "model")
    LlamaForCausalLM(LlamaConfig(vocab_size=8, **TINY_LLAMA)).save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text(8 * (json.dumps({"text": "a b c d"}) + "\n"))
    return SFT.format(folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory, sft_arguments):
    @functools.cache
    def report(setting, launcher, clients):
        folder, environment = tmp_path_factory.mktemp("clients"), {}
        (folder / "sft_arguments").write_text(sft_arguments)
        if setting == "transformers 4":
            assert TRANSFORMERS_4.is_dir(), "make test-slow installs transformers 4"
            paths = [str(TRANSFORMERS_4), os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        python = python_for(setting, folder / "venv")
        start([python, *launcher, SCRIPT, "out.pt", *clients], folder, **environment)
        return torch.load(folder / "out.pt", weights_only=True)

    def of(client, setting="without bitsandbytes", launcher=()):
        clients = SETTINGS[setting] if client in SETTINGS[setting] else [client]
        result = report(setting, launcher, tuple(clients))[client]
        assert isinstance(result, dict), result
        return result

    return of


def assert_same(ours, plain):
    assert ours.keys() == plain.keys()
    for name, expected in plain.items():
        assert ours[name] == expected if isinstance(expected, str) else ours[name].equal(expected)


@pytest.mark.parametrize(
    ("setting", "client"),
    [
        (setting, client)
        for setting, clients in SETTINGS.items()
        for client in clients
        if client not in ("own_imports", "trainer", "timm_optimizers", "deepspeed_recognizes")
    ],
)
def test_a_client_that_only_probes_gives_the_same_bits(results, setting, client):
    assert_same(results(client, setting, RUN), results(client, setting))


def test_the_script_itself_gets_the_adapters(results):
    assert results("own_imports", launcher=RUN) == {
        "apex": "pumice.compat._apex.normalization",
        "bitsandbytes": "pumice.compat._bitsandbytes.optim",
    }


@pytest.mark.parametrize("setting", SETTINGS)
def test_trainer_has_its_8_bit_adamw(results, setting):
    ours, plain = results("trainer", setting, RUN), results("trainer", setting)
    assert ("adamw_bnb_8bit" in plain) == (setting == "with bitsandbytes")
    assert ours["adamw_torch"].equal(plain["adamw_torch"])
    expected = plain.get("adamw_bnb_8bit", plain["adamw_torch"])
    assert 0 < relative_error(ours["adamw_bnb_8bit"], expected) < 0.03


@pytest.mark.parametrize("setting", ["without bitsandbytes", "with bitsandbytes"])
def test_timms_optimizers_take_the_same_steps(results, setting):
    ours = results("timm_optimizers", setting, RUN)
    plain = results("timm_optimizers", "with bitsandbytes")
    assert ours.keys() - plain.keys() == {"fusedsgd", "fusedadam", "fusedadamw", "fusedlamb"}
    errors = {name: relative_error(ours[name], plain[name.removeprefix("fused")]) for name in ours}
    limits = {name: 0.05 if "8bit" in name else 1e-4 for name in ours}
    assert {name: error for name, error in errors.items() if not error < limits[name]} == {}


def test_deepspeed_recognizes_the_scripts_optimizers(results):
    assert results("deepspeed_recognizes", launcher=RUN) == {"FusedAdam": True, "AdamW": True}


def test_megatron_trains_on_the_adapter_when_offered_it(results):
    ours = results("megatron_on_apex", launcher=(*RUN, "--offer-to", "megatron"))
    plain = results("megatron_gpt")
    assert ours["last norm"] == "FusedLayerNorm" != plain["last norm"]
    assert ours["gradient norm"] == "pumice.compat._apex.amp_C"
    assert ours["LayerNorm, clipped"].norm() == pytest.approx(0.1, rel=1e-4)
    for name in ("LayerNorm", "LayerNorm, clipped"):
        assert relative_error(ours[name], plain[name]) < 1e-5


def test_trls_script_runs_as_a_module(results, sft_arguments, tmp_path):
    from safetensors.torch import load_file

    python = python_for("without bitsandbytes", tmp_path / "venv")
    start([python, *RUN, "-m", "trl.scripts.sft", *sft_arguments.split()], tmp_path)
    assert_same(load_file(tmp_path / "sft/adapter_model.safetensors"), results("trl_sft"))


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}",
        "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
        "--main_process_port {}",
    ],
    ids=["torchrun", "accelerate"],
)
def test_a_launchers_ranks_have_the_adapters(tmp_path, launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "train.py").write_text(
        "import importlib.util, os, pathlib\n"
        "pathlib.Path(os.environ['RANK']).write_text(importlib.util.find_spec('apex').origin)"
    )
    start([sys.executable, *RUN, *launcher.format(port).split(), "train.py"], tmp_path)
    for rank in "01":
        assert (tmp_path / rank).read_text().endswith("pumice/compat/_apex/__init__.py")

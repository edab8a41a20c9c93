"""Real libraries, each under `python` and under `pumice run`. One process runs many of them."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from accuracy import relative_error

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
TRANSFORMERS_4 = Path(__file__).parents[4] / "build/transformers-4"
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
RUN = ("-m", "pumice", "run")
PLAIN, OURS = "python", "pumice run"
SFT = (
    "--model_name_or_path {0}/model --dataset_name {0}/data --output_dir sft --max_steps 2 "
    "--use_cpu --bf16 false --report_to none --save_strategy no --optim adamw_torch "
    "--use_peft --lora_target_modules q_proj"
)
# In each setting, the clients whose results are compared bit for bit, and those that are not.
PROBING = {
    "without bitsandbytes": [
        "compiled_probe",
        "answers",
        "peft_tuners",
        "timm_norms",
        "megatron_gpt",
    ],
    "with bitsandbytes": ["answers", "peft_tuners"],
    "transformers 4": ["answers", "t5"],
}
OTHERS = {
    "without bitsandbytes": ["trainer"],
    "with bitsandbytes": ["trainer", "timm_optimizers"],
    "transformers 4": ["trainer"],
}
# Besides bitsandbytes, what would only slow the start, or does not work with transformers 4.
LEFT_OUT = {
    "without bitsandbytes": ("bitsandbytes", "deepspeed", "torchao"),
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
    "offered": ("bitsandbytes", "datasets", "torchao"),
}


def start(command, folder, input=None):
    environment = os.environ | OFFLINE | {"HF_HOME": str(folder / "cache")}
    done = subprocess.run(
        command, cwd=folder, env=environment, input=input, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packages_for(setting, folder):
    """Makes a folder of links to this environment's packages, so that some are truly missing."""
    (packages := folder / setting / "site-packages").mkdir(parents=True)
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(LEFT_OUT[setting]):
            (packages / package.name).symlink_to(package)
    return str(packages)


def command_lines(sft_arguments):
    """By setting, and by whether they go through `pumice run`."""
    lines = {}
    for setting in PROBING:
        script = [str(SCRIPTS / "clients.py"), *OTHERS[setting], *PROBING[setting]]
        lines |= {(setting, PLAIN): script, (setting, OURS): [*RUN, *script]}
    lines["without bitsandbytes", PLAIN].append("trl_sft")
    lines["without bitsandbytes", OURS] += ["own_imports", "timm_optimizers"]
    lines["without bitsandbytes", "-m"] = [*RUN, "-m", "trl.scripts.sft", *sft_arguments.split()]
    offered = [str(SCRIPTS / "clients.py"), "deepspeed_recognizes", "megatron_on_apex"]
    lines["offered", OURS] = [*RUN, "--offer-to", "megatron", *offered]
    return lines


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
def folder_of(tmp_path_factory, sft_arguments):
    """Makes all the runs, and then gives the folder in which one succeeded."""
    assert TRANSFORMERS_4.is_dir(), "make test-slow installs transformers 4"
    root, runs = tmp_path_factory.mktemp("clients"), {}
    packages = {setting: packages_for(setting, root) for setting in LEFT_OUT}
    for (setting, way), arguments in command_lines(sft_arguments).items():
        (folder := root / setting / way).mkdir()
        (folder / "sft_arguments").write_text(sft_arguments)
        runs[setting, way] = {
            "arguments": arguments,
            "folder": str(folder),
            "packages": packages[setting],
            "first": [str(TRANSFORMERS_4)] if setting == "transformers 4" else [],
        }
    output = start([sys.executable, SCRIPTS / "forks.py"], root, json.dumps([*runs.values()]))
    statuses = dict(zip(runs, json.loads(output), strict=True))

    def of(setting, way):
        assert statuses[setting, way] == 0, (root / setting / way / "log").read_text()
        return root / setting / way

    return of


@pytest.fixture(scope="module")
def results(folder_of):
    def of(client, setting="without bitsandbytes", way=PLAIN):
        result = torch.load(folder_of(setting, way) / "out.pt", weights_only=True)[client]
        assert isinstance(result, dict), result
        return result

    return of


def assert_same(ours, plain):
    assert ours.keys() == plain.keys()
    for name, expected in plain.items():
        assert ours[name] == expected if isinstance(expected, str) else ours[name].equal(expected)


@pytest.mark.parametrize(
    ("setting", "client"),
    [(setting, client) for setting, clients in PROBING.items() for client in clients],
)
def test_a_client_that_only_probes_gives_the_same_bits(results, setting, client):
    assert_same(results(client, setting, OURS), results(client, setting))


def test_the_script_itself_gets_the_adapters(results):
    assert results("own_imports", way=OURS) == {
        "apex": "pumice.compat._apex.normalization",
        "bitsandbytes": "pumice.compat._bitsandbytes.optim",
    }


@pytest.mark.parametrize("setting", OTHERS)
def test_trainer_has_its_8_bit_adamw(results, setting):
    ours, plain = results("trainer", setting, OURS), results("trainer", setting)
    assert ("adamw_bnb_8bit" in plain) == (setting == "with bitsandbytes")
    assert ours["adamw_torch"].equal(plain["adamw_torch"])
    expected = plain.get("adamw_bnb_8bit", plain["adamw_torch"])
    assert 0 < relative_error(ours["adamw_bnb_8bit"], expected) < 0.03


@pytest.mark.parametrize("setting", ["without bitsandbytes", "with bitsandbytes"])
def test_timms_optimizers_take_the_same_steps(results, setting):
    ours = results("timm_optimizers", setting, OURS)
    plain = results("timm_optimizers", "with bitsandbytes")
    assert ours.keys() - plain.keys() == {"fusedsgd", "fusedadam", "fusedadamw", "fusedlamb"}
    errors = {name: relative_error(ours[name], plain[name.removeprefix("fused")]) for name in ours}
    limits = {name: 0.05 if "8bit" in name else 1e-4 for name in ours}
    assert {name: error for name, error in errors.items() if not error < limits[name]} == {}


def test_deepspeed_recognizes_the_scripts_optimizers(results):
    assert results("deepspeed_recognizes", "offered", OURS) == {"FusedAdam": True, "AdamW": True}


def test_megatron_trains_on_the_adapter_when_offered_it(results):
    ours = results("megatron_on_apex", "offered", OURS)
    plain = results("megatron_gpt")
    assert ours["last norm"] == "FusedLayerNorm" != plain["last norm"]
    assert ours["gradient norm"] == "pumice.compat._apex.amp_C"
    assert ours["LayerNorm, clipped"].norm() == pytest.approx(0.1, rel=1e-4)
    for name in ("LayerNorm", "LayerNorm, clipped"):
        assert relative_error(ours[name], plain[name]) < 1e-5


def test_trls_script_runs_as_a_module(results, folder_of):
    from safetensors.torch import load_file

    saved = folder_of("without bitsandbytes", "-m") / "sft/adapter_model.safetensors"
    assert_same(load_file(saved), results("trl_sft"))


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

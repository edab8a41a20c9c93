"""A training step of an ONNX export, against one of the torch model that it came from.

Both sides have the same weights, batch, loss and optimizer, and neither has dropout, which an
export leaves out. Weights are random, so nothing is downloaded.
"""

import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pumice._cli._bench import _onnx_models
from pumice._cli._bench._case import Case, Contender, Settings, Trial, require_close
from pumice._cli._bench._onnx_models import Task
from pumice.optim import AdamW

# Both passes read a weight, one writes its gradient, and AdamW reads four floats and writes three.
_BYTES_PER_WEIGHT = 40
# The two sides differ by less than single steps do, so each needs a dozen of them.
_SECONDS = 15.0


def cases(settings: Settings) -> Iterator[Case]:
    missing = [name for name in _onnx_models.PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        print(f"The graph family is left out: it needs {', '.join(missing)}.", file=sys.stderr)
        print("pip install 'pumice[bench]' brings them", file=sys.stderr)
        return
    if settings.small:
        yield _Workload(partial(_gpt2, 2, 8, n_layer=1, n_embd=16, n_head=2), settings).case(
            "GPT-2, 1 layer, 2 x 8", 823_824
        )
        return
    scale = 8 if settings.device == "cuda" else 1
    resnet = partial(_onnx_models.resnet18, 8 * scale, 224)
    yield _Workload(resnet, settings).case(
        f"ResNet-18, BatchNorm folded, {8 * scale} x 224 x 224", 11_689_512
    )
    yield _Workload(partial(_onnx_models.resnet18, 80 * scale, 224), settings).case(
        f"ResNet-18, BatchNorm folded, ten times the batch, {80 * scale} x 224 x 224", 11_689_512
    )
    yield _Workload(resnet, settings, trains_batch_norm=True).case(
        f"ResNet-18, BatchNorm training, {8 * scale} x 224 x 224", 11_689_512
    )
    yield _Workload(partial(_distilbert, 4 * scale, 128), settings).case(
        f"DistilBERT, {4 * scale} x 128", 66_955_010
    )
    yield _Workload(partial(_gpt2, 2 * scale, 128, n_layer=6), settings).case(
        f"distilgpt2, {2 * scale} x 128", 81_912_576
    )


def _distilbert(batch: int, length: int) -> Task:
    transformers = importlib.import_module("transformers")
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    return _onnx_models.text_task(model, batch, length)


def _gpt2(batch: int, length: int, **sizes: int) -> Task:
    transformers = importlib.import_module("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))
    return _onnx_models.text_task(model, batch, length)


@dataclass
class _Workload:
    make: Callable[[], Task]
    settings: Settings
    trains_batch_norm: bool = False
    flops: int = 0

    def case(self, name: str, weights: int) -> Case:
        moved = weights * _BYTES_PER_WEIGHT
        return Case(name, moved, self.contenders, lambda: self.flops, seconds=_SECONDS)

    def contenders(self) -> list[Contender]:
        task = self.make()
        with torch.no_grad():
            # An exporter drops zero biases and merges equal weights, which would spare us work.
            for each in task.model.parameters():
                each.add_(torch.randn_like(each), alpha=0.01)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            _onnx_models.export(task, path, optimize=not self.trains_batch_norm)
            exported = importlib.import_module("pumice.graph").load(path)
        for model in (task.model, exported):
            model.to(self.settings.device).train(self.trains_batch_norm)
        inputs = [each.to(self.settings.device) for each in task.inputs.values()]
        task = Task(task.model, task.inputs, task.labels.to(self.settings.device))
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            expected = task.model(*inputs)
        # The backward pass has two products for each one of the forward pass.
        self.flops = 3 * counter.get_total_flops()
        return [
            Contender("pumice", partial(_trial, exported, task, inputs, expected), "onnx"),
            Contender("torch", partial(_trial, task.model, task, inputs, expected)),
        ]


def _trial(model: nn.Module, task: Task, inputs: list[Tensor], expected: Tensor) -> Trial:
    optimizer = AdamW(model.parameters(), lr=1e-6)

    def step() -> Tensor:
        optimizer.zero_grad()
        logits: Tensor = model(*inputs)
        task.loss(logits).backward()
        optimizer.step()
        return logits

    def check() -> None:
        # A GPU's convolutions round to TF32.
        require_close(step(), expected, 1e-2 if expected.is_cuda else 1e-4)
        if not task.loss(step()) < task.loss(expected):
            raise ValueError("wrong result: a step did not lower the loss")

    return Trial(step, check)

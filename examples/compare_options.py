"""Fine-tunes a model once with each option that saves memory, and compares how much each learns.

The measure is the fall in validation loss, as a share of the fall under torch's float32 AdamW.
Every run reads the same batches of the language reference that ships with Python.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import pumice.optim
from checkpoint import Settings
from common import MAX_GRAD_NORM
from corpus import Corpus, python_reference
from engines import OptimizerFactory
from finetune_lm import prepared, torch_adamw
from models import PretrainedModel
from training import train

RECIPES: dict[str, dict[str, Any]] = {
    "The defaults": {},
    "weight_bits=24": {"weight_bits": 24},
    "gradient_bits=8": {"gradient_bits": 8},
    "state_bits=4": {"state_bits": 4},
    "state_bits=4, gradient_bits=8": {"state_bits": 4, "gradient_bits": 8},
    "step_in_backward=True": {"step_in_backward": True, "max_grad_norm": None},
}


def adamw(options: dict[str, Any], parameters: list[nn.Parameter], lr: float) -> Any:
    return pumice.optim.AdamW(parameters, lr=lr, **{"max_grad_norm": MAX_GRAD_NORM, **options})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--context", type=int, default=128)
    given = parser.parse_args()
    source = PretrainedModel(given.model, given.context)
    corpus = Corpus(source.tokenize(python_reference()), given.context)
    settings = Settings(given.model, "", given.steps, 1, given.context, given.lr, seed=0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def losses(name: str, create_model: Any, optimizer: OptimizerFactory) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run.pt")
            _, history = train(name, create_model, optimizer, corpus, settings, device, path)
        return history.validation_loss[0], history.validation_loss[given.steps]

    start, best = losses("torch", partial(source.create, "float32"), torch_adamw)
    print(f"torch, float32: from {start:.4f} to {best:.4f}", flush=True)
    narrow = partial(prepared, partial(source.create, "bfloat16"), lean=False)
    for name, options in RECIPES.items():
        _, end = losses(name, narrow, partial(adamw, options))
        print(f"{name}: {end:.4f}, {(start - end) / (start - best):.1%} of the fall", flush=True)


if __name__ == "__main__":
    main()

"""The two kinds of model that the example trains, behind one interface."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from common import InputError, from_the_extra
from small_gpt import SmallGPT


class ByteModel:
    """The small GPT, from random weights."""

    def __init__(self, context: int) -> None:
        self.context = context

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def create(self) -> nn.Module:
        return SmallGPT(self.context)


class PretrainedModel:
    """A causal language model from the Hugging Face hub, or from a folder."""

    def __init__(self, name: str, context: int) -> None:
        self.name = name
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise InputError(f"cannot load the model {name}: there is no such folder")
        try:
            with from_the_extra():
                import transformers  # takes seconds, so the default run does without it

            transformers.logging.disable_progress_bar()
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        except (ImportError, OSError, ValueError) as error:
            raise InputError(f"cannot load the model {name}: {error}") from error
        if not self.tokenize("text"):
            raise InputError(f"cannot load the model {name}: it has no tokenizer")
        # A masked model would load too, and reach a low loss by reading the answers.
        if any(kind.endswith("ForMaskedLM") for kind in config.architectures or []):
            raise InputError(f"{name} is a masked language model, not a causal one such as GPT-2")
        limit = getattr(config, "max_position_embeddings", context)
        if context > limit:
            raise InputError(f"--context is {context}, but {name} reads at most {limit} tokens")

    def tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def create(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        try:
            model: nn.Module = AutoModelForCausalLM.from_pretrained(
                self.name, dtype="float32", trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self.name}: {error}") from error
        return model

    def export(self, model: Any, folder: Path) -> None:
        """Writes what `from_pretrained(folder)` reads. The folder is never seen half written."""
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            new = Path(scratch, "new")
            model.save_pretrained(new)
            self.tokenizer.save_pretrained(new)
            if folder.exists():
                shutil.move(folder, Path(scratch, "old"))
            new.rename(folder)

import pytest

import corpus
import models
from tiny_llama import TINY_LLAMA


@pytest.fixture
def _tiny_llama(monkeypatch):
    monkeypatch.setattr(models, "SMALL_LLAMA", TINY_LLAMA)


@pytest.fixture
def pretrained(tmp_path):
    """A tiny GPT-2, with dropout, saved as the hub's models are."""
    import tokenizers
    import transformers

    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator([corpus.python_reference()[:5000]], 300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer)
    tokenizer.save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(
        vocab_size=300,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(corpus.python_reference()[:5000], encoding="utf-8")
    return ["--model", "tiny", "--text", "text.txt"]

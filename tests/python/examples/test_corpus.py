import pytest
import torch

from common import InputError
from corpus import Corpus, python_reference, read_text

TEXT = "Café au lait\nnaïve €5\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_marked_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path, encoding[:6]) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_an_unmarked_file_reads_in_the_named_encoding(tmp_path, encoding):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode(encoding))
    assert read_text(path, encoding) == TEXT


def test_separate_accents_join_their_letters(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("Cafe\u0301", encoding="utf-8")
    assert read_text(path) == "Café"


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (None, "utf-8", "cannot read .*text.txt: No such file"),
        (b"", "utf-8", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "utf-8", "holds no text"),
        (b"one\ntwo\ncaf\xe9\n", "utf-8", "line 3, is not valid utf-8.*--encoding"),
        ("plain".encode("utf-16-le"), "utf-8", "NUL characters.*--encoding"),
        ("plain".encode("utf-16"), "utf-8", "line 1, is not valid utf-8.*--encoding utf-16"),
        (b"plain", "klingon", "'klingon' is not a text encoding"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, data, encoding, message):
    path = tmp_path / "text.txt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(path, encoding)


def test_the_default_text_repeats_no_paragraph():
    paragraphs = [p for p in python_reference().split("\n\n") if len(p) > 100]
    assert len(set(paragraphs)) == len(paragraphs) > 500


@pytest.mark.parametrize("length", [90, 1000, 200_000])
def test_validation_rows_are_consecutive_tokens_never_trained_on(length):
    corpus = Corpus(range(length), context=8)
    assert corpus.training.max() < corpus.validation.min()
    assert len(corpus.validation.unique(dim=0)) == len(corpus.validation)
    for rows in (corpus.random_batch(5), corpus.validation):
        assert torch.equal(rows, rows[:, :1] + torch.arange(9))


def test_a_short_text_is_refused():
    with pytest.raises(InputError, match="has 89 tokens, and --context 8 needs 90"):
        Corpus(range(89), context=8)

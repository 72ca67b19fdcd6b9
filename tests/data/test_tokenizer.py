import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from launcher.data import encode
from launcher.data.corpus import prepare_corpus
from launcher.data.sources import builtin_documents
from launcher.data.tokenfile import open_token_file
from launcher.data.tokenizer import load_tokenizer, resolve_tokenizer
from launcher.errors import Refusal

TEXT = "".join(builtin_documents())[:80_000] + "世界你好" * 2000 + " \n" * 500 + "\U0001f600 é" * 500


def test_auto_is_the_models_own_tokenizer_if_it_has_one(tmp_path, gpt2_tokenizer):
    (tmp_path / "config.json").write_text("{}")
    assert resolve_tokenizer("auto", None, None) == "bytes"
    assert resolve_tokenizer("auto", str(tmp_path), None) == "bytes"
    with pytest.raises(Refusal, match="holds no tokenizer files"):
        load_tokenizer(str(tmp_path))

    gpt2_tokenizer.save(tmp_path)
    assert resolve_tokenizer("auto", str(tmp_path), None) == str(tmp_path)
    assert resolve_tokenizer("auto", str(tmp_path / "config.json"), None) == "bytes"
    assert resolve_tokenizer("bytes", str(tmp_path), None) == "bytes"
    name = resolve_tokenizer("auto", "distilbert/distilgpt2", "main")
    assert name == "distilbert/distilgpt2@main"
    assert load_tokenizer(name).fingerprint == load_tokenizer(str(tmp_path)).fingerprint == gpt2_tokenizer.fingerprint


def test_fingerprints_are_the_same_in_every_release(gpt2_tokenizer):
    """A resume compares them with those of the run's start."""
    assert load_tokenizer("bytes").fingerprint[:16] == "2ee1bb4b37470528"
    assert gpt2_tokenizer.fingerprint[:16] == "144206fab91cdded"


def test_the_saved_byte_tokenizer_gives_transformers_the_same_ids(tmp_path):
    text = "".join(map(chr, range(0x800))) + " <|endoftext|> 世界 \U0001f600"
    load_tokenizer("bytes").save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(text)["input_ids"] == list(text.encode())
    assert (theirs.eos_token_id, theirs.decode(list(text.encode()))) == (256, text)


def train_llama_like(folder):
    """It puts a space before a text and has tokens that span words, so a careless cut shows."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(TEXT.splitlines(keepends=True)[:1000], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_long_document_cut_into_pieces_gets_the_tokens_of_the_whole(tmp_path, data_at, monkeypatch, kind):
    monkeypatch.setattr(encode, "PIECE_CHARS", 512)
    name = "distilbert/distilgpt2" if kind == "gpt2" else train_llama_like(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    corpus = prepare_corpus(data_at(tmp_path / "a.txt", tokenizer=name), 50257)
    theirs = AutoTokenizer.from_pretrained(name)
    expected = [*theirs(TEXT, add_special_tokens=False)["input_ids"], theirs.eos_token_id]
    assert open_token_file(corpus.prefix).ids.tolist() == expected

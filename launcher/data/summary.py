"""What start-up says about the data."""

from launcher.config.schema import DataConfig
from launcher.data.corpus import Corpus
from launcher.data.samples import Samples
from launcher.data.split import split_tokens
from launcher.data.tokenizer import load_tokenizer

_SAMPLE_TOKENS = 80
_SAMPLE_CHARS = 160
_SAMPLE_IDS = 16


def describe_data(corpus: Corpus, data: DataConfig, seed: int, vocab_size: int, budget_tokens: int) -> list[str]:
    """Plain lines: the corpus size, the held-out part, the epochs in the budget, and the first sample."""
    split = split_tokens(corpus.tokens, data)
    if split.validation_sequences:
        held_out = f"the last {split.validation_tokens:,} tokens, {_count(split.validation_sequences, 'sequence')}"
    elif data.validation_share == 0:
        held_out = "nothing, since data.validation_share is 0"
    else:
        held_out = f"nothing, since data.validation_share={data.validation_share:g} is less than one sequence"
    epochs = budget_tokens / (split.train_sequences * data.seq_len)
    epochs_text = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
    first = Samples(corpus, data, seed, vocab_size).train([0]).inputs[0, :_SAMPLE_TOKENS].tolist()
    return [
        f"Data: {_count(corpus.tokens, 'token')} in {_count(corpus.documents, 'document')} "
        f"from {data.path or 'the built-in text'}, tokenizer {corpus.tokenizer}",
        f"Held out: {held_out}",
        f"Budget: {budget_tokens:,} tokens, {epochs_text} epochs "
        f"of {_count(split.train_sequences, 'sequence')} of {data.seq_len:,} tokens",
        f"Sample: {_show(first, corpus.tokenizer)}",
    ]


def _show(ids: list[int], tokenizer_name: str) -> str:
    tokenizer = load_tokenizer(tokenizer_name)
    if max(ids) >= tokenizer.vocab_size:
        return f"ids {' '.join(map(str, ids[:_SAMPLE_IDS]))}, which {tokenizer_name} cannot decode"
    return repr(tokenizer.decode(ids)[:_SAMPLE_CHARS])  # repr escapes control characters


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""Batches of packed sequences, read from the memory-mapped token file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from launcher.config.schema import DataConfig
from launcher.data.corpus import Corpus
from launcher.data.order import shuffled, spread
from launcher.data.split import split_tokens
from launcher.data.tokenfile import open_token_file
from launcher.errors import Refusal, RunFailure


@dataclass(frozen=True)
class Batch:
    """Two int64 arrays of shape [sequences, seq_len]."""

    inputs: np.ndarray
    labels: np.ndarray
    """Already shifted: the token that follows each input. -100 is not counted."""


class Samples:
    """A corpus cut into windows. It keeps no position, so any rank can read any sample at any time."""

    def __init__(self, corpus: Corpus, data: DataConfig, seed: int, vocab_size: int) -> None:
        self._name = f"{corpus.prefix}.bin"
        self._seq_len, self._seed, self._vocab_size = data.seq_len, seed, vocab_size
        try:
            self._ids = open_token_file(corpus.prefix).ids
        except Refusal as error:
            raise RunFailure(f"{error} Every node must see it; cached ones are in data.cache_dir.") from error
        if len(self._ids) != corpus.tokens:
            raise RunFailure(
                f"{self._name} has {len(self._ids):,} tokens, but had {corpus.tokens:,} when the run was launched. "
                "Restore it, or start a new run."
            )
        split = split_tokens(corpus.tokens, data)
        self._validation_start = split.train_tokens
        self.train_sequences = split.train_sequences
        """Sequences in one epoch."""
        self.validation_sequences = split.validation_sequences

    def train(self, positions: Sequence[int]) -> Batch:
        """The sequences at these places in the run, counted from 0 over all ranks, steps and epochs."""
        assert all(position >= 0 for position in positions)
        return self._read(shuffled(positions, self.train_sequences, self._seed) * self._seq_len)

    def validation(self, indices: Sequence[int]) -> Batch:
        """Held-out sequences. The first N are spread over the held-out part, and are the same for every seed."""
        assert all(0 <= index < self.validation_sequences for index in indices)
        return self._read(self._validation_start + spread(indices, self.validation_sequences) * self._seq_len)

    def _read(self, starts: np.ndarray) -> Batch:
        windows = np.empty((len(starts), self._seq_len + 1), np.int64)
        for window, start in zip(windows, starts, strict=True):
            window[:] = self._ids[start : start + len(window)]
        # On a GPU such an id is a device assert that names nothing.
        outside = (windows < 0) | (windows >= self._vocab_size)
        if outside.any():
            row, column = np.argwhere(outside)[0]
            raise RunFailure(
                f"{self._name}: token {starts[row] + column:,} has id {windows[row, column]}, outside the model's "
                f"vocabulary of {self._vocab_size:,}. Tokenise again with the model's tokenizer, or raise "
                "model.config.vocab_size."
            )
        return Batch(inputs=windows[:, :-1].copy(), labels=windows[:, 1:].copy())

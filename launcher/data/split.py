"""Where the training tokens end and the held-out ones begin."""

from dataclasses import dataclass

from launcher.config.schema import DataConfig


@dataclass(frozen=True)
class Split:
    """A window is `seq_len + 1` tokens, since labels are shifted by one. Its last token is the next one's first."""

    train_tokens: int
    train_sequences: int
    validation_tokens: int
    validation_sequences: int


def split_tokens(tokens: int, data: DataConfig) -> Split:
    """Hold out the end of the corpus, unless that share is too small for one sequence."""
    held_out = int(tokens * data.validation_share)
    if held_out <= data.seq_len:
        held_out = 0

    def windows(count: int) -> int:
        return max(count - 1, 0) // data.seq_len

    return Split(tokens - held_out, windows(tokens - held_out), held_out, windows(held_out))

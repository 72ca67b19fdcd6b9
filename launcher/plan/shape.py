"""What the planner needs to know about a model."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes and traits, read off a copy that has no weights."""

    architecture: str
    parameters: int
    product_parameters: int
    """Weights that each token is multiplied by: no lookup tables, and a tied head counted."""
    block_parameters: int
    """Of the largest block."""
    layers: int
    width: int
    vocab_size: int
    max_positions: int | None
    learned_positions: bool
    """Positions come from a table, so `max_positions` is a hard limit."""
    saved_dtype: str | None
    """The type that pretrained weights were saved in, such as `bfloat16`."""
    attention: str
    """`sdpa` or `eager`."""
    plain_head_reason: str | None
    """Why the fused head cannot stand in for this model's; None if it can."""
    plain_blocks_reason: str | None
    """Why its blocks are not compiled; None if they can be."""
    layer_parameters: Mapping[str, Mapping[str, int]]
    """For each role, and each glob in the config: the names and sizes of the parameters it covers."""

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, without recomputation, as in appendix B of the PaLM paper."""
        return 6 * self.product_parameters + 12 * self.layers * self.width * seq_len


def head_chunk_tokens(vocab_size: int) -> int:
    """Tokens that the fused head takes at once: a power of two whose FP32 logits stay within 4 GiB."""
    return 1 << ((1 << 30) // vocab_size).bit_length() - 1

"""One step's figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepMetrics:
    """One row of metrics.jsonl. A figure that is not finite is written as null."""

    step: int
    """From 1."""
    attempt: int
    """From 1; one more after each resume or rollback."""
    time: float
    """Seconds since the Unix epoch."""
    loss: float
    """Mean over the global batch's tokens, unscaled, before the update."""
    lr: float
    grad_norm: float
    """Unscaled, before clipping."""
    loss_scale: float
    """The scale that this step used; 1 outside fp16."""
    skipped: bool
    tokens: int
    """So far."""
    tokens_per_s: float
    """Over all ranks."""
    mfu: float | None
    """Model FLOP/s as a share of the hardware's peak; None where the peak is unknown."""
    peak_memory_bytes: int
    """The most that any rank has held: allocated GPU memory, or resident memory on CPU."""
    val_loss: float | None = None
    val_perplexity: float | None = None
    data_wait_s: float = 0.0
    """The longest that any rank waited for its batch."""
    clean_steps: int | None = None
    """The loss scale's growth counter after this step; None outside fp16."""
    skipped_steps: int = 0
    """So far."""
    val_losses: dict[str, float] | None = None
    """Those of the named validation sets."""
    initial_val_loss: float | None = None
    """In the row of step 1: `val_loss` at step 0, which has no row."""
    initial_val_losses: dict[str, float] | None = None

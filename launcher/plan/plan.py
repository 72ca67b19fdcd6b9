"""The plan: a job with every choice made."""

from dataclasses import dataclass

from launcher.config.schema import Config, Format, LossScaleConfig, Offload
from launcher.plan.shape import ModelShape


@dataclass(frozen=True)
class Plan:
    """A job with every choice made."""

    config: Config
    """The config with the choices below written in. Planning it again gives the same choices."""
    shape: ModelShape
    world_size: int
    precision: Format
    fp32_layers: tuple[str, ...]
    loss_scale: LossScaleConfig | None
    zero: int
    offload: Offload
    recompute: bool
    fast_path: bool
    micro_batch: int
    grad_accum: int
    steps: int
    reasons: tuple[str, ...]
    """One line for each setting that was left at `auto`."""
    warnings: tuple[str, ...]

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.global_batch * self.config.data.seq_len

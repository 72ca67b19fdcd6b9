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

    @property
    def fp32_stored_parameters(self) -> dict[str, int]:
        """Names and sizes of the working weights that stay FP32 in a 16-bit model."""
        layers = self.fp32_layers if self.config.precision.fp32_storage else ()
        return {name: size for layer in layers for name, size in self.shape.layer_parameters[layer].items()}

    @property
    def bucket_elements(self) -> int:
        """Elements in one collective: about a block, within what fills a link and what is worth its memory."""
        return min(max(self.shape.block_parameters, min(self.shape.parameters, 50_000_000)), 500_000_000)

    @property
    def live_parameters(self) -> int:
        """What ZeRO-3 may hold gathered: the block at work and the one after it."""
        return self.shape.block_parameters + max(self.shape.block_parameters, self.bucket_elements)

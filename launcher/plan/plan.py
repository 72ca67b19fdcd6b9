"""The plan: a job with every choice made."""

from dataclasses import dataclass

from launcher.config.raw_keys import raw_keys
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
    node_copy: bool = False
    reasons: tuple[str, ...] = ()
    """One line for each setting that was left at `auto`."""
    warnings: tuple[str, ...] = ()
    misfit: str | None = None
    """Why the job does not fit, and the smallest changes with which it would. None if it fits."""

    @property
    def fits(self) -> bool:
        return self.misfit is None

    @property
    def working_format(self) -> Format:
        """Of the working weights and the activations. MFU is against its peak."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def gpus_per_node(self) -> int:
        return self.world_size // self.config.cluster.nodes

    @property
    def weight_bytes(self) -> int:
        """Of one working weight."""
        return 2 if self.working_format in ("fp16", "bf16") else 4

    @property
    def compiled_blocks(self) -> bool:
        return self.fast_path and self.shape.plain_blocks_reason is None

    @property
    def fused_head(self) -> bool:
        return self.fast_path and self.shape.plain_head_reason is None

    @property
    def overlaps_reduction(self) -> bool:
        """Whether gradients are reduced while the backward pass goes on. ZeRO-1 reduces only once a step."""
        gains = self.config.hardware.device == "cuda" and self.world_size > 1 and self.zero > 1
        return bool(raw_keys(self.config).get("zero_optimization.overlap_comm", gains))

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
        elements = min(max(self.shape.block_parameters, min(self.shape.parameters, 50_000_000)), 500_000_000)
        elements = raw_keys(self.config).get("zero_optimization.reduce_bucket_size", elements)
        return elements + elements % 2  # DeepSpeed takes no odd size

    @property
    def live_parameters(self) -> int:
        """What ZeRO-3 may hold gathered: the block at work and the one after it."""
        return self.shape.block_parameters + max(self.shape.block_parameters, self.bucket_elements)

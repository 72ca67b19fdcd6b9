"""Makes every choice that the config leaves open, and refuses what cannot work."""

from dataclasses import replace
from typing import Any

from launcher.config.schema import Config, Format, Offload
from launcher.errors import Refusal
from launcher.plan.batch import count_steps, sequences_per_rank
from launcher.plan.plan import Plan
from launcher.plan.recipe import choose_format, choose_fp32_layers, choose_loss_scale, precision_warnings
from launcher.plan.shape import ModelShape


def make_plan(config: Config, shape: ModelShape) -> Plan:
    """`config.hardware` and `cluster.gpus_per_node` must be known by now."""
    assert config.cluster.gpus_per_node != "auto"
    world_size = config.cluster.nodes * config.cluster.gpus_per_node
    per_rank = sequences_per_rank(config, world_size)
    precision, why = choose_format(config, shape)
    reasons = [f"precision={precision}: {why}"] if why else []
    fp32_layers = choose_fp32_layers(config, shape, precision)
    loss_scale = choose_loss_scale(config, precision)

    def choose(asked: Any, default: Any) -> Any:
        return default if asked == "auto" else asked

    parallel, train = config.parallel, config.train
    offload = choose(parallel.offload, "none")
    zero = choose(parallel.zero, 3 if offload == "all" or config.precision.fp32_storage else 1)
    recompute = choose(parallel.recompute, False)
    fast_path = choose(train.fast_path, config.hardware.device == "cuda")
    most = max(1, 8192 // config.data.seq_len)
    micro_batch = choose(train.micro_batch, max(size for size in range(1, most + 1) if per_rank % size == 0))
    _check_layout(config, precision, zero, offload)

    resolved = replace(
        config,
        precision=replace(
            config.precision, format=precision, fp32_layers=fp32_layers, extra_fp32_layers=(), loss_scale=loss_scale
        ),
        parallel=replace(parallel, zero=zero, offload=offload, recompute=recompute),
        train=replace(train, micro_batch=micro_batch, fast_path=fast_path),
        model=replace(config.model, attention="eager" if shape.attention == "eager" else "sdpa"),
    )
    return Plan(
        config=resolved,
        shape=shape,
        world_size=world_size,
        precision=precision,
        fp32_layers=fp32_layers,
        loss_scale=loss_scale,
        zero=zero,
        offload=offload,
        recompute=recompute,
        fast_path=fast_path,
        micro_batch=micro_batch,
        grad_accum=per_rank // micro_batch,
        steps=count_steps(config),
        reasons=tuple(reasons),
        warnings=(*precision_warnings(config, shape, precision), *_check_length(config, shape)),
    )


def _check_layout(config: Config, precision: Format, zero: int, offload: Offload) -> None:
    if offload == "all" and zero != 3:
        raise Refusal(
            f"parallel.offload=all moves the weights, which ZeRO-{zero} does not shard. "
            "Use parallel.zero=3 or parallel.offload=optimizer."
        )
    if config.precision.fp32_storage:
        if precision in ("fp32", "tf32"):
            raise Refusal(f"precision.fp32_storage does nothing under {precision}, which stores FP32 anyway. Remove it.")
        if zero != 3 or offload == "all":
            raise Refusal(
                "precision.fp32_storage: DeepSpeed can mix weight types only under ZeRO-3 without parameter offload. "
                "Use parallel.zero=3 with parallel.offload=none or optimizer, or remove it: compute stays FP32."
            )


def _check_length(config: Config, shape: ModelShape) -> list[str]:
    seq_len, most = config.data.seq_len, shape.max_positions
    if most is None or seq_len <= most:
        return []
    if shape.learned_positions:
        raise Refusal(f"data.seq_len={seq_len}: the model has only {most} positions. Use data.seq_len={most} or less.")
    return [f"data.seq_len={seq_len} passes the model's {most} positions: raise model.config.max_position_embeddings."]

"""The plan as JSON, and as rows for a table."""

from typing import Any

from launcher.plan.plan import Plan
from launcher.render.deepspeed import deepspeed_config


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "parameters": plan.shape.parameters,
        "hardware": plan.config.hardware.name,
        "world_size": plan.world_size,
        "precision": plan.precision,
        "fp32_layers": list(plan.fp32_layers),
        "zero": plan.zero,
        "offload": plan.offload,
        "recompute": plan.recompute,
        "global_batch": plan.config.train.global_batch,
        "micro_batch": plan.micro_batch,
        "grad_accum": plan.grad_accum,
        "steps": plan.steps,
        "tokens": plan.steps * plan.tokens_per_step,
        "reasons": list(plan.reasons),
        "warnings": list(plan.warnings),
        "deepspeed": deepspeed_config(plan),
    }


def plan_rows(plan: Plan) -> list[tuple[str, str]]:
    config, shape = plan.config, plan.shape
    batch = f"{plan.world_size} ranks x micro-batch {plan.micro_batch} x {plan.grad_accum} accumulated"
    return [
        ("model", f"{shape.architecture}, {shape.parameters:,} parameters, {shape.layers} blocks of width {shape.width}"),
        ("hardware", f"{config.cluster.nodes} x {config.cluster.gpus_per_node} {config.hardware.name}"),
        ("precision", f"{plan.precision}, FP32 layers: {', '.join(plan.fp32_layers) or 'none'}"),
        ("parallel", f"ZeRO-{plan.zero}, offload {plan.offload}, recomputation {'on' if plan.recompute else 'off'}"),
        ("path", _path(plan)),
        ("batch", f"{config.train.global_batch} sequences of {config.data.seq_len} tokens = {batch}"),
        ("budget", f"{plan.steps:,} steps, {plan.steps * plan.tokens_per_step:,} tokens"),
    ]


def _path(plan: Plan) -> str:
    shape = plan.shape
    if not plan.fast_path:
        return f"plain (train.fast_path is off, as it is by default on a CPU), {shape.attention} attention"
    blocks = f"plain blocks, since {shape.plain_blocks_reason}" if shape.plain_blocks_reason else "compiled blocks"
    head = f"plain head, since {shape.plain_head_reason}" if shape.plain_head_reason else "fused head"
    return f"fast: {blocks}; {head}; {shape.attention} attention"

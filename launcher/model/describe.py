"""Reads a model's shape off a copy that has no weights."""

from torch import nn
from transformers import PreTrainedConfig

from launcher.config.schema import Config
from launcher.model.build import build_skeleton
from launcher.model.fast_path import plain_blocks_reason, plain_head_reason
from launcher.model.source import is_pretrained
from launcher.plan.shape import ModelShape
from launcher.precision.fallback import fp32_modules
from launcher.precision.roles import ROLES, find_blocks, find_embeddings, find_head, find_modules


def describe(config: Config, model_config: PreTrainedConfig) -> ModelShape:
    """Refuses a model that cannot be built, and an FP32 layer that it does not have."""
    saved_dtype = model_config.dtype if is_pretrained(config.model) else None
    model = build_skeleton(model_config, config.model.attention)
    text = model.config.get_text_config()
    blocks, tokens = find_blocks(model), model.get_input_embeddings()
    tables = find_embeddings(model).values()
    max_positions = getattr(text, "max_position_embeddings", None)
    looked_up = {table.weight for table in tables} - {head.weight for head in find_head(model).values()}
    listed = () if config.precision.fp32_layers == "auto" else config.precision.fp32_layers
    layers = [*(role for role, find in ROLES.items() if find(model)), *listed, *config.precision.extra_fp32_layers]
    return ModelShape(
        architecture=model.config.model_type,
        parameters=_count(model),
        product_parameters=_count(model) - sum(weight.numel() for weight in looked_up),
        block_parameters=max(map(_count, blocks.values()), default=0),
        layers=len(blocks),
        width=getattr(text, "hidden_size", tokens.weight.shape[1]),
        vocab_size=tokens.weight.shape[0],
        max_positions=max_positions,
        learned_positions=max_positions is not None and any(table is not tokens for table in tables),
        saved_dtype=str(saved_dtype).removeprefix("torch.") if saved_dtype else None,
        # transformers has no public way to read which kernel it chose.
        attention="eager" if model.config._attn_implementation == "eager" else "sdpa",
        plain_head_reason=plain_head_reason(model),
        plain_blocks_reason=plain_blocks_reason(model),
        layer_parameters={layer: _layer_parameters(model, layer) for layer in layers},
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _layer_parameters(model: nn.Module, layer: str) -> dict[str, int]:
    """A tied weight appears under each of its names, with its size under the first."""
    modules = fp32_modules(model, {layer: find_modules(model, layer)})
    covered = {parameter for module in modules.values() for parameter in module.parameters()}
    first = dict(model.named_parameters())
    return {
        name: parameter.numel() if name in first else 0
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter in covered
    }

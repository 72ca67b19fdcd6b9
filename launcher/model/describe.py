"""Reads a model's shape off a copy that has no weights."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedModel

from launcher.config.schema import Config
from launcher.model.build import build_skeleton
from launcher.model.source import is_pretrained, load_config
from launcher.plan.shape import ModelShape
from launcher.precision.fallback import fp32_modules
from launcher.precision.roles import ROLES, find_blocks, find_embeddings, find_head, find_modules


def describe(config: Config) -> ModelShape:
    """Refuses a model that cannot be built, and an FP32 layer that it does not have."""
    model_config = load_config(config.model)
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
        plain_head_reason=_plain_head_reason(model),
        plain_blocks_reason=_plain_blocks_reason(model),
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


def _plain_blocks_reason(model: PreTrainedModel) -> str | None:
    if not find_blocks(model):
        return "it has no list of blocks"
    if any("expert" in name for name, _ in model.named_modules()):
        return "its experts' shapes change with every batch"
    return None


class _DecoderOutput(tuple[torch.Tensor]):
    """Stands in for any decoder's output: hidden states and nothing else."""

    def __getattr__(self, name: str) -> Any:
        return self[0] if name == "last_hidden_state" else None


def _plain_head_reason(model: PreTrainedModel) -> str | None:
    """Passes known values around the head, to see whether the model changes them on the way."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None or model.base_model is model:
        return "its head is not one linear layer without bias"
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        return "its loss has a load-balancing term"
    hidden = torch.linspace(-1e4, 1e4, 2 * head.in_features).view(1, 2, -1)
    logits = torch.linspace(-1e4, 1e4, 2 * head.out_features).view(1, 2, -1)
    with ExitStack() as stack:
        for decoder in {model.base_model, model.get_decoder()} - {model}:
            stack.enter_context(patch.object(decoder, "forward", return_value=_DecoderOutput([hidden.clone()])))
        called = stack.enter_context(patch.object(head, "forward", return_value=logits.clone()))
        try:
            output = model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False, return_dict=True)
        except Exception:  # whatever else it needs, the plain path gives it
            return "it does more between its decoder and its logits than apply the head"
    if called.call_count != 1 or not _is_same(called.call_args.args[0], hidden):
        return "it changes the hidden states before its head"
    return None if _is_same(output.logits, logits) else "it scales or soft-caps its logits"


def _is_same(seen: torch.Tensor, given: torch.Tensor) -> bool:
    return not seen.is_meta and torch.equal(seen, given)

"""Builds a transformers model. Its weights come later, from `initial_weights` or a checkpoint."""

from copy import deepcopy

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from launcher.errors import Refusal


def build_model(config: PreTrainedConfig, attention: str, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters hold no meaningful values yet. `attention` is `auto`, `sdpa` or `eager`."""
    config = deepcopy(config)
    config.use_cache = False
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        if attention == "sdpa":
            raise Refusal(
                "model.attention=sdpa cannot soft-cap this model's attention scores. Use model.attention=eager."
            )
        attention = "eager"
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation=None if attention == "auto" else attention, dtype=dtype
        )
    model.tie_weights()
    return model


def build_skeleton(config: PreTrainedConfig, attention: str = "auto") -> PreTrainedModel:
    """An FP32 model with real buffers, and parameters that take no memory."""
    try:
        with init_empty_weights(include_buffers=False):
            model = build_model(config, attention, torch.float32)
    except Refusal:
        raise
    except Exception as error:  # each architecture checks its config in its own way
        raise Refusal(
            f"model: transformers cannot build this {config.model_type}. Correct its config: {error}"
        ) from error
    model.tie_weights()  # the context above copies a parameter each time it is assigned
    return model

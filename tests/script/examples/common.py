"""What the example scripts share. Like them, it knows nothing of halfstep."""

import argparse
import os

import torch

STEPS, RATE = 4, 0.5
TOKENS = torch.randint(64, (8, 12), generator=torch.Generator().manual_seed(0))
"""Each step takes all of them, so their order does not matter: 2 ranks x 2 sequences x 2 accumulated."""


def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("--out")
    return parser


def record(engine, out, **extra):
    """What this rank finds in force, by torch's and DeepSpeed's own means."""
    from deepspeed.utils import safe_get_full_fp32_param

    model, types = engine.module, {}
    for name in ("lm_head", "model.layers.0.mlp"):
        model.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: types.update({name: out.dtype}))
    with torch.no_grad():
        engine(TOKENS[:1])
    found = {
        "ranks": torch.distributed.get_world_size(),
        "zero": engine.zero_optimization_stage(),
        "sums": (engine.get_data_types()[1], engine.communication_data_type),
        "types": types | {"rotary": model.model.rotary_emb.inv_freq.dtype},
        "masters": {name: safe_get_full_fp32_param(weight) for name, weight in model.named_parameters()},
        "scale": getattr(engine.optimizer, "loss_scale", None),
    }
    torch.save(found | extra, f"{out}/rank-{os.environ['RANK']}.pt")

"""Reaches the FP32 masters and Adam's moments that this rank holds.

DeepSpeed's public accessors gather whole tensors on every rank, and its setters fail on sizes that do not divide. So
this module uses its internals. The tests that resume across layouts fail when those change.
"""

from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import nn

from launcher.checkpoint.manifest import MASTER, MOMENTS
from launcher.checkpoint.slices import Slice
from launcher.model.split import cut_dim


def create_adam_state(optimizer: Any, zero: int) -> None:
    """Adam makes its state in its first step, too late for a checkpoint to be loaded into it."""
    adam = optimizer.optimizer
    masters = optimizer.fp32_partitioned_groups_flat if zero == 3 else [g["params"][0] for g in adam.param_groups]
    for master in masters:
        adam.state[master] = {"step": torch.zeros((), device=master.device)}
        adam.state[master] |= {moment: torch.zeros_like(master) for moment in MOMENTS}
    if zero < 3:
        optimizer._lazy_init_hp_params_optimizer_state()


def parameter_slice(optimizer: Any, zero: int, name: str, parameter: Any) -> Slice:
    keys = {MASTER: None} | {moment: moment for moment in MOMENTS}
    if zero == 3:
        start = torch.distributed.get_rank(optimizer.dp_process_group) * parameter.ds_tensor.ds_numel
        count = max(0, parameter.ds_numel - start)  # the last ranks' shares are padded
        views = {
            k: optimizer._get_fp32_opt_state_partition(parameter, False, key)[0][:count] for k, key in keys.items()
        }
        return Slice(name, tuple(parameter.ds_shape), start, {kind: view.detach() for kind, view in views.items()})
    if (mapping := parameter._hp_mapping) is None:
        return Slice(name, tuple(parameter.shape), 0, dict.fromkeys(keys, torch.empty(0)))
    views = {kind: mapping.get_hp_fragment(key).detach() for kind, key in keys.items()}
    return Slice(name, tuple(parameter.shape), mapping.lp_fragment_address.start, views)


def within_whole(piece: Slice, tensor: int) -> Slice:
    """Turns a slice of this rank's part of a parameter into one of the whole, for a tensor group of that size."""
    index, dim = torch.distributed.get_rank() % tensor, cut_dim(piece.name)
    if dim is None:
        return replace(piece, is_copy=index > 0)
    shape = tuple(size * tensor if axis == dim else size for axis, size in enumerate(piece.shape))
    return replace(piece, shape=shape, start=index * prod(piece.shape) + piece.start, strips=tensor if dim else 1)


@torch.no_grad()
def refresh_working_weights(optimizer: Any, zero: int, model: nn.Module) -> None:
    """Rounds the masters into the weights that the model computes with. Every rank must call it."""
    if zero < 3:
        optimizer.update_lp_params()
        return
    optimizer.checkpoint_event_prologue()
    parameter: Any
    for parameter in model.parameters():
        parameter.ds_tensor.copy_(optimizer._get_fp32_opt_state_partition(parameter, False)[0])
    optimizer.checkpoint_event_epilogue()

"""Tells DeepSpeed which ranks hold the same part of the model."""

from types import SimpleNamespace

from deepspeed.utils import groups as deepspeed_groups
from torch import nn

from launcher.model.split import cut_dim, groups_of
from launcher.plan.plan import Plan


def forget_groups() -> None:
    """DeepSpeed keeps an engine's groups in globals, and has no call that clears them for the next engine."""
    deepspeed_groups.mpu = deepspeed_groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def parallelism_unit(plan: Plan) -> SimpleNamespace | None:
    """What DeepSpeed calls an `mpu`. To it, the ranks of a sequence group are just more ranks with other data."""
    if plan.tensor == 1:
        return None
    groups = groups_of(plan.tensor, plan.sequence)
    return SimpleNamespace(
        get_model_parallel_group=lambda: groups.tensor,
        get_model_parallel_rank=groups.tensor.rank,
        get_model_parallel_world_size=groups.tensor.size,
        get_data_parallel_group=lambda: groups.zero,
        get_data_parallel_rank=groups.zero.rank,
        get_data_parallel_world_size=groups.zero.size,
    )


def mark_cut_parameters(model: nn.Module) -> None:
    """The gradient norm counts these on every rank of a tensor group, and the others on its first."""
    for name, parameter in model.named_parameters():
        parameter.tensor_model_parallel = cut_dim(name) is not None  # type: ignore[attr-defined]

"""The guard against forward overflows, which no loss scale can cure."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from launcher.checkpoint.manifest import MASTER
from launcher.precision.overflow import find_overflow, wider_layers, with_layer
from launcher.precision.roles import is_inside
from launcher.track.metrics import StepMetrics
from launcher.train.batches import Batches
from launcher.train.guard import Announce, GuardAction, GuardStop
from launcher.train.job import Job
from launcher.train.loop import rehearse_step
from launcher.train.loss_scale import can_fall
from launcher.train.precision_report import report_precision

_NOT_PRECISION = "{} has FP32's range, so precision is not the cause. Lower optimizer.lr."


def guarded_step(job: Job, batches: Batches, step: Callable[[], StepMetrics], announce: Announce) -> StepMetrics:
    """Takes the step again if moving layers to FP32 cures it.

    With a finite loss only gradients can have overflowed, and that is the loss scale's business.
    """
    before = job.progress
    row = step()
    if math.isfinite(row.loss) or not row.skipped:  # an update that was made cannot be taken back
        return row
    after, job.progress = job.progress, before
    if weight := _damaged_weight(job):
        message = f"Step {row.step}: {weight} is not finite, which no format cures. Start from sound weights."
        raise GuardStop(GuardAction(row.step, "overflow", "stop", message, weight.rpartition(".")[0]))
    origins, layers = find_cure(job, batches)
    what = f"Step {row.step}: {describe_overflow(origins)}"
    action = GuardAction(row.step, "overflow", "stop", what, next(iter(origins), None), layers or ())
    stops = job.plan.config.guard.on_overflow == "stop"

    if not origins or job.plan.precision != "fp16":
        if origins:
            action = replace(action, message=f"{what} {_NOT_PRECISION.format(job.plan.precision)}")
        if stops:
            raise GuardStop(action)
        announce(replace(action, action="warn", message=f"{action.message} The step is skipped."))
        job.progress = after
        return row
    if layers is None:
        remedy = "Neither a loss scale nor FP32 layers can cure that. Use precision=bf16 or fp32."
        raise GuardStop(replace(action, message=f"{what} {remedy}"))
    what += " No loss scale can cure that."
    if stops:
        own = job.folder.read_overrides()[1].precision.extra_fp32_layers
        override = f"precision.extra_fp32_layers=[{','.join([*own, *layers])}]"
        raise GuardStop(replace(action, message=f"{what} Add '{override}', or use precision=bf16."))

    job.progress = replace(before, promoted=layers)
    new = ", ".join(layer for layer in layers if layer not in before.promoted)
    announce(replace(action, action="promote", message=f"{what} Moved to FP32: {new}. The step is taken again."))
    report_precision(job)
    return guarded_step(job, batches, partial(_at_a_scale_that_fits, job, step), announce)


def _damaged_weight(job: Job) -> str | None:
    own = next((piece.name for piece in job.engine.slices() if not piece.tensors[MASTER].isfinite().all()), None)
    return next(filter(None, job.ranks.gather(own)), None)


def _at_a_scale_that_fits(job: Job, step: Callable[[], StepMetrics]) -> StepMetrics:
    """Values that overflowed make large gradients too. The scale falls within this step, and costs no batches."""
    before = job.progress
    while (row := step()).skipped and math.isfinite(row.loss) and can_fall(job.plan.loss_scale, row.loss_scale):
        job.progress = replace(before, loss_scale=job.progress.loss_scale)
    return row


def find_cure(job: Job, batches: Batches) -> tuple[dict[str, int], tuple[str, ...] | None]:
    """The modules in which the next step overflows, each with a rank that saw it, and the layers that cure them.

    The layers take the place of those promoted so far, and are left in force. They are None if there are no such.
    """
    origins: dict[str, int] = {}
    layers = job.progress.promoted
    while origin := _first_origin(job, batches):
        rank, module = origin
        if not any(module == earlier or is_inside(earlier, module) for earlier in origins):
            origins[module] = rank
        wider = wider_layers(job.engine.model, module, [*job.plan.fp32_layers, *layers])
        if job.plan.precision != "fp16" or not wider:
            return origins, None
        layers = with_layer(layers, wider[0])
        job.engine.set_fp32_layers(job.plan, layers)
    return origins, layers


def _first_origin(job: Job, batches: Batches) -> tuple[int, str] | None:
    """The earliest on any rank, since the ranks of a split model hand their overflows on to each other."""
    on_any_rank = job.ranks.any if job.plan.group_size > 1 else bool
    found = job.ranks.gather(find_overflow(job.engine.model, lambda: rehearse_step(job, batches), on_any_rank))
    origins = [(origin[0], rank, origin[1]) for rank, origin in enumerate(found) if origin]
    return min(origins)[1:] if origins else None


def describe_overflow(origins: dict[str, int]) -> str:
    if not origins:
        return "the loss is not finite, though it is when the pass is repeated uncompiled. If it recurs, test the GPUs."
    places = [f"{module or 'the loss'} (on rank {rank})" for module, rank in origins.items()]
    return f"the forward pass overflows in {', then '.join(places)}."

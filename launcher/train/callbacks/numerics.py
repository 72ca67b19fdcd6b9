"""Takes per-layer statistics on the first step, and on every `numerics.every`-th."""

from dataclasses import asdict

from launcher.precision.statistics import Statistics
from launcher.track.metrics import StepMetrics
from launcher.train.batches import Batches
from launcher.train.callbacks.tracking import Tracking
from launcher.train.job import Job
from launcher.train.loop import rehearse_step, take_step


def measured_step(job: Job, batches: Batches, tracking: Tracking) -> StepMetrics:
    step, every = job.progress.step + 1, job.plan.config.numerics.every
    if not every or (step > 1 and step % every):
        return take_step(job, batches)
    statistics = Statistics(job.engine.model)
    with statistics.activations():  # in a pass of their own, so that the step itself stays compiled
        rehearse_step(job, batches, most_micro_batches=1)
    with statistics.gradients():
        row = take_step(job, batches)
    layers = statistics.summary(over_ranks=True)
    if job.ranks.rank == 0:
        header = {"step": row.step, "attempt": row.attempt, "loss_scale": row.loss_scale}
        tracking.log_numerics(header | {"layers": {name: asdict(layer) for name, layer in layers.items()}})
    return row

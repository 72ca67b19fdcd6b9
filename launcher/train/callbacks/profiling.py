"""Writes a PyTorch trace of the chosen steps."""

import logging
from collections.abc import Callable

from torch.profiler import profile

from launcher.track.metrics import StepMetrics
from launcher.train.job import Job

log = logging.getLogger(__name__)

_EXPORT_S = 600


def profiled_step(job: Job, step: Callable[[], StepMetrics]) -> StepMetrics:
    config, number = job.plan.config.profile, job.progress.step + 1
    if number not in config.steps:
        return step()
    if job.ranks.rank in config.ranks:
        with profile(record_shapes=True) as trace:
            row = step()
    else:
        trace, row = None, step()
    with job.watchdog.allow(_EXPORT_S):
        if trace:
            job.folder.profile_path.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(job.folder.profile_path / f"step-{number:08}-rank-{job.ranks.rank}.json.gz"))
        job.ranks.barrier()
    log.info(f"Wrote the trace of step {number} to {job.folder.profile_path}")
    return row

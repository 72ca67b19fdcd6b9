"""Stops at a step boundary, on request."""

import threading

from launcher.track.metrics import StepMetrics
from launcher.train.job import Job


class Stopping:
    """If any rank has seen the stop file or a signal, all stop after the same step."""

    def __init__(self, job: Job, signalled: threading.Event) -> None:
        self._job, self._signalled = job, signalled

    def __call__(self, row: StepMetrics) -> StepMetrics:
        job = self._job
        job.stopping = job.ranks.any(self._signalled.is_set() or (job.ranks.rank == 0 and job.folder.stop_requested()))
        return row

"""Saves by steps, by minutes, at milestones, on a stop and at the end."""

import time
from contextlib import suppress
from dataclasses import asdict

from launcher.checkpoint.manifest import Manifest
from launcher.checkpoint.writer import CheckpointWriter
from launcher.track.metrics import StepMetrics
from launcher.train.job import Job

_LAST_CHANCE_S = 2


class Saving:
    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.plan.config.checkpoint
        self._saved_at = time.monotonic()
        self._patience_s = job.plan.config.cluster.timeout_s + job.disk_time_s
        self._writer = CheckpointWriter(
            job.folder.checkpoints_path,
            job.ranks.rank,
            job.ranks.world_size,
            self._config.keep,
            self._patience_s,
            self._log_commit,
        )

    def __call__(self, row: StepMetrics) -> StepMetrics:
        job, config = self._job, self._config
        if not config.enabled:
            return row
        self._writer.raise_if_failed()
        last = job.finished or job.stopping
        milestone = _is_multiple(row.step, config.milestone_every)
        if last or milestone or _is_multiple(row.step, config.every) or self._is_time():
            buffers = job.engine.buffer_slices() if job.ranks.rank == 0 else []
            with job.watchdog.allow(2 * self._patience_s):  # the writer has limits of its own, which name the cause
                self._writer.save(row.step, [*job.engine.slices(), *buffers], asdict(job.progress), milestone)
                if last:
                    self._writer.wait()
            self._saved_at = time.monotonic()
        return row

    def close(self) -> None:
        """After an error, a save that is nearly done gets a moment to finish."""
        with suppress(Exception):
            self._writer.wait(_LAST_CHANCE_S)

    def _is_time(self) -> bool:
        minutes = self._config.every_minutes  # the ranks' clocks differ, so they vote
        return minutes > 0 and self._job.ranks.any(time.monotonic() - self._saved_at >= 60 * minutes)

    def _log_commit(self, manifest: Manifest) -> None:
        self._job.folder.log_event("save", step=manifest.step, bytes=manifest.bytes)


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

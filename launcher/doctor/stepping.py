"""Takes steps as `train` does, but takes one again where the scale or FP32 layers can save it.

Every trial so makes the same updates on the same batches as FP32 does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from launcher.track.metrics import StepMetrics
from launcher.train.batches import Batches
from launcher.train.callbacks.overflow import find_cure
from launcher.train.job import Job
from launcher.train.loss_scale import can_fall


class Stopped(Exception):
    """On request. Raised on every rank at once."""


@dataclass
class Incidents:
    overflows: dict[str, int] = field(default_factory=dict)
    """The modules in which a forward pass overflowed, each with the first such step."""
    fatal_step: int | None = None
    """The step whose loss nothing could make finite."""
    settling_skips: int = 0
    """While the scale fell to its level."""
    swinging_skips: int = 0
    """After it had risen again."""
    stuck_skips: int = 0
    """At a scale that could not fall."""
    settled_scale: int | None = None
    """The lowest at which a step was made."""


class Stepper:
    def __init__(self, job: Job, stop_asked: Callable[[], bool]) -> None:
        self.job, self.incidents = job, Incidents()
        self.batches = Batches(job.samples, job.plan, job.ranks)
        self._stop_asked = stop_asked

    def step(self, attempt: Callable[[], StepMetrics]) -> StepMetrics | None:
        """None if the loss cannot be made finite. The row is a skipped one only if the scale cannot fall."""
        job, incidents = self.job, self.incidents
        while True:
            if job.ranks.any(self._stop_asked()):
                raise Stopped
            before = job.progress
            row = attempt()
            if not math.isfinite(row.loss):
                job.progress = before
                if not self._cure_overflow(row):
                    incidents.fatal_step = row.step
                    return None
            elif not row.skipped:
                incidents.settled_scale = round(min(row.loss_scale, incidents.settled_scale or math.inf))
                return row
            elif can_fall(job.plan.loss_scale, row.loss_scale):
                job.progress = replace(before, loss_scale=job.progress.loss_scale)
                has_risen = row.loss_scale > (incidents.settled_scale or math.inf)
                incidents.swinging_skips += has_risen
                incidents.settling_skips += not has_risen
            else:
                incidents.stuck_skips += 1
                return row

    def _cure_overflow(self, row: StepMetrics) -> bool:
        job = self.job
        origins, layers = find_cure(job, self.batches)
        self.incidents.overflows = dict.fromkeys(origins, row.step) | self.incidents.overflows
        if not origins or layers is None or not row.skipped:
            job.engine.set_fp32_layers(job.plan, job.progress.promoted)
            return False
        job.progress = replace(job.progress, promoted=layers)
        return True

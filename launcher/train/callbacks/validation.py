"""Loss and perplexity on the held-out sequences."""

import math
from dataclasses import replace

import numpy as np
import torch

from launcher.data.samples import Batch
from launcher.model.head import IGNORED
from launcher.track.metrics import StepMetrics
from launcher.train.batches import to_tensors
from launcher.train.job import Job


class Validation:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._every = job.plan.config.train.validate_every
        self._sequences = min(job.plan.config.train.validation_sequences, job.samples.validation_sequences)

    def __call__(self, row: StepMetrics) -> StepMetrics:
        if not self._sequences or not (self._job.finished or (self._every and row.step % self._every == 0)):
            return row
        loss = self._mean_loss()
        return replace(row, val_loss=loss, val_perplexity=math.exp(loss) if loss < 700 else math.inf)

    def _mean_loss(self) -> float:
        job, device = self._job, self._job.engine.device
        batch = to_tensors(self._own_share(), device)
        total = torch.zeros((), dtype=torch.float64, device=device)
        for inputs, labels in batch.split(job.plan.micro_batch, device):
            total += job.engine.evaluate(inputs, labels)
            job.watchdog.beat()
        return job.ranks.sum(total) / job.ranks.sum(batch.counted)

    def _own_share(self) -> Batch:
        """Padded, since under ZeRO-3 every rank must make as many passes, and another shape would be compiled anew."""
        ranks, unit = self._job.ranks, self._job.ranks.world_size * self._job.plan.micro_batch
        indices = np.arange(ranks.rank, math.ceil(self._sequences / unit) * unit, ranks.world_size)
        batch = self._job.samples.validation((indices % self._sequences).tolist())
        batch.labels[indices >= self._sequences] = IGNORED
        return batch

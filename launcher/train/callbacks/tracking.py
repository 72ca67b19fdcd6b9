"""Hands each step's figures to metrics.jsonl, the terminal and W&B."""

from launcher.track.console import ConsoleSink
from launcher.track.jsonl import JsonlSink
from launcher.track.metrics import StepMetrics
from launcher.track.sink import Sink
from launcher.track.wandb import WandbSink
from launcher.train.job import Job


class Tracking:
    def __init__(self, job: Job) -> None:
        folder = job.folder
        self._sinks: list[Sink] = []
        if job.ranks.rank == 0:
            self._sinks = [
                JsonlSink(folder.metrics_path),
                ConsoleSink(job.progress.pace.steps, job.progress.step + 1),
                WandbSink(job.plan.config, folder.path, folder.read_provenance()["wandb_run_id"], folder.read_plan()),
            ]

    def __call__(self, row: StepMetrics) -> StepMetrics:
        for sink in self._sinks:
            sink.log(row)
        return row

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()

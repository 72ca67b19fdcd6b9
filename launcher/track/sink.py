"""What the training loop needs from a place that figures go."""

from typing import Protocol

from launcher.track.metrics import StepMetrics


class Sink(Protocol):
    """Made and called on rank 0 only."""

    def log(self, row: StepMetrics) -> None: ...

    def close(self) -> None: ...

"""What the loop and its callbacks work on."""

from dataclasses import dataclass

from launcher.data.samples import Samples
from launcher.engine.engine import Engine
from launcher.plan.plan import Plan
from launcher.run_folder import RunFolder
from launcher.train.progress import Progress
from launcher.train.ranks import Ranks
from launcher.train.watchdog import Watchdog

_SLOWEST_DISK_BYTES_PER_S = 5e6


@dataclass
class Job:
    folder: RunFolder
    plan: Plan
    ranks: Ranks
    engine: Engine
    samples: Samples
    watchdog: Watchdog
    progress: Progress
    attempt: int
    stopping: bool = False
    """The ranks have agreed to stop after this step."""

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.progress.pace.steps

    @property
    def disk_time_s(self) -> float:
        """The longest that a rank may take over its share of a checkpoint."""
        return 12 * self.plan.shape.parameters / self.ranks.world_size / _SLOWEST_DISK_BYTES_PER_S

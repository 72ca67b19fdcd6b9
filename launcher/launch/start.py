"""Starting a prepared job as a new run."""

from dataclasses import dataclass

from launcher.errors import RunFailure
from launcher.launch.destination import claim
from launcher.launch.files import write_job
from launcher.launch.interrupts import Interrupts, catch_interrupts
from launcher.launch.job import Job
from launcher.launch.local import run_local
from launcher.run_folder import RunFolder


@dataclass(frozen=True)
class Outcome:
    failure: RunFailure | None
    interrupted: bool
    """By a signal to this process, which ends a sweep too."""


def start_run(job: Job, folder: RunFolder) -> Outcome:
    with catch_interrupts() as interrupts:
        with claim(folder) as lock:
            write_job(folder, job)
            folder.log_event("launch", overrides=job.request.overrides)
            held = lock.pop_all()
        with held:
            return run_workers(folder, interrupts)


def run_workers(folder: RunFolder, interrupts: Interrupts) -> Outcome:
    return Outcome(run_local(folder, interrupts), interrupts.stop)

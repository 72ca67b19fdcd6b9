"""Runs a run folder's workers on this machine, and sees them to their end."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.config.schema import Config
from launcher.errors import RunFailure
from launcher.launch.interrupts import Interrupts
from launcher.launch.relay import Relay
from launcher.launch.tether import python_module
from launcher.run_folder import RunFolder
from launcher.track.console import COLUMNS_VARIABLE

POLL_S = 0.1
GRACE_S = 3.0
"""After one rank's error, how long the others get to end by themselves."""


def run_local(folder: RunFolder, interrupts: Interrupts) -> RunFailure | None:
    """Starts the workers again after a failure, up to `cluster.max_restarts` times. The caller holds the lock."""
    config = folder.read_config()
    relay = Relay(folder.worker_log_path)
    restarts = 0
    while (failure := _attempt(folder, config, relay, interrupts)) is not None:
        if interrupts.stop or folder.stop_requested() or restarts == config.cluster.max_restarts:
            relay.log(failure)
            with suppress(OSError):  # a full disk may be the very failure
                folder.log_event("fail", error=_gist(failure))
            break
        restarts += 1
        relay.say(failure)
        relay.say(f"Starting again: restart {restarts} of {config.cluster.max_restarts}.")
        folder.log_event("restart", error=_gist(failure))
    folder.clear_stop()
    return RunFailure(failure) if failure else None


def _gist(failure: str) -> str:
    """One line: which rank, and the end of its traceback."""
    first, *rest = failure.splitlines()
    return " ".join([first, *rest[-1:]])


def _attempt(folder: RunFolder, config: Config, relay: Relay, interrupts: Interrupts) -> str | None:
    """One torchrun. Returns what went wrong, if anything did."""
    folder.clear_errors()
    options = [
        f"--nproc-per-node={config.cluster.gpus_per_node}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",  # the system picks a free port, so two launches cannot pick the same
        "--local-addr=127.0.0.1",
    ]
    with folder.torchrun_log_path.open("ab") as noise:
        torchrun = subprocess.Popen(
            [*python_module("launcher.launch.torchrun"), str(os.getpid()), str(folder.path), *options],
            env=worker_environment(config, relay.columns),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=noise,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    with torchrun:
        try:
            _supervise(torchrun, folder, relay, interrupts)
        finally:
            if torchrun.poll() is None:
                _kill_workers(torchrun)
                torchrun.kill()
    relay.erase_bar()
    if torchrun.returncode == 0:
        return None
    if interrupts.abort:
        return "Ended at once by a second Ctrl-C, without saving."
    if errors := folder.read_errors():
        first = errors[0]
        if first.traceback:
            return f"Rank {first.rank} failed:\n{first.traceback.rstrip()}"
        return f"Rank {first.rank} failed: {first.message}"
    return f"torchrun ended with status {torchrun.returncode}. See {folder.torchrun_log_path}."


def _supervise(torchrun: subprocess.Popen[bytes], folder: RunFolder, relay: Relay, interrupts: Interrupts) -> None:
    assert torchrun.stdout
    pipe = torchrun.stdout.fileno()
    stopping, failed_at = False, None
    while torchrun.poll() is None and not interrupts.abort:
        relay.pump(pipe, POLL_S)
        if interrupts.stop and not stopping:
            stopping = True
            folder.request_stop()
            relay.say("Stopping at the next step boundary. Ctrl-C again ends at once, without saving.")
        if failed_at is None:
            failed_at = time.monotonic() if folder.read_errors() else None
        elif time.monotonic() - failed_at > GRACE_S:
            _kill_workers(torchrun)  # they wait in a collective for a rank that is gone
    # Not until the end of the pipe: a worker's own child, such as W&B's service, may still hold it open.
    while not interrupts.abort and relay.pump(pipe, 0):
        pass


def _kill_workers(torchrun: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(torchrun.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def worker_environment(config: Config, columns: int) -> dict[str, str]:
    """The user's own variables win."""
    defaults = {
        # torchrun's default is one thread, which would leave an offloaded optimizer or a CPU run crawling.
        "OMP_NUM_THREADS": str(max(1, usable_cores() // int(config.cluster.gpus_per_node))),
        "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0",  # the host's name need not resolve
    }
    return defaults | dict(os.environ) | {COLUMNS_VARIABLE: str(columns)}


def usable_cores(quota_path: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if psutil.LINUX:
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota_us, period_us = map(int, quota_path.read_text().split())
        limits.append(max(1, quota_us // period_us))
    return min(limits)

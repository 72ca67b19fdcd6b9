"""Stopping a run from another process."""

import time

from launcher.errors import Refusal
from launcher.run_folder import RunFolder

POLL_S = 0.2


def stop_run(folder: RunFolder) -> None:
    """Returns once the run has let go of its folder."""
    try:
        folder.request_stop()
    except OSError as error:
        raise Refusal(f"Cannot write {folder.stop_path} ({error.strerror}). Send the launcher SIGTERM.") from error
    while folder.in_use():
        time.sleep(POLL_S)

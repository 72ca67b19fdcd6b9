"""`halfstep stop`."""

from launcher.cli.options import AsJson, Run
from launcher.cli.output import print_status, say
from launcher.errors import Refusal


def stop(run: Run, as_json: AsJson = False) -> None:
    """Save at the next step boundary and stop. Waits until the run has."""
    from launcher.launch.status import read_status
    from launcher.launch.stop import stop_run
    from launcher.run_folder import RunFolder

    folder = RunFolder(run)
    state = read_status(folder).state
    if state == "running" and not folder.can_stop():
        raise Refusal(
            f"The script of {folder.path} has not called stop_requested(), so it cannot be told to save. "
            "End it with Ctrl-C or scancel."
        )
    if state == "running":
        say("Waiting for the run to stop at its next step boundary. It will, even if you end this wait.")
        stop_run(folder)
    elif state == "queued":
        say("Taking the run out of the queue.")
        stop_run(folder)
    else:
        say("The run is not running, so there is nothing to stop.")
    print_status(read_status(folder), as_json)

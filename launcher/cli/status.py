"""`halfstep status`."""

from launcher.cli.options import AsJson, Run
from launcher.cli.output import print_status


def status(run: Run, as_json: AsJson = False) -> None:
    """Show where a run stands."""
    from launcher.launch.status import read_status
    from launcher.run_folder import RunFolder

    print_status(read_status(RunFolder(run)), as_json)

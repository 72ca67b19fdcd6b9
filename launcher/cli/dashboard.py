"""`halfstep dashboard`."""

from launcher.cli.options import AsJson, ConfigDirs, Overrides
from launcher.cli.output import print_json


def dashboard(overrides: Overrides = None, as_json: AsJson = False, config_dirs: ConfigDirs = None) -> None:
    """Create or update the W&B workspace of wandb.project. With --json, only print it."""
    from launcher.config.compose import compose

    config = compose(overrides or [], config_dirs or []).wandb

    from launcher.track.dashboard import dashboard_json, save_dashboard

    if as_json:
        print_json(dashboard_json(config))
    else:
        print(save_dashboard(config))

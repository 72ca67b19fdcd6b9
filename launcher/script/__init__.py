"""What a script under `halfstep launch` can ask of it."""

from launcher.script.stopping import stop_requested

__all__ = ["stop_requested"]

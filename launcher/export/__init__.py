"""From a checkpoint to a Hugging Face folder."""

from launcher.export.folder import export

__all__ = ["export"]

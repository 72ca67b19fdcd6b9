"""Whether W&B runs online, decided without importing wandb and without touching the network."""

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from launcher.config.schema import WandbConfig


def resolve_mode(config: WandbConfig) -> Literal["online", "offline", "disabled"]:
    """`auto` follows WANDB_MODE and `wandb offline`, and is otherwise online only with a key."""
    if config.mode != "auto":
        return config.mode
    preferred = _setting("mode")
    if preferred == "disabled":
        return "disabled"
    return "online" if preferred not in ("offline", "dryrun") and has_key() else "offline"


def has_key() -> bool:
    """Looks where wandb does: the environment, its settings files, and the .netrc that `wandb login` writes."""
    if _setting("api_key") or _setting("identity_token_file"):
        return True
    host = urlsplit(_setting("base_url") or "https://api.wandb.ai").netloc
    try:
        return host in netrc.netrc(Path(os.environ.get("NETRC", "~/.netrc")).expanduser()).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return False


def _setting(name: str) -> str | None:
    stored = configparser.ConfigParser(interpolation=None)
    user_folder = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    with suppress(configparser.Error, ValueError):
        stored.read([user_folder / "settings", Path("wandb/settings")])
    return os.environ.get(f"WANDB_{name.upper()}") or stored.get("default", name, fallback=None)

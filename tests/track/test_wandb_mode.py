import os

import pytest

from launcher.config.schema import WandbConfig
from launcher.track.wandb_mode import resolve_mode


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("asked", "variables", "mode"),
    [
        ("auto", {}, "offline"),
        ("auto", {"WANDB_MODE": "online"}, "offline"),
        ("auto", {"WANDB_API_KEY": "made-up"}, "online"),
        ("auto", {"WANDB_API_KEY": "made-up", "WANDB_MODE": "offline"}, "offline"),
        ("auto", {"WANDB_MODE": "disabled"}, "disabled"),
        ("offline", {"WANDB_API_KEY": "made-up", "WANDB_MODE": "online"}, "offline"),
    ],
)
def test_mode(asked, variables, mode, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resolve_mode(WandbConfig(mode=asked)) == mode


def test_a_login_counts_only_for_its_own_server(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1:9\n  login user\n  password made-up\n")
    assert resolve_mode(WandbConfig()) == "offline"
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert resolve_mode(WandbConfig()) == "online"
    (tmp_path / "settings").write_text("[default]\nmode = offline\n")  # what `wandb offline` leaves
    assert resolve_mode(WandbConfig()) == "offline"

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "resume"),
        (["train", "optimizer.lrr=1"], 2, "Did you mean optimizer.lr?"),
        (["status", "[bold]typo"], 2, "[bold]typo does not exist"),
    ],
)
def test_help_and_slips_import_no_torch(tmp_path, arguments, status, text):
    command = [sys.executable, "-X", "importtime", "-m", "launcher", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers"}
    assert done.returncode == status and text in done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []


def test_recipes_lists_shipped_and_own(halfstep, tmp_path):
    (tmp_path / "mine/recipes").mkdir(parents=True)
    (tmp_path / "mine/recipes/quick.yaml").write_text("train:\n  steps: 5\n")
    names = [line.split()[0] for line in halfstep("recipes", "--config-dir", "mine").out.splitlines()]
    assert {"gpt3-175b", "quick"} <= set(names)

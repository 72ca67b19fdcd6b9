"""Reads offline W&B runs back with W&B's own tool."""

import json
import os
import subprocess
import sys


def read_wandb(run_dir):
    """For each attempt: its run record, its metric definitions, its alerts, its history rows and its exit code."""
    attempts = []
    for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.parent.name):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
        environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        lines = subprocess.run(command, env=environment, capture_output=True, check=True).stdout.splitlines()
        records = [json.loads(line) for line in lines]
        attempts.append(
            {
                "run": next(record["run"] for record in records if record["type"] == "run"),
                "metrics": [record["metric"] for record in records if record["type"] == "metric"],
                "alerts": [record["alert"] for record in records if record["type"] == "alert"],
                "rows": [record["history"]["item"] for record in records if record["type"] == "history"],
                "exit_code": next(record["exit"].get("exit_code", 0) for record in records if record["type"] == "exit"),
            }
        )
    return attempts

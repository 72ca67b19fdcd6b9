"""What the page shows of one run."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.files import to_dict
from launcher.config.tree import leaves
from launcher.errors import Refusal
from launcher.report.history import History, read_history
from launcher.report.snapshots import read_snapshots
from launcher.run_folder import RunFolder

COLOURS = ("#2563eb", "#0d9488", "#9333ea", "#ca8a04", "#db2777", "#475569", "#65a30d", "#0891b2")
INCIDENTS_WITH_NUMERICS = 4


@dataclass(frozen=True)
class Run:
    name: str
    colour: str
    settings: dict[str, Any]
    """By dotted key."""
    plan: dict[str, Any]
    precision: dict[str, Any] | None
    events: list[dict[str, Any]]
    history: History
    superseded: History
    snapshots: list[dict[str, Any]]
    """Rows of numerics.jsonl, each with `superseded`."""

    @property
    def actions(self) -> list[dict[str, Any]]:
        return [event for event in self.events if event["kind"] == "guard"]


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders = list({path.resolve(): RunFolder(os.path.normpath(path.absolute())) for path in paths}.values())
    for folder in folders:
        folder.require_run()
    shared = os.path.commonpath([folder.path.parent for folder in folders])
    try:
        return [
            _read(folder, str(folder.path.relative_to(shared)), colour)
            for folder, colour in zip(folders, cycle(COLOURS))
        ]
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error


def _read(folder: RunFolder, folder_name: str, colour: str) -> Run:
    config = folder.read_config()
    everything = read_history(folder.metrics_path)
    history, superseded = everything.split()
    events = folder.read_events()
    actions = [event for event in events if event["kind"] == "guard"]
    gravest = sorted(actions, key=lambda action: action["action"] == "warn")[:INCIDENTS_WITH_NUMERICS]
    incidents = [(_attempt_at(everything, action["time"]), action["step"]) for action in gravest]
    snapshots = [
        row | {"superseded": _holds(superseded, row["attempt"], row["step"])}
        for row in read_snapshots(folder.numerics_path, incidents)
    ]
    name = f"{config.run.name} ({folder_name})" if config.run.name not in (None, folder_name) else folder_name
    settings = dict(leaves(to_dict(config)))
    return Run(name, colour, settings, folder.read_plan(), _precision(folder), events, history, superseded, snapshots)


def _attempt_at(history: History, time: float) -> int:
    return int(history["attempt"][history["time"] <= time].max(initial=1))


def _holds(history: History, attempt: int, step: int) -> bool:
    return bool(np.any((history["step"] == step) & (history["attempt"] == attempt)))


def _precision(folder: RunFolder) -> dict[str, Any] | None:
    try:
        return json.loads(folder.precision_path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None

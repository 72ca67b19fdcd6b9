"""Where a run stands, read from its folder alone."""

import statistics
from dataclasses import dataclass
from typing import Any, Literal

from launcher.checkpoint.catalog import list_checkpoints
from launcher.run_folder import RunFolder
from launcher.track.jsonl import read_recent_metrics

State = Literal["queued", "running", "stopped", "finished", "failed"]

RECENT_STEPS = 50
_AT_REST: dict[str, State] = {"finish": "finished", "stop": "stopped", "fail": "failed"}
_UNDER_WAY = ("launch", "restart", "start")


@dataclass(frozen=True)
class Status:
    """What `status --json` and `train --json` print. A figure that is not known is None."""

    run_dir: str
    state: State
    step: int
    steps: int
    job_id: str | None
    attempt: int
    error: str | None
    loss: float | None
    val_loss: float | None
    """Of the last step, if that was validated."""
    loss_scale: float | None
    tokens: int | None
    tokens_per_s: float | None
    """The median of the last steps."""
    predicted_tokens_per_s: float | None
    mfu: float | None
    peak_memory_bytes: int | None
    predicted_memory_bytes: int | None
    eta_s: float | None
    """While running."""
    checkpoints: list[int]
    """Their steps."""


def read_status(folder: RunFolder) -> Status:
    folder.require_run()
    running = folder.in_use()  # first: a run that ends after this has logged how before the events are read
    events = folder.read_events()
    last = last_change(events)
    state: State = "running" if running else _AT_REST.get(last["kind"], "failed")
    plan, attempt = folder.read_plan(), folder.attempt()
    rows = read_recent_metrics(folder.metrics_path, RECENT_STEPS)
    row = rows[-1] if rows else {}
    # Between a start and its first step, the last row is an earlier attempt's, and may lie past the checkpoint.
    stepped = row.get("attempt") == attempt and last["kind"] == "start"
    step = row["step"] if stepped else last.get("step", row.get("step", 0))
    steps = _budget_steps(events, plan)
    return Status(
        run_dir=str(folder.path),
        state=state,
        step=step,
        steps=steps,
        job_id=None,
        attempt=attempt,
        error=last.get("error", "It was killed, or its machine went down.") if state == "failed" else None,
        loss=row.get("loss"),
        val_loss=row.get("val_loss"),
        loss_scale=row.get("loss_scale"),
        tokens=row.get("tokens"),
        tokens_per_s=_median(rows, "tokens_per_s"),
        predicted_tokens_per_s=(plan["estimate"] or {}).get("tokens_per_s"),
        mfu=_median(rows, "mfu"),
        peak_memory_bytes=max((row["peak_memory_bytes"] for row in rows), default=None),
        predicted_memory_bytes=plan["memory"]["total"],
        eta_s=_eta_s(rows, steps - step) if state == "running" else None,
        checkpoints=[checkpoint.step for checkpoint in list_checkpoints(folder.checkpoints_path)],
    )


def last_change(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The last event that started or ended training."""
    changes = [event for event in events if event["kind"] in (*_AT_REST, *_UNDER_WAY)]
    return changes[-1] if changes else {"kind": "launch", "time": 0}


def _budget_steps(events: list[dict[str, Any]], plan: dict[str, Any]) -> int:
    """The workers know best: a budget in tokens may have been partly spent at another batch size."""
    begun = [event for event in events if event["kind"] in ("launch", "start")]
    return (begun[-1] if begun else {}).get("steps", plan["steps"])


def _median(rows: list[dict[str, Any]], key: str) -> float | None:
    values = [row[key] for row in rows if row.get(key) is not None]
    return statistics.median(values) if values else None


def _eta_s(rows: list[dict[str, Any]], steps_left: int) -> float | None:
    if len(rows) < 2:
        return None
    return steps_left * (rows[-1]["time"] - rows[0]["time"]) / (len(rows) - 1)

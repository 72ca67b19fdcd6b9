"""metrics.jsonl as columns, and curves thinned to what a screen can show."""

from array import array
from dataclasses import dataclass
from math import nan
from pathlib import Path

import msgspec
import numpy as np

BUCKETS = 1000


class _Row(msgspec.Struct):
    """The fields that the page shows. Decoding into this is several times quicker than into a dict."""

    step: int
    attempt: int = 1
    skipped: bool = False
    loss: float | None = None
    val_loss: float | None = None
    loss_scale: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    data_wait_s: float | None = None
    peak_memory_bytes: float | None = None


@dataclass(frozen=True)
class History:
    """Rows in the order written. A null is NaN."""

    table: np.ndarray

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, field: str) -> np.ndarray:
        return self.table[:, _Row.__struct_fields__.index(field)]

    def holds(self, attempt: int, step: int) -> bool:
        return bool(np.any((self["step"] == step) & (self["attempt"] == attempt)))

    def split(self) -> tuple["History", "History"]:
        """The rows in force, and those that a later attempt superseded."""
        steps = self["step"]
        lowest_later = np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1][1:]
        in_force = steps < lowest_later
        return History(self.table[in_force]), History(self.table[~in_force])

    def stretches(self) -> list["History"]:
        """Cut wherever a step does not follow the one before, or the attempt changes."""
        cuts = np.flatnonzero((np.diff(self["step"]) != 1) | (np.diff(self["attempt"]) != 0)) + 1
        return [History(part) for part in np.split(self.table, cuts) if len(part)]


def read_history(path: Path) -> History:
    values, decode = array("d"), msgspec.json.Decoder(_Row).decode
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                try:
                    row = decode(line)
                except msgspec.DecodeError:
                    continue  # torn by a kill
                values.fromlist([nan if value is None else value for value in msgspec.structs.astuple(row)])
    return History(np.array(values).reshape(-1, len(_Row.__struct_fields__)))


def thin(values: np.ndarray, buckets: int = BUCKETS) -> np.ndarray:
    """The places to keep: both ends, and each bucket's lowest, highest and first NaN. So no spike is lost."""
    count = len(values)
    if count <= 2 * buckets:
        return np.arange(count)
    width = -(-count // buckets)
    grid = np.pad(values, (0, -count % width), mode="edge").reshape(-1, width)
    missing = np.isnan(grid)
    picks = np.where(missing, np.inf, grid).argmin(1), np.where(missing, -np.inf, grid).argmax(1), missing.argmax(1)
    starts = np.arange(len(grid)) * width
    gaps = missing.any(1)
    return np.unique(np.concatenate([[0, count - 1], starts + picks[0], starts + picks[1], (starts + picks[2])[gaps]]))


def means(steps: np.ndarray, values: np.ndarray, buckets: int) -> np.ndarray:
    """The mean step and the mean value of each bucket's finite values."""
    finite = np.isfinite(values)
    points = np.stack([steps[finite], values[finite]])
    return np.array([part.mean(1) for part in np.array_split(points, buckets, axis=1) if part.size]).reshape(-1, 2).T

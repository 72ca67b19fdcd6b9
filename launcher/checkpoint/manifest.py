"""manifest.json: what a checkpoint holds, and where. A folder is a checkpoint once it has one."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.json_files import dumps, write_atomically

FORMAT = 1
MANIFEST = "manifest.json"
MASTER = "master"
MOMENTS = ("exp_avg", "exp_avg_sq")
BUFFER = "buffer"


@dataclass(frozen=True)
class ShardFile:
    """One rank's safetensors file. Its keys are `KIND/NAME`, and each value is a flat run of that tensor."""

    name: str
    bytes: int
    checksum: str
    """XXH3-128 of the whole file."""
    ranges: dict[str, list[int]]
    """For each parameter or buffer: the first element of the run in this file, and the one after its last."""


@dataclass(frozen=True)
class Manifest:
    step: int
    time: float
    milestone: bool
    """Never pruned."""
    parameters: dict[str, list[int]]
    """Each parameter's whole shape. A tied weight appears once."""
    buffers: dict[str, list[int]]
    """The same for buffers that are part of the model's state."""
    files: list[ShardFile]
    training: dict[str, Any]
    """What the loop needs beside tensors: its place in the data and the schedule, the seed, and the loss scaler."""

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, dumps({"format": FORMAT, **asdict(manifest)}))


def read_manifest(folder: Path) -> Manifest:
    """Raises OSError or ValueError if it is missing or damaged, and Refusal if a later halfstep wrote it."""
    fields = json.loads((folder / MANIFEST).read_bytes())
    if (found := fields.pop("format")) > FORMAT:
        raise Refusal(f"{folder} has checkpoint format {found}, and this halfstep reads up to {FORMAT}. Upgrade it.")
    return Manifest(**fields | {"files": [ShardFile(**file) for file in fields["files"]]})

"""The settings that describe one kind of device."""

from dataclasses import dataclass, field
from typing import Literal

Format = Literal["fp32", "tf32", "fp16", "bf16"]


@dataclass(frozen=True)
class HardwareConfig:
    """One kind of device. `hardware=` names a profile; without it, a local job detects its own."""

    name: str = "auto"
    """The profile's name."""
    device: Literal["cpu", "cuda"] = "cpu"
    """The torch device type. AMD cards are `cuda` too."""
    match: str = ""
    """A regular expression for the card's name as the driver reports it, used to detect it."""
    memory_gib: float = 0
    """Memory of one GPU."""
    tflops: dict[Format, float] = field(default_factory=dict)
    """Dense peak TFLOP/s of one GPU in each format. A format that is missing here is refused on this GPU."""
